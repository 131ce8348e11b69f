//! Measures the recent speed of the engine, and warns when it falls far below this machine's own record.
//!
//! The record is kept for the memory bandwidth of decoding a few streams. Unlike tokens a second, that hardly
//! depends on the length of the context.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::Duration;

use gptoss_engine::Engine;
use gptoss_engine::backend::Setup;
use gptoss_engine::stats::{Totals, Work};
use gptoss_kernels::Subject;
use serde::{Deserialize, Serialize};

use super::stored;
use super::warnings::{WarningKind, Warnings};
use crate::settings::Settings;
use crate::status::Speed;

const FILE_NAME: &str = "speed.json";
/// The number of samples that speeds are averaged over. A sample is a tick in which there was such work.
const RECENT: usize = 50;
/// Up to this many tokens a step, decoding is bound by memory, and its bandwidth can be compared.
const MAX_TOKENS_FOR_BANDWIDTH: u64 = 4;
/// Below this share of the record the owner is warned. Healthy Sparks have been seen to alternate between their
/// full speed and two thirds of it.
const FAR_BELOW: f64 = 0.6;
/// A new record must beat the old one by this factor, so that noise does not keep rewriting the file.
const RECORD_MARGIN: f64 = 1.02;

#[derive(Default, Serialize, Deserialize)]
struct Records {
    /// In bytes a second, by model and kernels.
    bandwidth: BTreeMap<String, f64>,
}

/// The last [`RECENT`] samples, the newest first.
#[derive(Default)]
struct Window(VecDeque<SpeedReading>);

/// Tokens or bytes, and the time that they took.
#[derive(Clone, Copy)]
struct SpeedReading {
    amount: u64,
    time: Duration,
}

impl SpeedReading {
    fn between(earlier: Work, later: Work) -> Self {
        Self {
            amount: later.tokens.saturating_sub(earlier.tokens),
            time: later.time.saturating_sub(earlier.time),
        }
    }
}

impl Window {
    fn add(&mut self, sample: SpeedReading) {
        if !sample.time.is_zero() {
            self.0.truncate(RECENT - 1);
            self.0.push_front(sample);
        }
    }

    fn is_full(&self) -> bool {
        self.0.len() == RECENT
    }

    /// The amount a second, or zero before the first sample.
    fn rate(&self) -> f64 {
        if self.0.is_empty() {
            return 0.0;
        }
        let amount: f64 = self.0.iter().map(|sample| sample.amount as f64).sum();
        let seconds: f64 = self.0.iter().map(|sample| sample.time.as_secs_f64()).sum();
        amount / seconds
    }
}

/// All that sets the speed of decoding. A record counts only under the same key.
#[derive(Clone, PartialEq)]
struct RecordKey {
    model: String,
    /// The dtype in use, and never `auto`.
    dense: String,
    setup: Setup,
}

impl fmt::Display for RecordKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}, {}, {}", self.model, self.dense, self.setup)
    }
}

#[derive(Default)]
pub struct Speedometer {
    /// What is being measured.
    key: Option<RecordKey>,
    last: Totals,
    decode: Window,
    prefill: Window,
    bandwidth: Window,
    record: f64,
}

impl Speedometer {
    /// Takes one sample of the engine's counters, saves a new record, and returns the recent speed.
    pub fn sample(
        &mut self,
        engine: Option<&Engine>,
        model_name: &str,
        settings: &Settings,
        warnings: &mut Warnings,
    ) -> Speed {
        let key = engine.and_then(|engine| {
            let dense = engine.decisions().into_iter().find(|decision| decision.subject == Subject::Dense)?;
            Some(RecordKey {
                model: model_name.to_owned(),
                dense: dense.value,
                setup: engine.setup()?.clone(),
            })
        });
        let totals = engine.map(|engine| engine.stats().totals).unwrap_or_default();
        // Counters that have gone down belong to a new engine.
        if key != self.key || totals.steps < self.last.steps {
            *self = Self::with_saved_record(key, settings);
        }
        let is_new_record = self.add(totals);
        if is_new_record {
            let error = self.save_record(settings).err();
            warnings.set(WarningKind::SpeedRecordNotSaved, error.map(|error| format!("{error:#}")));
        }
        warnings.set(WarningKind::SlowDecoding, self.warning());
        self.speed()
    }

    fn with_saved_record(key: Option<RecordKey>, settings: &Settings) -> Self {
        let Some(key) = key else { return Self::default() };
        let records: Records = stored::read(settings, FILE_NAME);
        let record = records.bandwidth.get(&key.to_string()).copied().unwrap_or(0.0);
        Self { key: Some(key), record, ..Self::default() }
    }

    fn save_record(&self, settings: &Settings) -> anyhow::Result<()> {
        let Some(key) = &self.key else { return Ok(()) };
        let mut records: Records = stored::read(settings, FILE_NAME);
        records.bandwidth.insert(key.to_string(), self.record);
        stored::write(settings, FILE_NAME, &records)
    }

