//! Chooses the device, says what it needs and has, and opens it.

mod cuda;
mod setup;
mod timing_files;

pub use cuda::CudaBackend;
use gptoss_kernels::bring_up::{Cards, Found, WeightPages, choose_gpu};
use gptoss_kernels::cpu::{CpuDevice, CpuPath};
use gptoss_kernels::cuda::{built_targets, discover};
use gptoss_kernels::{
    Capacity, Decision, DeviceError, DraftShape, DraftWeights, KvDtype, ReplaceDense, Shape, Share, Subject,
    WeightDtype,
};
use serde::{Deserialize, Serialize};
pub use setup::Setup;
use sysinfo::System;

use crate::claims::{Pool, Unseen};
use crate::container::ContainerMemory;
use crate::options::{DeviceKind, GpuOptions, Options};
use crate::packed::{self, Packed};

/// The program, the vocabulary, and the pages on their way to and from the disk cache.
const PROCESS_BYTES: u64 = 256 << 20;
const MAX_DEFAULT_RESERVE: u64 = 12 << 30;

#[derive(Clone, Debug)]
pub enum Backend {
    Cpu { path: CpuPath, threads: usize },
    Cuda(CudaBackend),
}

/// The memory that the weights and the KV cache will live in.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub available: u64,
    /// What to leave to the rest of the system unless `memory.reserve` is set.
    pub default_reserve: u64,
}

/// The most tokens of prefill in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunks {
    /// When no other request waits for the step to end.
    pub alone: usize,
    /// When other requests wait for the step to end.
    pub shared: usize,
}

impl Chunks {
    /// These are the defaults, and `setting` takes the place of both.
    pub fn unless_set(self, setting: Option<usize>) -> Self {
        setting.map_or(self, |chunk| Self { alone: chunk, shared: chunk })
    }
}

impl Backend {
    pub fn choose(options: &Options, decisions: &mut Vec<Decision>) -> Result<Self, DeviceError> {
        let gpu_setting = gpu_setting(&options.gpu);
        let has_kernels = built_targets().next().is_some();
        let no_kernels = if has_kernels { "" } else { "; this build has no CUDA kernels" };
        if options.device == Some(DeviceKind::Cpu) {
            let unused = gpu_setting.map(|key| format!("; {key} counts only on a GPU")).unwrap_or_default();
            decisions.push(Decision::new(Subject::DeviceKind, "cpu", format!("as set{no_kernels}{unused}")));
            return Self::cpu(options, decisions);
        }

        let is_whole = options.share == Share::WHOLE;
        let cards = Cards::of_this_machine();
        let absence = match choose_gpu(discover(), cards, &options.gpu)? {
            Found::Nothing { reason } => format!("{reason}{no_kernels}"),
            Found::Gpu { gpu, alike, decisions: about_gpus } => {
                let reason = if options.device.is_some() { "as set" } else { "there is a GPU" };
                let mut backend = CudaBackend::new(gpu, &options.gpu)?;
                backend.alike_gpus = alike;
                decisions.push(Decision::new(Subject::DeviceKind, "cuda", reason));
                // A rank does not know which of the other GPUs its group uses.
                let is_known = |decision: &Decision| decision.subject != Subject::UnusedGpu || is_whole;
                decisions.extend(about_gpus.into_iter().filter(is_known));
                decisions.extend(backend.decisions());
                return Ok(Self::Cuda(backend));
            }
        };

        if !is_whole {
            let cure = "take parallel.gpus and parallel.workers out of the settings";
            return Err(DeviceError::Refused(format!("a split model needs GPUs, but {absence}; {cure}")));
        }
        let needs_gpu = if options.device.is_some() { Some("device.kind = cuda") } else { gpu_setting };
        if let Some(key) = needs_gpu {
            return Err(DeviceError::Refused(format!("{key} needs a GPU, but {absence}; use --device cpu")));
        }
        // A card that is there and out of reach is worth a warning.
        let is_warning = cards != Cards::None;
        decisions.push(Decision { is_warning, ..Decision::new(Subject::DeviceKind, "cpu", absence) });
        Self::cpu(options, decisions)
    }

    fn cpu(options: &Options, decisions: &mut Vec<Decision>) -> Result<Self, DeviceError> {
        if options.gpu.tune_again {
            return Err(DeviceError::Refused(
                "the model would run on the CPU, and only a GPU's kernels are tuned".into(),
            ));
        }
        let (path, path_decision) = CpuPath::choose(options.cpu_path)?;
        let (threads, threads_reason) = match options.threads {
            Some(threads) => (threads, "as set"),
            None => (
                std::thread::available_parallelism().map_or(1, usize::from),
                "every core that this process may use",
            ),
        };
        decisions.extend([path_decision, Decision::new(Subject::Threads, threads, threads_reason)]);
        Ok(Self::Cpu { path, threads })
    }

