//! One rank's part in a split model: the collectives of a step, and the memory that they work in.
//!
//! Every rank keeps the whole residual stream, and adds the same sums to it. So all choose the same experts without a
//! word between them. A step has two all-reduces for each layer, one all-gather of the logits, and one broadcast of the
//! tokens that the first rank has sampled from them.

mod link_test;
mod pages;

use std::sync::Arc;

pub use link_test::LinkSpeed;

use super::CudaDevice;
use super::arguments::{Activations, Epilogue, Gemm, JoinLogits, Norm};
use super::driver::{Address, Allocation, Context, Launch, Pinned, Result};
use super::functions::THREADS;
use super::gpu_weights::GpuMatrix;
use super::launcher::Launcher;
use super::nccl::{Communicator, UniqueId};
use super::sample_requests::GROUP_REQUESTS;
use super::step::Rows;
use super::workspace::Buffer;
use crate::layout::ROW_MULTIPLE;
use crate::profile::Operation;
use crate::{Attention, Capacity, Shape, Share};

/// An allowance for NCCL's own kernels and buffers.
const NCCL_BYTES: usize = 1 << 30;
const BF16_BYTES: usize = 2;

pub struct Rank {
    pub share: Share,
    /// The shape of the whole model.
    pub model: Shape,
    communicator: Communicator,
    /// What this rank would add to the residual stream, and after an all-reduce what all do. BF16, a row for each token.
    sums: Allocation,
    /// A part for each rank, of logits or of a page of the KV cache.
    parts: Allocation,
    /// The numbers from 0 and as many ones, with which `Epilogue::Weighted` only rounds a dense GEMM's sums to BF16.
    own_places: Allocation,
    unit_weights: Allocation,
}

fn sums_bytes(model: &Shape, capacity: &Capacity) -> usize {
    BF16_BYTES * capacity.tokens * model.hidden
}

fn parts_bytes(model: &Shape, share: Share, capacity: &Capacity) -> usize {
    let logits = size_of::<f32>() * GROUP_REQUESTS * share.scanned_rows(model);
    let [full_page, window_page] =
        [Attention::Full, Attention::Window].map(|pool| pages::part_bytes(model, share, capacity, pool));
    share.ranks * logits.max(full_page).max(window_page)
}

fn uploaded(context: &Arc<Context>, bytes: &[u8]) -> Result<Allocation> {
    let memory = Allocation::new(context, bytes.len(), "the collectives")?;
    upload(context, bytes, memory.address())?;
    Ok(memory)
}

/// Waits for the copy.
fn upload(context: &Arc<Context>, bytes: &[u8], to: Address) -> Result<()> {
    let mut staging = Pinned::new(context, bytes.len())?;
    staging.bytes()?.copy_from_slice(bytes);
    staging.upload(bytes.len(), to)?;
    context.synchronize()
}

impl CudaDevice {
    /// The memory that joining a group takes.
    pub fn group_bytes(model: &Shape, share: Share, capacity: &Capacity) -> usize {
        sums_bytes(model, capacity) + parts_bytes(model, share, capacity) + NCCL_BYTES
    }

    /// Makes this device, which holds `share` of `model`, a rank of the group that `id` names. Then it tests and times
    /// the link. From here on every rank must be given the same work in the same order.
    pub fn join(&mut self, id: UniqueId, model: &Shape, share: Share) -> Result<LinkSpeed> {
        assert_eq!(share.shape(model), self.weights().shape);
        self.enter()?;
        let capacity = self.capacity();
        let context = &self.model.resources.context;
        let own_places: Vec<u32> = (0..capacity.tokens as u32).collect();
        let rank = Rank {
            share,
            model: model.clone(),
            sums: Allocation::new(context, sums_bytes(model, &capacity), "the collectives")?,
            parts: Allocation::new(context, parts_bytes(model, share, &capacity), "the collectives")?,
            own_places: uploaded(context, bytemuck::cast_slice(&own_places))?,
            unit_weights: uploaded(context, bytemuck::cast_slice(&vec![1f32; capacity.tokens]))?,
            communicator: Communicator::join(context, id, share)?,
        };
        // A collective also moves padding, which no kernel writes.
        context.zero(rank.sums(), sums_bytes(model, &capacity))?;
        context.zero(rank.parts.address(), parts_bytes(model, share, &capacity))?;
        let speed = link_test::run(&self.model.resources, &rank)?;

        self.model.graphs.clear();
        self.model.sampler.clear_graphs();
        self.model.resources.rank = Some(rank);
        self.capture_graphs()?;
        Ok(speed)
    }

