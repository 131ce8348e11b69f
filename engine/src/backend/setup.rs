//! What a loaded model runs on.

use std::fmt;

use gptoss_kernels::cpu::CpuPath;
use gptoss_kernels::cuda::{Config, Gpu};
use serde::{Deserialize, Serialize};

use crate::options::Placement;

/// Displays as all that sets the speed of decoding, so only like is compared with like.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Setup {
    Cpu {
        path: CpuPath,
        threads: usize,
    },
    /// `config` has the families that passed the self-test.
    Gpu {
        gpu: Gpu,
        config: Config,
        placement: Placement,
        /// The GPUs that the model is split over. The other fields are then the first one's.
        ranks: usize,
    },
}

impl Setup {
    pub fn is_gb10(&self) -> bool {
        matches!(self, Self::Gpu { gpu, .. } if gpu.is_gb10())
    }

    /// All that decides how keys and values are rounded and laid out.
    pub(crate) fn arithmetic(&self) -> String {
        match self {
            Self::Cpu { path, .. } => format!("cpu {}", path.name()),
            Self::Gpu { gpu, config, .. } => {
                let Config { decode, prefill, prefill_from, deterministic, .. } = config;
                format!(
                    "{}: {decode:?}, {prefill:?} from {prefill_from}, deterministic {deterministic}",
                    gpu.name
                )
            }
        }
    }
}

/// The stored speed records are filed under this text, so a change to it starts them anew.
impl fmt::Display for Setup {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu { path, threads } => {
                write!(out, "kernels.cpu {}, kernels.threads {threads}", path.name())
            }
            Self::Gpu { gpu, config, placement, ranks } => write!(
                out,
                "{}{}, kernels.experts {}, kernels.deterministic {}, kernels.dependent_launch {}, weights.placement {}",
                if *ranks == 1 { String::new() } else { format!("{ranks} of ") },
                gpu.name,
                config.decode.name(),
                config.deterministic,
                config.dependent_launch,
                placement.name()
            ),
        }
    }
}
