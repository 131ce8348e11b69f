//! The CUDA device. See docs/internals/cuda-kernels.md.
//!
//! A step goes from `network` through `step`, which describes the batch, to `forward`, which launches the kernels of
//! `device_code/`. When decoding, `graphs` captures those launches once and replays them. `sampler` then makes tokens,
//! which `run_ahead` can feed to the next step without the host. In a split model, `rank` adds the collectives.

mod arguments;
mod attention_tasks;
mod bandwidth;
mod config;
mod draft;
mod driver;
mod forward;
mod functions;
mod gpu;
mod gpu_weights;
mod graphs;
mod images;
mod inspection;
mod launcher;
mod libcuda;
mod nccl;
mod network;
pub mod oracle;
mod packer;
mod pages;
mod prefetch;
mod probe;
mod rank;
mod run_ahead;
mod sample_launches;
mod sample_requests;
mod sampler;
mod step;
mod timeline;
mod workspace;

use std::time::Duration;

pub use config::{Config, Family, GemmOp, PREFILL_FROM, TileConfig};
use draft::DraftModel;
pub use driver::has_faulted;
use driver::{Context, Event, Result};
use forward::ForwardPass;
pub use gpu::{Discovery, Gpu, discover};
use gpu_weights::GpuWeights;
pub use gpu_weights::Placement;
use graphs::GraphKey;
pub use images::{built_targets, image};
pub use nccl::{NcclVersion, UniqueId};
use network::{Network, Resources};
pub use probe::{Probe, Stage, Value};
pub use rank::LinkSpeed;
use run_ahead::EmbeddingTable;
pub use sample_requests::rounds as sampling_rounds;
use sampler::Outcome;
use step::Step;
use workspace::Workspace;

use crate::profile::{Operation, Profiler, Traffic};
use crate::{
    Attention, Batch, Capacity, Device, DeviceError, DraftShape, DraftWeights, KvDtype, PendingToken,
    SampleRequest, Shape, States, Weights, check_batch,
};

/// A GPU that has been idle takes some tenths of a second to raise its clock.
pub const WARM_UP: Duration = Duration::from_millis(250);
/// An allowance for the driver's own context, the loaded kernels and the CUDA graphs.
const DRIVER_BYTES: usize = 512 << 20;
/// The router's kernels keep a token's logits in one warp's registers, and give each lane one of its top experts.
const MAX_EXPERTS: usize = 128;
const MAX_EXPERTS_PER_TOKEN: usize = 32;
/// A norm keeps a token's residual stream in one block's registers.
const MAX_HIDDEN: usize = 3072;

pub struct CudaDevice {
    traffic: Traffic,
    draft: Option<DraftModel>,
    /// `None` unless steps may run ahead.
    embeddings: Option<EmbeddingTable>,
    /// A forward pass is queued behind the samples that are to be collected.
    is_ahead: bool,
    /// The weights that the device was opened with, once `replace_dense` has put others in use. Their experts are still
    /// read, from the GPU's copy or from the host's memory.
    first_weights: Option<(GpuWeights, Weights)>,
    model: Network,
}

impl CudaDevice {
    /// The memory that the device needs beside the weights and the KV cache. `capacity.cache` does not matter.
    pub fn working_bytes(gpu: &Gpu, shape: &Shape, capacity: &Capacity) -> usize {
        Workspace::bytes(gpu, shape, capacity) + 2 * gpu_weights::STAGING_BYTES + DRIVER_BYTES
    }

    /// What a draft model needs beside its weights and its KV cache.
    pub fn draft_working_bytes(gpu: &Gpu, shape: &DraftShape, capacity: &Capacity) -> usize {
        DraftModel::bytes(gpu, shape, capacity)
    }

    pub fn new(
        gpu: &Gpu,
        weights: Weights,
        capacity: Capacity,
        placement: Placement,
        config: Config,
    ) -> Result<Self> {
        Self::with_copy_callback(gpu, weights, capacity, placement, config, &|_| ())
    }

    /// As `new`. If the weights are copied, `on_copied` gets each piece of the original once that may be dropped.
    pub fn with_copy_callback(
        gpu: &Gpu,
        weights: Weights,
        capacity: Capacity,
        placement: Placement,
        config: Config,
        on_copied: &dyn Fn(&[u8]),
    ) -> Result<Self> {
        if let Some(reason) = gpu.unusable().or_else(|| refusal(gpu, &weights.shape, &capacity, placement)) {
            return Err(DeviceError::Refused(reason));
        }
        config.check(gpu)?;
        let context = Context::open(gpu.index)?;
        let model = Network::new(&context, gpu, weights, capacity, config, |weights| {
            GpuWeights::new(&context, weights, &[], placement, on_copied)
        })?;
        Ok(Self {
            traffic: Traffic::default(),
            draft: None,
            embeddings: None,
            is_ahead: false,
            first_weights: None,
            model,
        })
    }

