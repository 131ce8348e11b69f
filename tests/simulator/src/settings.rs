//! The `GPUSIM_*` variables.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use crate::error::{Code, Result};
use crate::model::{MODELS, Model};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Corruption {
    Wrong,
    Nan,
    Index,
}

/// The Nth launch, counted from 1, among those whose kernel matches a pattern.
#[derive(Clone, Debug)]
pub struct Trigger {
    pub pattern: Pattern,
    pub launch: u64,
}

/// Alternatives between commas, each matching anywhere in a name, with `*` for any text.
#[derive(Clone, Debug)]
pub struct Pattern(String);

impl Pattern {
    pub fn matches(&self, name: &str) -> bool {
        self.0.split(',').any(|alternative| {
            let mut parts = alternative.split('*');
            parts.try_fold(name, |rest, part| Some(&rest[rest.find(part)? + part.len()..])).is_some()
        })
    }
}

#[derive(Clone, Debug)]
pub struct NcclSettings {
    pub version: i32,
    /// This simulated machine's address.
    pub address: IpAddr,
    /// What a collective costs before its bytes.
    pub microseconds: u64,
    /// The first all-reduce, counted from 1, whose results are wrong.
    pub corrupt: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) model: &'static Model,
    pub(crate) devices: u32,
    pub(crate) memory: Option<u64>,
    pub(crate) init_error: Option<Code>,
    pub(crate) opens_nodes: bool,
    pub(crate) corrupt: Option<Trigger>,
    pub(crate) corruption: Corruption,
    /// Spares the launches whose arguments start with another pointer.
    pub(crate) corrupt_at: Option<u64>,
    /// Gigabytes a second at which kernels read the host's memory.
    pub(crate) host_rate: Option<u64>,
    pub(crate) fail: Option<Trigger>,
    pub(crate) hang: Option<Trigger>,
    pub(crate) log: Option<PathBuf>,
    pub(crate) nccl: NcclSettings,
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Self> {
        let variables: Vec<_> = std::env::vars_os().collect();
        Self::parse(variables.iter().filter_map(|(name, value)| name.to_str().zip(value.to_str())))
    }

    /// Reads the `GPUSIM_*` variables among those given. An unknown or malformed one is an error.
    pub fn parse<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut settings = Self {
            model: &MODELS[0],
            devices: 1,
            memory: None,
            init_error: None,
            opens_nodes: false,
            corrupt: None,
            corruption: Corruption::Wrong,
            corrupt_at: None,
            host_rate: None,
            fail: None,
            hang: None,
            log: None,
            nccl: NcclSettings {
                version: 23207,
                address: Ipv4Addr::LOCALHOST.into(),
                microseconds: 30,
                corrupt: None,
            },
        };
        for (name, value) in variables {
            if let Some(key) = name.strip_prefix("GPUSIM_").filter(|_| !value.is_empty()) {
                let cause = || format!("{name}={value} is not understood: see docs/internals/simulator.md");
                settings.set(key, value).ok_or_else(|| Code::InvalidValue.because(cause()))?;
            }
        }
        Ok(settings)
    }

    fn set(&mut self, key: &str, value: &str) -> Option<()> {
        match key {
            "GPU" => self.model = MODELS.iter().find(|model| value == format!("sm_{}", model.sm))?,
            "DEVICES" => self.devices = value.parse().ok().filter(|&count| count <= 16)?,
            "MEMORY" => self.memory = Some(size(value)?),
            "FAIL_INIT" => self.init_error = Some(Code::from_number(value.parse().ok()?)?),
            "NODES" => self.opens_nodes = (value == "1").then_some(true)?,
            "CORRUPT" => self.corrupt = Some(trigger(value)?),
            "CORRUPT_WITH" => {
                self.corruption = match value {
                    "wrong" => Corruption::Wrong,
                    "nan" => Corruption::Nan,
                    "index" => Corruption::Index,
                    _ => return None,
                }
            }
            "CORRUPT_AT" => self.corrupt_at = Some(value.parse().ok()?),
            "HOST_RATE" => self.host_rate = Some(value.parse().ok().filter(|&rate| rate > 0)?),
            "FAIL" => self.fail = Some(trigger(value)?),
            "HANG" => self.hang = Some(trigger(value)?),
            "LOG" => self.log = Some(value.into()),
            "NCCL_VERSION" => self.nccl.version = value.parse().ok()?,
            "NCCL_ADDRESS" => self.nccl.address = value.parse().ok()?,
            "NCCL_MICROSECONDS" => self.nccl.microseconds = value.parse::<u32>().ok()?.into(),
            "NCCL_CORRUPT" => self.nccl.corrupt = Some(value.parse().ok().filter(|&first| first > 0)?),
            _ => return None,
        }
        Some(())
    }

    pub(crate) fn total_memory(&self) -> u64 {
        self.memory.unwrap_or(self.model.memory_mib << 20)
    }
}

fn trigger(text: &str) -> Option<Trigger> {
    let (pattern, launch) = text.split_once(':').unwrap_or((text, "1"));
    Some(Trigger { pattern: Pattern(pattern.into()), launch: launch.parse().ok().filter(|&n| n > 0)? })
}

fn size(text: &str) -> Option<u64> {
    let suffixed = |(suffix, shift)| Some((text.strip_suffix(suffix)?, shift));
    let (digits, shift) = [("MiB", 20), ("GiB", 30), ("", 0)].into_iter().find_map(suffixed)?;
    digits.parse::<u64>().ok()?.checked_mul(1 << shift)
}