    /// The memory that is available, less what other processes have planned and the system does not show.
    pub fn memory(&self, unseen: Unseen) -> Result<Memory, DeviceError> {
        match self {
            Self::Cpu { .. } => Ok(host_memory(unseen)),
            Self::Cuda(cuda) => cuda.memory(unseen),
        }
    }

    pub(crate) fn pool(&self) -> Pool {
        match self {
            Self::Cuda(cuda) if self.is_discrete() => {
                Pool::gpu(cuda.gpu().index, std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref())
            }
            _ => Pool::host(),
        }
    }

    /// A discrete GPU's plan is of its own memory alone.
    pub(crate) fn is_discrete(&self) -> bool {
        matches!(self, Self::Cuda(cuda) if !cuda.gpu().integrated)
    }

    /// What to call `Memory::available`.
    pub fn memory_name(&self) -> &'static str {
        if self.is_discrete() { "free on the GPU" } else { "available" }
    }

    pub fn kv_dtype(&self, wanted: KvDtype) -> KvDtype {
        match self {
            Self::Cpu { path: CpuPath::Reference, .. } if wanted == KvDtype::Bf16 => KvDtype::F32,
            _ => wanted,
        }
    }

    pub fn default_chunks(&self) -> Chunks {
        match self {
            // A CPU's time grows with each token of a step, so small chunks cost it little and spare others long waits.
            Self::Cpu { .. } => Chunks { alone: 512, shared: 128 },
            // A chunk of any size reads nearly every expert, so only large ones keep a GPU busy, and the
            // system's memory is slower than a card's.
            Self::Cuda(cuda) if cuda.gpu().integrated => Chunks { alone: 8192, shared: 2048 },
            Self::Cuda(_) => Chunks { alone: 4096, shared: 2048 },
        }
    }

    /// Mapped weights count in full, although `MemAvailable` takes them for free memory.
    pub fn weight_bytes(&self, shape: &Shape, dense: WeightDtype, share: Share) -> u64 {
        if self.is_discrete() {
            packed::bytes_before_embedding(shape, dense, share)
        } else {
            packed::bytes(shape, dense, share)
        }
    }

    /// The memory that is needed beside the weights and the KV cache.
    pub fn working_bytes(&self, shape: &Shape, share: Share, capacity: Capacity) -> u64 {
        let device = match self {
            Self::Cpu { .. } => CpuDevice::working_bytes(shape, capacity.tokens) as u64,
            Self::Cuda(cuda) => cuda.working_bytes(shape, share, capacity),
        };
        device + if self.is_discrete() { 0 } else { PROCESS_BYTES }
    }

    /// The same for a draft model.
    pub fn draft_working_bytes(&self, shape: &DraftShape, capacity: Capacity) -> u64 {
        match self {
            Self::Cpu { .. } => CpuDevice::draft_working_bytes(shape, capacity.tokens) as u64,
            Self::Cuda(cuda) => cuda.draft_working_bytes(shape, capacity),
        }
    }

    /// Brings `decisions` up to date with what only loading can decide, and logs the changes.
    pub fn open(
        &self,
        packed: &Packed,
        draft: Option<DraftWeights>,
        capacity: Capacity,
        options: &Options,
        decisions: &mut Vec<Decision>,
    ) -> Result<(Box<dyn ReplaceDense>, Setup), DeviceError> {
        Ok(match self {
            Self::Cpu { path, threads } => {
                packed.pages.prefault();
                let mut device = CpuDevice::new(packed.weights.clone(), capacity, *path, *threads)?;
                if let Some(draft) = draft {
                    device.attach_draft(draft)?;
                }
                (Box::new(device), Setup::Cpu { path: *path, threads: *threads })
            }
            Self::Cuda(cuda) => {
                let (device, setup) = cuda.open(packed, draft, capacity, options, decisions)?;
                (Box::new(device), setup)
            }
        })
    }
}

/// A setting that was given and has no meaning on a CPU.
fn gpu_setting(options: &GpuOptions) -> Option<&'static str> {
    if options.index.is_some() {
        Some("device.index")
    } else if options.family.is_some() {
        Some("kernels.experts")
    } else if options.placement.is_some() {
        Some("weights.placement")
    } else {
        None
    }
}

/// `MemAvailable`, or less where a control group caps this process.
fn host_memory(unseen: Unseen) -> Memory {
    let mut system = System::new();
    system.refresh_memory();
    let mut total = system.total_memory();
    let mut available = system.available_memory().saturating_sub(unseen.on_machine);
    if let Some(container) = ContainerMemory::now(total) {
        total = container.limit;
        available = available.min(container.available.saturating_sub(unseen.in_container));
    }
    Memory { available, default_reserve: (total / 10).min(MAX_DEFAULT_RESERVE) }
}