    /// Lets kernels read the embedding table, which `forward_ahead` needs. `Copied` takes pinned memory of the host.
    pub fn allow_running_ahead(&mut self, placement: Placement) -> Result<()> {
        self.enter()?;
        let Resources { context, gpu, weights, capacity, .. } = &self.model.resources;
        if let Some(reason) = refusal(gpu, &weights.shape, capacity, placement) {
            return Err(DeviceError::Refused(reason));
        }
        self.embeddings = Some(EmbeddingTable::new(context, weights, placement)?);
        Ok(())
    }

    /// The draft model runs with the configuration that the device has now.
    pub fn attach_draft(&mut self, weights: DraftWeights) -> Result<()> {
        self.enter()?;
        let (draft, aux_states) = DraftModel::new(&self.model.resources, weights)?;
        // The graphs captured so far do not copy the hidden states that the draft model reads, so capture them again.
        self.model.graphs.clear();
        self.model.resources.aux_states = Some(aux_states);
        // No batch so far has left any aux hidden states.
        self.model.last_batch.tokens = 0;
        self.draft = Some(draft);
        self.capture_graphs()
    }

    pub fn gpu(&self) -> &Gpu {
        &self.model.resources.gpu
    }

    pub fn weights(&self) -> &Weights {
        &self.model.resources.weights
    }

    pub fn capacity(&self) -> Capacity {
        self.model.resources.capacity
    }

    pub fn config(&self) -> Config {
        self.model.resources.config
    }

    /// Takes effect from the next batch, and drops the captured CUDA graphs.
    pub fn configure(&mut self, config: Config) -> Result<()> {
        config.check(self.gpu())?;
        self.model.graphs.clear();
        self.model.sampler.clear_graphs();
        self.model.resources.config = config;
        Ok(())
    }

    /// Captures every CUDA graph now. Otherwise each is captured by the first step that needs it.
    pub fn capture_graphs(&mut self) -> Result<()> {
        self.enter()?;
        let Network { graphs, resources, step_staging, .. } = &mut self.model;
        graphs.capture_all(resources, step_staging)
    }

    /// As `sample`, for requests that `sampling_rounds` has cut. All ranks of a split model must take the same rounds.
    pub fn sample_rounds(&mut self, rounds: &[&[SampleRequest]]) -> Result<()> {
        self.enter()?;
        self.model.sample_rounds(rounds)
    }

    /// The GPU's seconds for `forward`.
    pub fn time_forward(&mut self, batch: &Batch<'_>) -> Result<f64> {
        self.enter()?;
        let context = self.model.resources.context.clone();
        Event::time(&context, || self.forward(batch))
    }

    /// Queues the forward pass of a step that has begun.
    fn run(&mut self, batch: &Batch<'_>, step: Step) -> Result<()> {
        let Resources { weights, capacity, timeline, .. } = &self.model.resources;
        self.traffic.add(weights.dense_reads(batch, capacity.cache.dtype));
        timeline.switch(self.traffic.profiler.is_running());
        self.model.run(GraphKey::of_model(step), |pass: ForwardPass<'_>| pass.run())
    }

    /// Makes the GPU's context current. Every entry does this, since the device may have moved to another thread.
    fn enter(&self) -> Result<()> {
        self.model.resources.context.enter()
    }
}

/// Why the kernels cannot serve this, and the cure.
fn refusal(gpu: &Gpu, shape: &Shape, capacity: &Capacity, placement: Placement) -> Option<String> {
    // A grid has at most 65,535 rows. The plain GEMM takes one for every eight assignments, and one for each expert.
    let max_tokens = 8 * (usize::from(u16::MAX) - shape.experts.min(MAX_EXPERTS)) / shape.experts_per_token;
    if capacity.cache.dtype == KvDtype::F32 {
        Some("a GPU keeps its cache in bf16 or fp8; set cache.dtype to one of them".into())
    } else if placement == Placement::Mapped && !gpu.pageable_access {
        Some(format!("{} cannot read mapped files; set weights.placement = copied", gpu.name))
    } else if shape.experts > MAX_EXPERTS || shape.experts_per_token > MAX_EXPERTS_PER_TOKEN {
        Some(format!(
            "the GPU's kernels route to at most {MAX_EXPERTS_PER_TOKEN} of {MAX_EXPERTS} experts; use --device cpu"
        ))
    } else if shape.hidden > MAX_HIDDEN {
        Some(format!("the GPU's kernels take a hidden_size of at most {MAX_HIDDEN}; use --device cpu"))
    } else if capacity.tokens > max_tokens {
        Some(format!("a step on a GPU takes at most {max_tokens} tokens; use smaller chunks"))
    } else {
        None
    }
}

impl Device for CudaDevice {
    fn forward(&mut self, batch: &Batch<'_>) -> Result<()> {
        check_batch(batch, self.model.resources.model_shape(), &self.capacity())?;
        if batch.is_empty() {
            self.model.last_batch.outputs = 0;
            return Ok(());
        }
        self.enter()?;
        let step = self.model.begin_step(batch)?;
        self.run(batch, step)
    }

