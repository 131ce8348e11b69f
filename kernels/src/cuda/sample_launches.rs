//! The launches of the LM head and of the sampling kernels, and the memory in which those hand on their work.

use std::sync::Arc;

use super::arguments::{Activations, Epilogue, Gemm, Sampling};
use super::driver::{Address, Allocation, Context, Function, Launch, Pinned, Result};
use super::functions::THREADS;
use super::gpu_weights::GpuMatrix;
use super::launcher::Launcher;
use super::network::Resources;
use super::sample_requests::{GROUP_REQUESTS, PackedGroup};
use super::step::Rows;
use super::workspace::Buffer;
use super::{Family, GemmOp};
use crate::layout::ROW_MULTIPLE;
use crate::profile::Operation;
use crate::two_stage::{self, MAX_ERROR, PROBED_TILES, TOP_K_ERROR, TOP_P_ERROR};
use crate::{Shape, Weights};

/// The sizes of `SampleState` and `SamplePart`, which `sampling.cuh` asserts.
const STATE_BYTES: usize = 5264;
const PART_BYTES: usize = 184;
/// A thread takes four tokens.
const BLOCK_TOKENS: usize = 4 * THREADS;
/// The lowest bit of each digit of the radix search.
const DIGIT_SHIFTS: [u32; 4] = [24, 16, 8, 0];

/// The blocks of one request.
fn blocks(shape: &Shape) -> usize {
    shape.vocab_size.div_ceil(BLOCK_TOKENS).next_multiple_of(PROBED_TILES)
}

fn logits_stride(shape: &Shape) -> usize {
    shape.vocab_size.next_multiple_of(ROW_MULTIPLE)
}

pub struct SampleLaunches {
    /// The states of a group's requests, then their parts, and then the coarse LM head's row sizes.
    memory: Allocation,
}

/// Where a round's results go.
#[derive(Clone, Copy)]
pub struct Results {
    pub samples: Address,
    pub tiles_rescored: Address,
}

impl SampleLaunches {
    const PARTS_START: usize = GROUP_REQUESTS * STATE_BYTES;

    fn row_sizes_start(shape: &Shape) -> usize {
        Self::PARTS_START + GROUP_REQUESTS * blocks(shape) * PART_BYTES
    }

    pub fn bytes(shape: &Shape) -> usize {
        Self::row_sizes_start(shape) + size_of::<f32>() * logits_stride(shape)
    }

    /// `staging` has room for a float for each row of the LM head.
    pub fn new(context: &Arc<Context>, weights: &Weights, staging: &mut Pinned) -> Result<Self> {
        let memory = Allocation::new(context, Self::bytes(&weights.shape), "the sampler")?;
        context.zero(memory.address(), Self::PARTS_START)?;
        let row_sizes = two_stage::row_sizes(&weights.lm_head);
        let row_sizes: &[u8] = bytemuck::cast_slice(&row_sizes);
        if !row_sizes.is_empty() {
            staging.bytes()?[..row_sizes.len()].copy_from_slice(row_sizes);
            staging
                .upload(row_sizes.len(), memory.address() + Self::row_sizes_start(&weights.shape) as u64)?;
        }
        Ok(Self { memory })
    }

    /// Launches the LM head with the kernels of `family`, if there is one, and then the sampling kernels.
    pub fn launch(
        &self,
        launcher: &mut Launcher<'_>,
        family: Option<Family>,
        group: &PackedGroup,
        results: Results,
    ) -> Result<()> {
        let resources = launcher.resources;
        let (functions, shape) = (&resources.functions, &resources.weights.shape);
        if let Some(family) = family {
            launcher.operation = Operation::LmHead;
            launch_lm_head(
                launcher,
                family,
                &resources.scanned_lm_head(group.is_coarse),
                group.rows,
                group.sources,
            )?;
        }
        if resources.rank.as_ref().is_some_and(|rank| !rank.share.is_first()) {
            return Ok(());
        }

        let start = self.memory.address();
        let sampling = Sampling {
            requests: group.requests,
            samples: results.samples,
            states: start,
            parts: start + Self::PARTS_START as u64,
            logits: resources.workspace.at(Buffer::Logits),
            row_sizes: if group.is_coarse { start + Self::row_sizes_start(shape) as u64 } else { 0 },
            lm_head: resources.gpu_weights.lm_head.address,
            normed: resources.workspace.at(Buffer::Normed),
            tiles_rescored: results.tiles_rescored,
            vocab_size: shape.vocab_size as u32,
            logits_stride: logits_stride(shape) as u32,
            hidden: shape.hidden as u32,
            max_error: MAX_ERROR,
            top_k_error: TOP_K_ERROR,
            top_p_error: TOP_P_ERROR,
            ..Sampling::default()
        };
        launcher.operation = Operation::Sampler;
        let blocks = blocks(shape);
        let mut launch = |function: &Function, blocks: usize, sampling: &Sampling| {
            launcher.launch(Launch::simple(function, [blocks, group.rows.max]), sampling)
        };
        launch(&functions.sample_scan, blocks, &sampling)?;
        if group.is_coarse {
            launch(&functions.sample_probe, PROBED_TILES, &sampling)?;
        }
        // A filter can leave coarse logits too close to call, and the second attempt rescores them all.
        let attempts = if group.is_coarse && group.has_filter { 2 } else { 1 };
        for _ in 0..attempts {
            if group.is_coarse {
                launch(&functions.sample_rescore, blocks, &sampling)?;
            }
            for (is_wanted, by_probability) in [(group.has_top_k, 0), (group.has_top_p, 1)] {
                for digit_shift in DIGIT_SHIFTS.into_iter().filter(|_| is_wanted) {
                    launch(
                        &functions.sample_select,
                        blocks,
                        &Sampling { by_probability, digit_shift, ..sampling },
                    )?;
                }
            }
            if group.has_filter {
                launch(&functions.sample_filtered, blocks, &sampling)?;
            }
        }
        Ok(())
    }
}

/// Writes `Buffer::Logits` for the normed outputs that `sources` names, or for the first ones if it is null.
pub fn launch_lm_head(
    launcher: &mut Launcher<'_>,
    family: Family,
    lm_head: &GpuMatrix,
    rows: Rows,
    sources: Address,
) -> Result<()> {
    let Resources { workspace, rank, .. } = launcher.resources;
    let input = Activations::at(workspace.at(Buffer::Normed));
    let output = rank.as_ref().map_or(workspace.at(Buffer::Logits), |rank| rank.own_logits(rows.max));
    let gemm = Gemm { sources, ..lm_head.gemm(input, Epilogue::Store, Activations::at(output)) };
    launcher.dense_gemm(family, GemmOp::LmHead, lm_head, rows, gemm)?;
    rank.as_ref().map_or(Ok(()), |rank| rank.gather_logits(launcher, rows.max))
}
