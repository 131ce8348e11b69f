//! Launches kernels one after the other, with programmatic dependent launch (PDL) where the GPU has it.

use bytemuck::NoUninit;

use super::arguments::Gemm;
use super::driver::{Launch, Result};
use super::functions::GemmKernel;
use super::gpu_weights::GpuMatrix;
use super::network::Resources;
use super::prefetch::Ahead;
use super::step::Rows;
use super::{Family, GemmOp};
use crate::profile::Operation;

pub struct Launcher<'a> {
    pub resources: &'a Resources,
    /// The first launch follows a copy. A kernel reads its step before it waits, so it must not overlap that copy.
    follows_kernel: bool,
    /// What the next launches are part of. A profile files them under it, and a GEMM's prefetch depends on it.
    pub operation: Operation,
    /// The layer of the next launches, if their GEMMs are to prefetch for later ones.
    pub prefetching_layer: Option<usize>,
}

impl<'a> Launcher<'a> {
    pub fn new(resources: &'a Resources) -> Self {
        Self { resources, follows_kernel: false, operation: Operation::Norm, prefetching_layer: None }
    }

    /// Does nothing if the grid is empty.
    pub fn launch(&mut self, launch: Launch<'_>, arguments: &impl NoUninit) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        let Resources { context, gpu, config, timeline, .. } = self.resources;
        let is_timed = timeline.is_on();
        let may_overlap = config.dependent_launch && gpu.has_dependent_launch() && !is_timed;
        let is_dependent = self.follows_kernel && may_overlap;
        self.follows_kernel = true;
        // SAFETY: arguments point only into the network's memory, which is sized for any batch that `check_batch`
        // passes, and is freed only once the stream has ended.
        let start = || unsafe { context.launch(launch, arguments, is_dependent) };
        if is_timed { timeline.time(context, self.operation, launch.function.name, start) } else { start() }
    }

    /// Has NCCL queue a collective. Its kernels know nothing of PDL, so the next launch waits for their end.
    pub fn collective(&mut self, name: &'static str, start: impl FnOnce() -> Result<()>) -> Result<()> {
        let Resources { context, timeline, .. } = self.resources;
        self.follows_kernel = false;
        if timeline.is_on() { timeline.time(context, Operation::Collectives, name, start) } else { start() }
    }

    /// Multiplies all `rows` by one matrix, with the kernel that suits their number.
    pub fn dense_gemm(
        &mut self,
        family: Family,
        op: GemmOp,
        matrix: &GpuMatrix,
        rows: Rows,
        gemm: Gemm,
    ) -> Result<()> {
        let kernel = GemmKernel::choose(family, op, self.resources.config.tile_config(op), rows.max);
        self.dense_gemm_with(kernel, matrix, rows, gemm)
    }

    pub fn dense_gemm_with(
        &mut self,
        kernel: GemmKernel,
        matrix: &GpuMatrix,
        rows: Rows,
        gemm: Gemm,
    ) -> Result<()> {
        let kernel = kernel.for_dtype(matrix.dtype);
        let groups = rows.max.div_ceil(kernel.group_slots());
        self.gemm(kernel, matrix, groups, Gemm { count: rows.count, ..gemm })
    }

    /// `grid_rows` is how many rows of blocks share the GEMM's groups.
    pub fn gemm(
        &mut self,
        kernel: GemmKernel,
        matrix: &GpuMatrix,
        grid_rows: usize,
        mut gemm: Gemm,
    ) -> Result<()> {
        let launch = self.resources.functions.gemm(kernel, matrix.dtype, &mut gemm, grid_rows);
        if let Some(layer) = self.prefetching_layer {
            let ahead = Ahead::of(self.operation, &self.resources.gpu_weights.layers, layer);
            gemm.ahead = ahead.start;
            gemm.ahead_block_bytes = ahead.bytes_for_each(launch.grid[0] * launch.grid[1]) as u32;
            gemm.evict_first = 1;
        }
        self.launch(launch, &gemm)
    }
}
