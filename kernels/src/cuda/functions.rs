//! The loaded kernels, and the blocks and grids that `device_code/` expects them to be launched with.

use std::sync::Arc;

use super::arguments::Gemm;
use super::driver::{Context, Function, Launch, Module, Result};
use super::{Family, GemmOp, Gpu, TileConfig, image};
use crate::layout::TILE_ROWS;
use crate::{KvDtype, WeightDtype};

pub const WARP: usize = 32;
/// The threads in a block of most kernels.
pub const THREADS: usize = 256;
/// The most tokens of an attention task.
pub const TASK_TOKENS: usize = 16;
/// A block of a streaming GEMM has as many warps as its split, within these.
const MIN_STREAMING_WARPS: usize = 4;
const MAX_STREAMING_WARPS: usize = 8;
/// The rows of a matrix that one block of a GEMM takes.
const PLAIN_ROWS: usize = 64;
const TILED_ROWS: usize = 256;
const FLASH_SHARED_BYTES: usize = 49_152;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GemmKernel {
    Plain,
    Streaming { split: usize },
    Tiled,
    BlockScaled,
}

impl GemmKernel {
    /// `load` is the number of tokens that the matrix, or its average expert, multiplies.
    pub fn choose(family: Family, op: GemmOp, tile_config: TileConfig, load: usize) -> Self {
        match family {
            Family::Plain => Self::Plain,
            Family::Mxfp4 if op == GemmOp::Experts => Self::BlockScaled,
            _ if load >= tile_config.tiled_from => Self::Tiled,
            _ => Self::Streaming { split: tile_config.split },
        }
    }

    /// Int2 is only ever the coarse LM head, which meets a few dozen rows at most, so it has no tiled kernel.
    pub fn for_dtype(self, dtype: WeightDtype) -> Self {
        if self == Self::Tiled && dtype == WeightDtype::Int2 { Self::Streaming { split: 1 } } else { self }
    }

    /// The most slots that a block takes.
    pub const fn group_slots(self) -> usize {
        match self {
            Self::Plain => 8,
            Self::Streaming { .. } => 16,
            Self::Tiled | Self::BlockScaled => 128,
        }
    }
}

/// The builds of one kernel for each dtype of weights.
struct ByDtype {
    int2: Option<Function>,
    mxfp4: Function,
    int6: Function,
    int8: Function,
    bf16: Function,
}

impl ByDtype {
    fn get(&self, dtype: WeightDtype) -> &Function {
        match dtype {
            WeightDtype::Int2 => self.int2.as_ref().expect("`for_dtype` chose the kernel"),
            WeightDtype::Mxfp4 => &self.mxfp4,
            WeightDtype::Int6 => &self.int6,
            WeightDtype::Int8 => &self.int8,
            WeightDtype::Bf16 => &self.bf16,
        }
    }
}

pub struct Functions {
    pub add_and_norm: Function,
    pub embed_sampled: Function,
    pub gather_rows: Function,
    pub copy_rows: Function,
    pub sum_terms: Function,
    pub join_logits: Function,
    pub route_fused: Function,
    pub route_from_logits: Function,
    pub sample_scan: Function,
    pub sample_probe: Function,
    pub sample_rescore: Function,
    pub sample_select: Function,
    pub sample_filtered: Function,
    pub sweep_memory: Function,
    plain_attention: Function,
    flash_attention: Function,
    plain_gemm: Function,
    streaming_gemm: ByDtype,
    tiled_gemm: ByDtype,
    /// `None` on a GPU without block-scaled tensor cores.
    block_scaled_gemm: Option<Function>,
    _module: Module,
}

