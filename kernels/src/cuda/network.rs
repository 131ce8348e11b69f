//! One transformer on the GPU, with its weights, KV cache, working memory, CUDA graphs and sampler.
//!
//! The model is one such network, and its draft model is another.

use std::sync::Arc;

use super::draft::AuxStates;
use super::driver::{Address, Context, Pinned, Result};
use super::forward::ForwardPass;
use super::functions::Functions;
use super::gpu_weights::{GpuMatrix, GpuWeights};
use super::graphs::{GraphKey, Graphs};
use super::packer::Packer;
use super::rank::Rank;
use super::sample_requests::rounds;
use super::sampler::{Outcome, Sampler};
use super::step::{self, Step, StepBuilder};
use super::timeline::Timeline;
use super::workspace::{Buffer, Workspace};
use super::{Config, Family, Gpu};
use crate::{Attention, Batch, Capacity, SampleRequest, Shape, Weights};

pub struct Network {
    pub graphs: Graphs,
    /// Where the host writes a step before it is copied to `Buffer::Step`.
    pub step_staging: Pinned,
    /// What pages of the KV cache pass through, once one has been read or written.
    pub page_staging: Option<Pinned>,
    pub sampler: Sampler,
    pub last_batch: LastBatch,
    pub resources: Resources,
}

/// Everything that a launch may point to.
///
/// Freeing any of the GPU's memory waits for the stream. So by the time that `weights`, which comes last, is dropped,
/// no kernel reads its mapped files any more.
pub struct Resources {
    pub gpu: Gpu,
    pub config: Config,
    pub capacity: Capacity,
    pub functions: Functions,
    pub gpu_weights: GpuWeights,
    pub workspace: Workspace,
    /// Set in a model that has a draft model.
    pub aux_states: Option<AuxStates>,
    /// Set in a rank of a split model.
    pub rank: Option<Rank>,
    pub timeline: Timeline,
    pub context: Arc<Context>,
    pub weights: Weights,
}

/// What the sampler and the draft model need to know of the last forward pass.
#[derive(Clone, Copy)]
pub struct LastBatch {
    pub family: Family,
    pub tokens: usize,
    pub outputs: usize,
    /// The residual stream of the outputs, after the last layer.
    pub final_states: Address,
}

impl Network {
    /// `place_weights` runs last, so that a lack of working memory shows before gigabytes are copied.
    pub fn new(
        context: &Arc<Context>,
        gpu: &Gpu,
        weights: Weights,
        capacity: Capacity,
        config: Config,
        place_weights: impl FnOnce(&Weights) -> Result<GpuWeights>,
    ) -> Result<Self> {
        let shape = &weights.shape;
        Ok(Self {
            graphs: Graphs::default(),
            step_staging: Pinned::new(context, step::max_bytes(gpu, shape, &capacity))?,
            page_staging: None,
            sampler: Sampler::new(context, &weights, &capacity)?,
            last_batch: LastBatch { family: config.decode, tokens: 0, outputs: 0, final_states: 0 },
            resources: Resources {
                gpu: gpu.clone(),
                config,
                capacity,
                functions: Functions::load(context, gpu, capacity.cache.dtype)?,
                workspace: Workspace::new(context, gpu, shape, &capacity)?,
                gpu_weights: place_weights(&weights)?,
                aux_states: None,
                rank: None,
                timeline: Timeline::default(),
                context: context.clone(),
                weights,
            },
        })
    }

    /// Sends the GPU the description of `batch`, which `check_batch` has passed.
    pub fn begin_step(&mut self, batch: &Batch<'_>) -> Result<Step> {
        let step = self.upload_step(|builder, packer| builder.build(batch, packer))?;
        self.record_batch(batch, &step);
        Ok(step)
    }

    pub fn record_batch(&mut self, batch: &Batch<'_>, step: &Step) {
        let final_states = if step.kept.is_some() { Buffer::KeptResidual } else { Buffer::Residual };
        self.last_batch = LastBatch {
            family: step.family,
            tokens: batch.iter().map(|span| span.tokens.len()).sum(),
            outputs: batch.iter().map(|span| span.outputs).sum(),
            final_states: self.resources.workspace.at(final_states),
        };
    }

    /// Queues the one copy to the GPU that a step needs, of whatever `build` packs.
    ///
    /// One staging buffer serves two steps in flight: the last step's copy was the first thing that it did.
    pub fn upload_step<Built>(
        &mut self,
        build: impl FnOnce(StepBuilder<'_>, &mut Packer<'_>) -> Built,
    ) -> Result<Built> {
        let destination = self.resources.workspace.at(Buffer::Step);
        let mut packer = Packer::new(self.step_staging.bytes()?, destination);
        let built = build(self.resources.step_builder(), &mut packer);
        let bytes = packer.used();
        self.step_staging.upload(bytes, destination)?;
        Ok(built)
    }

    /// Queues the forward pass that `launch` makes: as a CUDA graph if the step fits one, and else kernel by kernel.
    pub fn run(&mut self, key: GraphKey, launch: impl FnOnce(ForwardPass<'_>) -> Result<()>) -> Result<()> {
        let resources = &self.resources;
        let launch = || launch(ForwardPass::new(resources, &key.step));
        // A profile puts events between the kernels, which a graph would not.
        if key.step.uses_graph && !resources.timeline.is_on() {
            self.graphs.get_or_capture(&resources.context, key, launch)?.launch()
        } else {
            launch()
        }
    }

    /// Queues the LM head and the sampler for outputs of the last batch.
    pub fn sample(&mut self, requests: &[SampleRequest]) -> Result<()> {
        self.sample_rounds(&rounds(requests, &self.resources.weights.shape, &self.resources.capacity))
    }

    pub fn sample_rounds(&mut self, rounds: &[&[SampleRequest]]) -> Result<()> {
        let LastBatch { family, outputs, .. } = self.last_batch;
        self.sampler.queue(&self.resources, Some(family), outputs, rounds)
    }

    /// Waits for all that was queued, and gives the results of the last `sample`.
    pub fn collect(&mut self) -> Result<Vec<Outcome>> {
        self.resources.context.synchronize()?;
        self.sampler.collect()
    }
}

impl Resources {
    /// The shape that batches are for. In a rank of a split model, that is the whole model's.
    pub fn model_shape(&self) -> &Shape {
        self.rank.as_ref().map_or(&self.weights.shape, |rank| &rank.model)
    }

    /// The size of a page in this GPU's memory.
    pub fn page_bytes(&self, pool: Attention) -> usize {
        self.capacity.cache.dtype.page_bytes(&self.weights.shape, pool)
    }

    /// The rows of the coarse or the exact LM head that this GPU scans.
    pub fn scanned_lm_head(&self, is_coarse: bool) -> GpuMatrix {
        let GpuWeights { lm_head, coarse_lm_head, .. } = &self.gpu_weights;
        let held = coarse_lm_head.as_ref().filter(|_| is_coarse).unwrap_or(lm_head);
        self.rank.as_ref().map_or(*held, |rank| rank.scanned_part(held))
    }

    pub fn step_builder(&self) -> StepBuilder<'_> {
        StepBuilder { gpu: &self.gpu, weights: &self.weights, capacity: &self.capacity, config: &self.config }
    }
}
