//! Which set of CPU kernels runs, and why.

use serde::{Deserialize, Serialize};

use crate::{Decision, DeviceError, Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CpuPath {
    Avx512,
    Avx2,
    NeonI8mm,
    NeonDotprod,
    /// Plain loops that round no activation, key or value.
    Reference,
}

impl CpuPath {
    /// Fastest first.
    pub const ALL: [Self; 5] = [Self::Avx512, Self::Avx2, Self::NeonI8mm, Self::NeonDotprod, Self::Reference];

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::NeonI8mm => "neon-i8mm",
            Self::NeonDotprod => "neon-dotprod",
            Self::Reference => "reference",
        }
    }

    /// Each feature that the path needs and whether this CPU has it, or `None` on another architecture.
    fn features(self) -> Option<Vec<(&'static str, bool)>> {
        #[cfg(target_arch = "aarch64")]
        use std::arch::is_aarch64_feature_detected as detected;
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as detected;
        macro_rules! features {
            ($($name:tt),*) => { Some(vec![$(($name, detected!($name))),*]) };
        }
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => features!("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => features!("avx2", "fma", "f16c"),
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm => features!("dotprod", "i8mm"),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDotprod => features!("dotprod"),
            Self::Reference => Some(Vec::new()),
            _ => None,
        }
    }

    /// What this CPU lacks for the path, if anything.
    fn lacking(self) -> Option<String> {
        let Some(features) = self.features() else {
            return Some(format!("another architecture than {}", std::env::consts::ARCH));
        };
        let missing: Vec<&str> =
            features.iter().filter(|(_, present)| !present).map(|(name, _)| *name).collect();
        (!missing.is_empty()).then(|| missing.join(", "))
    }

    pub fn is_supported(self) -> bool {
        self.lacking().is_none()
    }

    /// Takes `wanted`, or else the fastest path that this CPU can run.
    pub fn choose(wanted: Option<Self>) -> Result<(Self, Decision), DeviceError> {
        let chosen =
            |path: Self, reason: String| Ok((path, Decision::new(Subject::CpuKernels, path.name(), reason)));
        if let Some(path) = wanted {
            return match path.lacking() {
                None => chosen(path, "as set".into()),
                Some(lacking) => Err(DeviceError::Refused(format!(
                    "this CPU cannot run kernels.cpu = {}, which needs {lacking}; set kernels.cpu = auto",
                    path.name()
                ))),
            };
        }
        let mut reason = String::from("the fastest that this CPU runs");
        for path in Self::ALL.into_iter().filter(|path| path.features().is_some()) {
            match path.lacking() {
                None => return chosen(path, reason),
                Some(lacking) => reason += &format!("; {} needs {lacking}", path.name()),
            }
        }
        unreachable!("the reference path needs nothing")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_the_cpu_lacks_is_refused_and_never_replaced() {
        let foreign = if cfg!(target_arch = "x86_64") { CpuPath::NeonI8mm } else { CpuPath::Avx2 };
        let message = CpuPath::choose(Some(foreign)).unwrap_err().to_string();
        assert!(message.contains(foreign.name()) && message.contains("kernels.cpu = auto"), "{message}");
    }

    #[test]
    fn auto_takes_the_first_supported_path() {
        assert_eq!(
            CpuPath::ALL.into_iter().find(|path| path.is_supported()),
            Some(CpuPath::choose(None).unwrap().0)
        );
    }
}