impl Functions {
    /// The number beside each name is its dynamic shared memory, which for a streaming GEMM is that of one warp. The
    /// GEMMs have theirs in `device_code/` too.
    pub fn load(context: &Arc<Context>, gpu: &Gpu, kv_dtype: KvDtype) -> Result<Self> {
        let fatbin = gpu.target().and_then(image).expect("a usable GPU has kernels");
        let module = Module::load(context, fatbin)?;
        let flash = if kv_dtype == KvDtype::Fp8 { "flash_attention_fp8" } else { "flash_attention_bf16" };
        let streaming = |name, ring_bytes: usize| module.function(name, MAX_STREAMING_WARPS * ring_bytes);
        Ok(Self {
            add_and_norm: module.function("add_and_norm", 0)?,
            embed_sampled: module.function("embed_sampled", 0)?,
            gather_rows: module.function("gather_rows", 0)?,
            copy_rows: module.function("copy_rows", 0)?,
            sum_terms: module.function("sum_terms", 0)?,
            join_logits: module.function("join_logits", 0)?,
            route_fused: module.function("route_fused", 0)?,
            route_from_logits: module.function("route_from_logits", 0)?,
            sample_scan: module.function("sample_scan", 0)?,
            sample_probe: module.function("sample_probe", 0)?,
            sample_rescore: module.function("sample_rescore", 0)?,
            sample_select: module.function("sample_select", 0)?,
            sample_filtered: module.function("sample_filtered", 0)?,
            sweep_memory: module.function("sweep_memory", 0)?,
            plain_attention: module.function("plain_attention", 0)?,
            flash_attention: module.function(flash, FLASH_SHARED_BYTES)?,
            plain_gemm: module.function("plain_gemm", 0)?,
            streaming_gemm: ByDtype {
                int2: Some(streaming("marlin_streaming_w2", 3200)?),
                mxfp4: streaming("marlin_streaming_w4", 3264)?,
                int6: streaming("marlin_streaming_w6", 3328)?,
                int8: streaming("marlin_streaming_w8", 3264)?,
                bf16: streaming("marlin_streaming_w16", 4096)?,
            },
            tiled_gemm: ByDtype {
                int2: None,
                mxfp4: module.function("marlin_tiled_w4", 99_328)?,
                int6: module.function("marlin_tiled_w6", 101_376)?,
                int8: module.function("marlin_tiled_w8", 101_376)?,
                bf16: module.function("marlin_tiled_w16", 98_304)?,
            },
            block_scaled_gemm: match Family::Mxfp4.unsupported(gpu) {
                None => Some(module.function("mxfp4_tiled", 85_760)?),
                Some(_) => None,
            },
            _module: module,
        })
    }

    /// Sets the split of `gemm`, and gives its launch with `grid_rows` rows of blocks to share its groups.
    pub fn gemm(
        &self,
        kernel: GemmKernel,
        dtype: WeightDtype,
        gemm: &mut Gemm,
        grid_rows: usize,
    ) -> Launch<'_> {
        let matrix_rows = gemm.rows as usize;
        let grid = |block_rows: usize| [matrix_rows.div_ceil(block_rows), grid_rows];
        match kernel {
            GemmKernel::Plain => Launch::simple(&self.plain_gemm, grid(PLAIN_ROWS)),
            GemmKernel::Tiled => Launch::simple(self.tiled_gemm.get(dtype), grid(TILED_ROWS)),
            GemmKernel::BlockScaled => {
                let function = self.block_scaled_gemm.as_ref().expect("the configuration was checked");
                Launch::simple(function, grid(TILED_ROWS))
            }
            GemmKernel::Streaming { split } => {
                let warps = split.max(MIN_STREAMING_WARPS);
                // RoPE pairs the rows of two tiles. If a block has only one tile, two blocks must exchange their sums,
                // and `Buffer::Exchange` has room for those of only one group.
                let has_rope = gemm.rotations != 0;
                let split = if has_rope && grid_rows != 1 { split.min(warps / 2) } else { split };
                gemm.split = split as u32;
                let function = self.streaming_gemm.get(dtype);
                Launch {
                    function,
                    grid: grid(warps / split * TILE_ROWS),
                    threads: warps * WARP,
                    shared_bytes: function.shared_bytes / MAX_STREAMING_WARPS * warps,
                }
            }
        }
    }

    /// `blocks` is tasks times KV heads, and `max_task_tokens` is the most that a task has.
    pub fn attention(&self, family: Family, blocks: usize, max_task_tokens: usize) -> Launch<'_> {
        match family {
            Family::Plain => Launch::simple(&self.plain_attention, [blocks, max_task_tokens]),
            Family::Marlin | Family::Mxfp4 => Launch::simple(&self.flash_attention, [blocks, 1]),
        }
    }
}

impl<'a> Launch<'a> {
    /// With the usual size of block.
    pub fn simple(function: &'a Function, grid: [usize; 2]) -> Self {
        Self { function, grid, threads: THREADS, shared_bytes: function.shared_bytes }
    }
}
