//! How a model is to be loaded and run. `None` leaves a decision to the engine, which logs its reason.

use std::path::PathBuf;
use std::time::Duration;

pub use gptoss_kernels::bring_up::GpuOptions;
pub use gptoss_kernels::cpu::CpuPath;
pub use gptoss_kernels::cuda::{Family, Placement};
pub use gptoss_kernels::{KvDtype, Share, WeightDtype};

pub use crate::draft_sources::{Method, SpeculationOptions};
use serde::{Deserialize, Serialize};

use crate::progress::Progress;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// Holds the kernel-ready weights, in `packed/`, and the tuner's results, in `tuning/`.
    pub cache_folder: PathBuf,
    pub device: Option<DeviceKind>,
    pub gpu: GpuOptions,
    pub cpu_path: Option<CpuPath>,
    pub threads: Option<usize>,
    /// The dtype of the attention weights. `None` has the first load of a checkpoint measure int8 and int6.
    pub dense: Option<WeightDtype>,
    /// The most tokens in a prompt and its reply.
    pub context: Option<usize>,
    /// The size of the KV cache.
    pub cache_tokens: Option<usize>,
    pub kv_dtype: KvDtype,
    /// The most bytes that the plan may take.
    pub memory_limit: Option<u64>,
    /// The bytes of available memory that the plan leaves to the system.
    pub memory_reserve: Option<u64>,
    /// The bytes that requests may hold beside their KV cache.
    pub request_memory: Option<u64>,
    pub policy: Policy,
    pub speculation: SpeculationOptions,
    #[serde(skip)]
    pub parallel: ParallelOptions,
    /// The part of the model that this process holds. Only a rank of a split model has less than the whole.
    pub share: Share,
    /// Is told each stage of the load.
    #[serde(skip)]
    pub progress: Progress,
}

/// The GPUs that a model is split over.
#[derive(Clone, Debug, PartialEq)]
pub struct ParallelOptions {
    /// How many of this machine's.
    pub gpus: usize,
    /// The `HOST:PORT` of each other machine.
    pub workers: Vec<String>,
    /// Holds the secret that is shared with the workers.
    pub secret_file: PathBuf,
    /// A rank that is silent for this long, or takes this long over a step, is taken to be lost.
    pub timeout: Duration,
    /// Ranks that plan, pack or load and show no progress for this long are taken to hang. Zero is no limit.
    pub longest_stall: Duration,
    /// The `gptoss` binary, which each rank is a process of.
    pub program: PathBuf,
}

impl Default for ParallelOptions {
    fn default() -> Self {
        Self {
            gpus: 1,
            workers: Vec::new(),
            secret_file: PathBuf::new(),
            timeout: Duration::from_secs(20),
            longest_stall: Duration::from_secs(600),
            // Unlike the binary's own path, this still leads to the running version after an upgrade.
            program: "/proc/self/exe".into(),
        }
    }
}

impl ParallelOptions {
    pub fn is_split(&self) -> bool {
        self.gpus > 1 || !self.workers.is_empty()
    }
}

/// How the scheduler treats requests, on any device. [`crate::Engine::set_policy`] changes it in a running engine.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// The most prompt tokens in one step.
    pub chunk: Option<usize>,
    /// The most sequences in one step.
    pub running: usize,
    /// How many requests the engine takes beyond those that it may run at once.
    pub queue: usize,
    /// The share of the time that steps without prompt tokens get while others are in prefill. Below 1.
    pub decode_share: f64,
    /// A reply ends once this many of its tokens only repeat one span. Zero lets it run.
    pub loop_tokens: usize,
    /// Requests share cached prefixes, drafts and compiled grammars whatever their `cache_owner`.
    pub shares_cache: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            chunk: None,
            running: 64,
            queue: 2048,
            decode_share: 0.25,
            loop_tokens: 4096,
            shares_cache: false,
        }
    }
}

impl Options {
    /// The settings' defaults, but with int8 dense weights, so that a load measures nothing.
    pub fn new(cache_folder: impl Into<PathBuf>) -> Self {
        Self {
            cache_folder: cache_folder.into(),
            device: None,
            gpu: GpuOptions::default(),
            cpu_path: None,
            threads: None,
            dense: Some(WeightDtype::Int8),
            context: None,
            cache_tokens: None,
            kv_dtype: KvDtype::Bf16,
            memory_limit: None,
            memory_reserve: None,
            request_memory: None,
            policy: Policy::default(),
            speculation: SpeculationOptions::default(),
            parallel: ParallelOptions::default(),
            share: Share::WHOLE,
            progress: Progress::default(),
        }
    }
}