    /// A profile charges each step's launches at its `collect`, so it takes the steps one at a time.
    fn can_run_ahead(&self) -> bool {
        let is_profiled = self.traffic.profiler.is_running() || self.model.resources.timeline.is_on();
        self.embeddings.is_some() && self.model.sampler.has_all_tokens() && !is_profiled
    }

    fn forward_ahead(&mut self, batch: &Batch<'_>, pending: &[PendingToken]) -> Result<()> {
        check_batch(batch, self.model.resources.model_shape(), &self.capacity())?;
        self.enter()?;
        let Some(embeddings) = &self.embeddings else {
            return Err(DeviceError::Internal("the GPU was not set up to run ahead".into()));
        };
        let step = embeddings.begin_step(&mut self.model, batch, pending)?;
        self.is_ahead = true;
        self.run(batch, step)
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<()> {
        self.enter()?;
        self.model.sample(requests)
    }

    fn collect(&mut self) -> Result<Vec<Outcome>> {
        self.enter()?;
        let is_ahead = std::mem::take(&mut self.is_ahead);
        let outcomes = if is_ahead { self.model.sampler.collect()? } else { self.model.collect()? };
        let Network { sampler, resources, .. } = &mut self.model;
        resources.timeline.report(&self.traffic.profiler)?;
        // Only the GPU knows which experts were chosen, and it sends their count along with the tokens.
        let experts = sampler.experts_read - self.traffic.experts;
        self.traffic.experts += experts;
        self.traffic.add(resources.weights.expert_reads(experts));
        self.traffic.add([(Operation::LmHead, std::mem::take(&mut sampler.lm_head_bytes_read))]);
        Ok(outcomes)
    }

    fn is_async(&self) -> bool {
        true
    }

    fn copy_page(&mut self, pool: Attention, from: u32, to: u32) -> Result<()> {
        self.enter()?;
        self.model.copy_page(pool, from, to)?;
        if let Some(draft) = &self.draft {
            draft.network.copy_page(pool, from, to)?;
        }
        Ok(())
    }

    fn read_page(&mut self, pool: Attention, page: u32) -> Result<Vec<u8>> {
        self.enter()?;
        let mut contents = Vec::new();
        self.model.read_page(pool, page, &mut contents)?;
        if let Some(draft) = &mut self.draft {
            draft.network.read_page(pool, page, &mut contents)?;
        }
        Ok(contents)
    }

    fn write_page(&mut self, pool: Attention, page: u32, contents: &[u8]) -> Result<()> {
        self.enter()?;
        let (own_contents, draft_contents) = contents.split_at(self.model.host_page_bytes(pool));
        self.model.write_page(pool, page, own_contents)?;
        if let Some(draft) = &mut self.draft {
            draft.network.write_page(pool, page, draft_contents)?;
        }
        Ok(())
    }

    fn draft(&mut self, batch: &Batch<'_>, states: States<'_>) -> Result<()> {
        self.enter()?;
        let draft = self.draft.as_mut().ok_or_else(DeviceError::no_draft_model)?;
        draft.forward(&self.model, batch, states)
    }

    fn sample_drafts(&mut self, requests: &[SampleRequest]) -> Result<Vec<Outcome>> {
        self.enter()?;
        let draft = self.draft.as_mut().ok_or_else(DeviceError::no_draft_model)?;
        draft.sample(requests)
    }

    fn bytes_read(&self) -> u64 {
        self.traffic.bytes
    }

    fn experts_read(&self) -> u64 {
        self.traffic.experts
    }

    fn profiler(&self) -> Profiler {
        self.traffic.profiler.clone()
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        self.enter()?;
        bandwidth::measure(&self.model.resources)
    }
}