    /// Fails if a link to another rank has broken. No result may be trusted until this has passed after it.
    pub fn check_links(&self) -> Result<()> {
        self.model.resources.rank.as_ref().map_or(Ok(()), |rank| rank.communicator.check())
    }
}

impl Rank {
    /// Where an all-reduce leaves its result.
    pub fn sums(&self) -> Address {
        self.sums.address()
    }

    /// The arguments with which a dense GEMM leaves its result for `all_reduce`.
    pub fn gemm_into_sums(&self, matrix: &GpuMatrix, input: Activations) -> Gemm {
        Gemm {
            assignments: self.own_places.address(),
            routing_weights: self.unit_weights.address(),
            ..matrix.gemm(input, Epilogue::Weighted, Activations::at(self.sums()))
        }
    }

    /// Leaves the sum of each token's `Buffer::ExpertOutputs` for `all_reduce`.
    pub fn sum_experts(&self, launcher: &mut Launcher<'_>, rows: Rows) -> Result<()> {
        let resources = launcher.resources;
        let arguments = Norm {
            row_count: rows.count,
            terms: resources.workspace.at(Buffer::ExpertOutputs),
            term_count: self.model.experts_per_token as u32,
            normed: self.sums(),
            hidden: self.model.hidden as u32,
            ..Norm::default()
        };
        launcher.operation = Operation::Norm;
        launcher.launch(Launch::simple(&resources.functions.sum_terms, [rows.max, 1]), &arguments)
    }

    pub fn all_reduce(&self, launcher: &mut Launcher<'_>, rows: usize) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        // SAFETY: `sums` has a row for each token of any batch that `check_batch` passes, and freeing it waits for the stream.
        launcher.collective("all_reduce", || unsafe {
            self.communicator.all_reduce(self.sums(), rows * self.model.hidden)
        })
    }

    /// The rows of `lm_head` that this rank scans, which are the first that it holds.
    pub fn scanned_part(&self, lm_head: &GpuMatrix) -> GpuMatrix {
        lm_head.first_rows(self.share.scanned_rows(&self.model))
    }

    /// Where this rank's LM head leaves its logits for `gather_logits`.
    pub fn own_logits(&self, requests: usize) -> Address {
        self.own_part(self.logits_bytes(requests))
    }

    /// Leaves the first rank all ranks' logits, in `Buffer::Logits`.
    pub fn gather_logits(&self, launcher: &mut Launcher<'_>, requests: usize) -> Result<()> {
        self.all_gather(launcher, self.logits_bytes(requests))?;
        if !self.share.is_first() {
            return Ok(());
        }
        let resources = launcher.resources;
        let logits_stride = self.model.vocab_size.next_multiple_of(ROW_MULTIPLE);
        let arguments = JoinLogits {
            gathered: self.parts.address(),
            logits: resources.workspace.at(Buffer::Logits),
            scanned_rows: self.share.scanned_rows(&self.model) as u32,
            logits_stride: logits_stride as u32,
        };
        let grid = [logits_stride.div_ceil(4 * THREADS), requests];
        launcher.launch(Launch::simple(&resources.functions.join_logits, grid), &arguments)
    }

    /// One rank's logits for that many requests.
    fn logits_bytes(&self, requests: usize) -> usize {
        size_of::<f32>() * requests * self.share.scanned_rows(&self.model)
    }

    fn own_part(&self, part_bytes: usize) -> Address {
        self.parts.address() + (self.share.rank * part_bytes) as u64
    }

    fn all_gather(&self, launcher: &mut Launcher<'_>, part_bytes: usize) -> Result<()> {
        // SAFETY: `parts` has room for a group of requests' logits and for a page, and freeing it waits for the stream.
        launcher.collective("all_gather", || unsafe {
            self.communicator.all_gather(self.parts.address(), part_bytes)
        })
    }

    /// Gives every rank the first one's `bytes` at `start`, which lie in the network's own memory.
    pub fn broadcast(&self, launcher: &mut Launcher<'_>, start: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: freeing the network's memory waits for the stream.
        launcher.collective("broadcast", || unsafe { self.communicator.broadcast(start, bytes) })
    }
}