    /// Adds the work that was done since the last call, and says whether that set a record.
    fn add(&mut self, totals: Totals) -> bool {
        let last = std::mem::replace(&mut self.last, totals);
        let decode = SpeedReading::between(last.decode, totals.decode);
        let prefill = SpeedReading::between(last.prefill, totals.prefill);
        self.decode.add(decode);
        self.prefill.add(prefill);

        // A step that is still in flight has its bytes counted but not yet its time. Counting computed tokens,
        // which include that step's, keeps a heavy one from inflating the bandwidth.
        let computed_tokens = totals.computed_tokens.saturating_sub(last.computed_tokens);
        let steps = totals.steps - last.steps;
        if prefill.amount == 0 && computed_tokens <= MAX_TOKENS_FOR_BANDWIDTH * steps {
            let bytes_read = totals.bytes_read.saturating_sub(last.bytes_read);
            self.bandwidth.add(SpeedReading { amount: bytes_read, time: decode.time });
        }
        let is_record = self.bandwidth.is_full() && self.bandwidth.rate() > RECORD_MARGIN * self.record;
        if is_record {
            self.record = self.bandwidth.rate();
        }
        is_record
    }

    fn speed(&self) -> Speed {
        Speed {
            decode: self.decode.rate(),
            prefill: self.prefill.rate(),
            bandwidth: self.bandwidth.rate(),
            record_bandwidth: self.record,
            is_far_below_record: self.warning().is_some(),
        }
    }

    fn warning(&self) -> Option<String> {
        let rate = self.bandwidth.rate();
        if !self.bandwidth.is_full() || rate >= FAR_BELOW * self.record {
            return None;
        }
        let cure = match &self.key {
            Some(key) if key.setup.is_gb10() => {
                "If no other job is running, a DGX Spark may be stuck at low power: shut it down and unplug it for a minute"
            }
            _ => "Look for other jobs on this machine, and for overheating",
        };
        Some(format!(
            "decoding reads {:.1} GB/s, and this machine has done {:.1}. {cure}",
            rate / 1e9,
            self.record / 1e9
        ))
    }
}

#[cfg(test)]
mod tests {
    use gptoss_engine::options::{CpuPath, Family, Placement};
    use gptoss_kernels::cuda::{Config, Gpu};

    use super::*;

    fn key(setup: Setup) -> RecordKey {
        RecordKey { model: "gpt-oss-20b".into(), dense: "int8".into(), setup }
    }

    fn on_a_gpu(sm: u32, family: Family) -> RecordKey {
        let gpu = Gpu {
            index: 0,
            name: format!("GPU {sm}"),
            sm,
            sm_count: 48,
            memory: 1 << 36,
            integrated: sm == 121,
            pageable_access: sm == 121,
            driver_version: 13_000,
        };
        key(Setup::Gpu { gpu, config: Config::of(family), placement: Placement::Copied, ranks: 1 })
    }

    #[test]
    fn a_fallback_to_plain_has_a_record_of_its_own_and_the_cpus_keeps_its_name() {
        assert_ne!(on_a_gpu(121, Family::Marlin).to_string(), on_a_gpu(121, Family::Plain).to_string());
        let cpu = key(Setup::Cpu { path: CpuPath::Avx2, threads: 2 });
        assert_eq!(cpu.to_string(), "gpt-oss-20b, int8, kernels.cpu avx2, kernels.threads 2");
    }

    #[test]
    fn only_the_owner_of_a_gb10_is_told_to_unplug_it() {
        let cpu = key(Setup::Cpu { path: CpuPath::Avx2, threads: 2 });
        let told = [on_a_gpu(121, Family::Marlin), on_a_gpu(90, Family::Marlin), cpu].map(|key| {
            let mut meter = Speedometer { key: Some(key), ..Speedometer::default() };
            decode(&mut meter, RECENT, 1, 10);
            decode(&mut meter, RECENT, 1, 25);
            meter.warning().unwrap().contains("unplug")
        });
        assert_eq!(told, [true, false, false]);
    }

    /// Each tick is ten steps of `streams` tokens and one gigabyte.
    fn decode(meter: &mut Speedometer, ticks: usize, streams: u64, step_ms: u64) {
        for _ in 0..ticks {
            let mut totals = meter.last;
            totals.decode.add(10 * streams, Duration::from_millis(10 * step_ms));
            totals.steps += 10;
            totals.computed_tokens += 10 * streams;
            totals.bytes_read += 10_000_000_000;
            meter.add(totals);
        }
    }

    #[test]
    fn only_light_decoding_that_stays_far_below_the_record_is_a_warning() {
        let mut meter = Speedometer::default();
        decode(&mut meter, RECENT, 1, 10);
        let speed = meter.speed();
        assert_eq!((speed.decode.round(), (speed.record_bandwidth / 1e9).round()), (100.0, 100.0));
        decode(&mut meter, RECENT, 32, 50);
        assert_eq!((meter.speed().decode.round(), meter.warning()), (640.0, None), "a large batch");
        decode(&mut meter, 5, 1, 25);
        assert_eq!(meter.warning(), None, "a moment");
        decode(&mut meter, RECENT, 1, 25);
        assert!(meter.warning().unwrap().contains("reads 40.0 GB/s, and this machine has done 100.0"));
        decode(&mut meter, RECENT, 1, 15);
        assert_eq!(meter.warning(), None);
    }
}
