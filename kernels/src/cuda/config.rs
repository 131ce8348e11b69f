//! Which kernels a device runs, and how it cuts their work.

use serde::{Deserialize, Serialize};

use super::Gpu;
use crate::DeviceError;

/// The tokens of a step from which the prefill family runs it. `mxfp4` doubles the rounding error, and a smaller
/// step is so bound by reading the experts that faster arithmetic would gain it only a few percent.
pub const PREFILL_FROM: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Family {
    /// Weights dequantised in registers, and BF16 tensor cores.
    Marlin,
    /// Block-scaled tensor cores with MXFP8 activations for the experts, and `Marlin` for the rest.
    Mxfp4,
    /// CUDA cores only.
    Plain,
}

impl Family {
    pub const ALL: [Self; 3] = [Self::Marlin, Self::Mxfp4, Self::Plain];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Marlin => "marlin",
            Self::Mxfp4 => "mxfp4",
            Self::Plain => "plain",
        }
    }

    /// Why `gpu` cannot run this family.
    pub fn unsupported(self, gpu: &Gpu) -> Option<String> {
        (self == Self::Mxfp4 && gpu.target() != Some("120f"))
            .then(|| format!("block-scaled mma needs sm_120 or sm_121, and this GPU is sm_{}", gpu.sm))
    }
}

/// The GEMMs that are tuned separately. The router goes with `Output`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GemmOp {
    Qkv,
    Output,
    Experts,
    LmHead,
}

impl GemmOp {
    pub const ALL: [Self; 4] = [Self::Qkv, Self::Output, Self::Experts, Self::LmHead];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Qkv => "qkv",
            Self::Output => "output",
            Self::Experts => "experts",
            Self::LmHead => "head",
        }
    }
}

/// How `marlin` cuts one GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TileConfig {
    /// Split K: the warps that share a tile's columns in the streaming kernel. It is one of `SPLITS`.
    pub split: usize,
    /// The tiled kernel takes over at this many tokens, or for the experts at this many for the average expert.
    pub tiled_from: usize,
}

impl TileConfig {
    pub const SPLITS: [usize; 4] = [1, 2, 4, 8];

    fn default_for(op: GemmOp) -> Self {
        let tiled_from = match op {
            // These matrices make too few tiled blocks to occupy every SM, and L2 serves the streaming kernel's
            // further passes over them.
            GemmOp::Qkv | GemmOp::Output => 129,
            // Routing is skewed, so at this average the busiest experts already overflow a streaming group of 16.
            GemmOp::Experts => 8,
            // The LM head is far larger than L2, and has enough tiled blocks, so it is tiled past one streaming group.
            GemmOp::LmHead => 17,
        };
        // This split makes as many warps as a GB10 holds at once. A GPU with more SMs may need the widest.
        Self { split: 4, tiled_from }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub decode: Family,
    pub prefill: Family,
    /// `prefill` takes over at this many tokens in a batch, unless the step only decodes and checks drafts.
    pub prefill_from: usize,
    /// Runs `decode` at every size and splits no sum, so that a row's bits depend on neither batch nor chunk.
    pub deterministic: bool,
    /// Whether decoding steps run as CUDA graphs.
    pub graphs: bool,
    /// Programmatic dependent launch, on a GPU that has it.
    pub dependent_launch: bool,
    /// Indexed by `GemmOp`.
    pub tile_configs: [TileConfig; 4],
    /// Attention splits keys until each SM has this many blocks: at most `MAX_ATTENTION_BLOCKS`.
    pub attention_blocks: usize,
    /// Whether the GEMMs of a decoding step bring later weights into L2 while the memory would idle.
    pub prefetch: bool,
}

impl Config {
    pub const MAX_ATTENTION_BLOCKS: usize = 4;

    /// One family at every size, with the tile configs that are projected to suit a GB10.
    pub fn of(family: Family) -> Self {
        Self {
            decode: family,
            prefill: family,
            prefill_from: PREFILL_FROM,
            deterministic: false,
            graphs: true,
            dependent_launch: true,
            tile_configs: GemmOp::ALL.map(TileConfig::default_for),
            attention_blocks: 2,
            prefetch: true,
        }
    }

    /// The family for a step of `tokens` that does not only decode.
    pub fn family(&self, tokens: usize) -> Family {
        if tokens >= self.prefill_from && !self.deterministic { self.prefill } else { self.decode }
    }

    /// With the default tile configs.
    pub fn untuned(self) -> Self {
        Self { tile_configs: GemmOp::ALL.map(TileConfig::default_for), ..self }
    }

    pub fn tile_config(&self, op: GemmOp) -> TileConfig {
        let tile_config = self.tile_configs[op as usize];
        if self.deterministic { TileConfig { split: 1, ..tile_config } } else { tile_config }
    }

    pub(super) fn check(&self, gpu: &Gpu) -> Result<(), DeviceError> {
        for family in [self.decode, self.prefill] {
            if let Some(reason) = family.unsupported(gpu) {
                let name = family.name();
                return Err(DeviceError::Refused(format!(
                    "cannot run the {name} kernels: {reason}; set kernels.experts = auto"
                )));
            }
        }
        let splits_exist =
            self.tile_configs.iter().all(|tile_config| TileConfig::SPLITS.contains(&tile_config.split));
        if splits_exist && (1..=Self::MAX_ATTENTION_BLOCKS).contains(&self.attention_blocks) {
            return Ok(());
        }
        Err(DeviceError::Refused(format!(
            "these kernel tile configs do not exist: {self:?}; run gptoss tune"
        )))
    }
}
