//! The one layout of matrices that every kernel reads.
//!
//! A matrix is a run of *tiles* of 16 rows, and a tile is a run of *slabs* of 64 columns, so a GEMM
//! reads memory strictly forwards. In a slab each row is cut into 4-byte words, and word `w` of row `r`
//! lies at byte `64w + 4r`: a vector load gives each lane its own row, and no sum ever crosses lanes.
//!
//! | Dtype | Word `w` of a row | After the words | Bytes |
//! |---|---|---|---|
//! | int2 | 16 columns: see `integers.rs` | F16 scales `[2][16]` | 320 |
//! | MXFP4 | columns `8w..8w+4` in the low nibbles, `8w+4..8w+8` in the high | a byte of scale offsets for each row | 528 |
//! | int6 | three words hold 16 columns: see `integers.rs` | F16 scales `[2][16]` | 832 |
//! | int8 | columns `4w..4w+4` | F16 scales `[2][16]` | 1,088 |
//! | BF16 | columns `2w` and `2w+1` | nothing | 2,048 |
//!
//! F16 scales are indexed by the slab's block of 32 columns, then by row. Four tiles are a *strip*, and zero rows pad a
//! matrix to whole strips. MXFP4 has a little more before each tile and after each strip: see `scales.rs`.

use serde::{Deserialize, Serialize};

pub mod balance;
mod integers;
mod matrix;
mod pack;
mod scales;

pub(crate) use integers::{Words, int8_word};
pub use matrix::{Matrix, MatrixLayout, Part};
pub use pack::{BadWeight, Published, pack};
pub use scales::put_tile_scales;
pub(crate) use scales::{RowBytes, TileScales};

pub const TILE_ROWS: usize = 16;
pub const SLAB_COLUMNS: usize = 64;
pub const ROW_MULTIPLE: usize = 64;
pub const STRIP_TILES: usize = ROW_MULTIPLE / TILE_ROWS;
/// One word of each of a tile's rows.
pub const LINE_BYTES: usize = 4 * TILE_ROWS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WeightDtype {
    /// Only for the coarse LM head.
    Int2,
    Mxfp4,
    Int6,
    Int8,
    Bf16,
}

impl WeightDtype {
    /// The dtype of the exact LM head beside attention weights of `dense`, and then of the coarse one if there is one.
    /// Most steps read only the coarse LM head, so the exact one can have 8 bits even beside 4-bit weights.
    pub fn of_lm_head(dense: Self) -> &'static [Self] {
        if dense == Self::Bf16 { &[Self::Bf16] } else { &[Self::Int8, Self::Int2] }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Int2 => "int2",
            Self::Mxfp4 => "mxfp4",
            Self::Int6 => "int6",
            Self::Int8 => "int8",
            Self::Bf16 => "bf16",
        }
    }

    /// The words of one row in a slab.
    pub const fn row_words(self) -> usize {
        match self {
            Self::Int2 => 4,
            Self::Mxfp4 => 8,
            Self::Int6 => 12,
            Self::Int8 => 16,
            Self::Bf16 => 32,
        }
    }

    pub const fn slab_bytes(self) -> usize {
        let scale_bytes = match self {
            Self::Mxfp4 => 1,
            Self::Int2 | Self::Int6 | Self::Int8 => 4,
            Self::Bf16 => 0,
        };
        self.words_at(2) + TILE_ROWS * scale_bytes
    }

    /// Where the words of `block` start in a slab. Int2 and int6 mix their blocks in each word.
    pub const fn words_at(self, block: usize) -> usize {
        block * self.row_words() / 2 * LINE_BYTES
    }

    /// Where the F16 scales of `block` start in a slab of integers.
    pub const fn scales_at(self, block: usize) -> usize {
        self.words_at(2) + block * TILE_ROWS * 2
    }

    /// The bytes before a tile's first slab, which are the bases of MXFP4's scales.
    pub const fn header_bytes(self) -> usize {
        if matches!(self, Self::Mxfp4) { TILE_ROWS } else { 0 }
    }

    pub const fn tile_bytes(self, columns: usize) -> usize {
        self.header_bytes() + columns / SLAB_COLUMNS * self.slab_bytes()
    }

    /// Four tiles, and for MXFP4 the high nibbles of their scales.
    pub const fn strip_bytes(self, columns: usize) -> usize {
        let high_nibbles = if matches!(self, Self::Mxfp4) { columns / SLAB_COLUMNS * TILE_ROWS } else { 0 };
        STRIP_TILES * (self.tile_bytes(columns) + high_nibbles)
    }

    pub const fn matrix_bytes(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(ROW_MULTIPLE) * self.strip_bytes(columns)
    }

    /// Those of `matrix_bytes` that a GEMM reads if no tile is wide.
    pub const fn streamed_bytes(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(ROW_MULTIPLE) * STRIP_TILES * self.tile_bytes(columns)
    }
}
