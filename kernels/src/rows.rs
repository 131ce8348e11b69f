//! Row-major weights on their way from a file to the packer: the number formats that files use, to and from F32.

use half::f16;

use crate::number::{self, BLOCK, E2M1};

/// The bytes of one block's codes in MXFP4.
pub const CODE_BYTES: usize = BLOCK / 2;
/// GGML keeps a block's scale in front of its codes: one byte for MXFP4, and an F16 for Q8_0.
pub const GGML_MXFP4_BYTES: usize = 1 + CODE_BYTES;
pub const GGML_Q8_BYTES: usize = 2 + BLOCK;

/// A little-endian floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

impl Float {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// The values of `bytes`, which may have any alignment.
    pub fn widen(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Bf16 => number::bf16_values(bytes).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).into()).collect(),
            Self::F32 => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        }
    }

    /// A row-major matrix out of values that lie in another order. The one at row `r` and column `c` is number
    /// `r × steps[0] + c × steps[1]` of `bytes`.
    pub fn gather(self, bytes: &[u8], shape: [usize; 2], steps: [usize; 2]) -> Vec<f32> {
        match self {
            Self::Bf16 => gather(bytes.as_chunks().0, shape, steps, number::from_bf16),
            Self::F16 => gather(bytes.as_chunks().0, shape, steps, |value| f16::from_le_bytes(value).into()),
            Self::F32 => gather(bytes.as_chunks().0, shape, steps, f32::from_le_bytes),
        }
    }
}

fn gather<Stored: Copy>(
    stored: &[Stored],
    [rows, columns]: [usize; 2],
    [row_step, column_step]: [usize; 2],
    widen: impl Fn(Stored) -> f32,
) -> Vec<f32> {
    let mut values = vec![0.0; rows * columns];
    // A block of columns at a time keeps the cache lines of a transposed source in use from one row to the next.
    for first in (0..columns).step_by(BLOCK) {
        for (row, values) in values.chunks_exact_mut(columns).enumerate() {
            for column in first..columns.min(first + BLOCK) {
                values[column] = widen(stored[row * row_step + column * column_step]);
            }
        }
    }
    values
}

/// Rounds to little-endian BF16.
pub fn narrow(values: &[f32]) -> Vec<u8> {
    values.iter().map(|&value| number::to_bf16(value)).collect::<Vec<_>>().into_flattened()
}

/// Whether no value of little-endian BF16 is a NaN or an infinity.
pub fn are_finite(bf16: &[u8]) -> bool {
    // This does not stop at the first bad value, because a loop without a branch vectorises.
    number::bf16_values(bf16).fold(true, |are_finite, value| are_finite & value.is_finite())
}

/// Adds `scale × left × right` to `values`. All three are row-major, and `rank` is the size that the factors share.
pub fn add_product(values: &mut [f32], left: &[f32], right: &[f32], rank: usize, scale: f32) {
    let columns = right.len() / rank;
    let mut product = vec![0.0; columns];
    for (row, weights) in values.chunks_exact_mut(columns).zip(left.chunks_exact(rank)) {
        // The product is summed apart, so that its small terms are not rounded against a large weight one by one.
        product.fill(0.0);
        for (weight, terms) in weights.iter().zip(right.chunks_exact(columns)) {
            product.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term);
        }
        row.iter_mut().zip(&product).for_each(|(value, sum)| *value += scale * sum);
    }
}

/// The values of MXFP4 as checkpoints publish it.
pub fn widen_mxfp4(blocks: &[u8], scales: &[u8]) -> Vec<f32> {
    let widen = |(codes, &scale): (&[u8; CODE_BYTES], &u8)| -> [f32; BLOCK] {
        let scale = if scale == number::E8M0_NAN { f32::NAN } else { number::from_e8m0(scale) };
        std::array::from_fn(|index| E2M1[usize::from((codes[index / 2] >> (4 * (index % 2))) & 15)] * scale)
    };
    blocks.as_chunks().0.iter().zip(scales).map(widen).collect::<Vec<_>>().into_flattened()
}

/// The values of GGML's Q8_0, which F32 holds exactly.
pub fn widen_ggml_q8(blocks: &[u8]) -> Vec<f32> {
    let widen = |[low, high, codes @ ..]: &[u8; GGML_Q8_BYTES]| {
        let scale = f16::from_le_bytes([*low, *high]).to_f32();
        codes.map(|code| f32::from(code as i8) * scale)
    };
    blocks.as_chunks().0.iter().map(widen).collect::<Vec<_>>().into_flattened()
}

/// MXFP4 as checkpoints publish it, where byte `j` of a block holds value `2j` low and `2j + 1` high.
#[derive(Debug, PartialEq, Eq)]
pub struct Mxfp4 {
    pub blocks: Vec<u8>,
    pub scales: Vec<u8>,
}

impl Mxfp4 {
    /// Values that lie on MXFP4's grid come back exactly from [`Self::widen`].
    pub fn round(values: &[f32]) -> Self {
        Self::collect(values.as_chunks().0, number::to_mxfp4)
    }

    pub fn widen(&self) -> Vec<f32> {
        widen_mxfp4(&self.blocks, &self.scales)
    }

    /// Whether these are `values` exactly.
    pub fn holds(&self, values: &[f32]) -> bool {
        self.widen() == values
    }

    /// From GGML's blocks, whose byte `j` holds value `j` low and `j + 16` high.
    pub fn from_ggml(blocks: &[u8]) -> Self {
        Self::collect(blocks.as_chunks().0, |[scale, codes @ ..]: &[u8; GGML_MXFP4_BYTES]| {
            let [first, second]: [u64; 2] = bytemuck::cast(*codes);
            let low = low_nibbles(first) | (low_nibbles(second) << 32);
            let high = low_nibbles(first >> 4) | (low_nibbles(second >> 4) << 32);
            (bytemuck::cast([low, high]), *scale)
        })
    }

    /// From blocks that have their scale in front as GGML's do, but their codes in the published order.
    pub fn from_prefixed(blocks: &[u8]) -> Self {
        Self::collect(blocks.as_chunks().0, |[scale, codes @ ..]: &[u8; GGML_MXFP4_BYTES]| (*codes, *scale))
    }

    fn collect<Block>(source: &[Block], convert: impl Fn(&Block) -> ([u8; CODE_BYTES], u8)) -> Self {
        let mut blocks = vec![[0; CODE_BYTES]; source.len()];
        let mut scales = vec![0; source.len()];
        for ((codes, scale), block) in blocks.iter_mut().zip(&mut scales).zip(source) {
            (*codes, *scale) = convert(block);
        }
        Self { blocks: blocks.into_flattened(), scales }
    }
}

/// Moves the low nibbles of eight bytes side by side, into the low half.
#[inline(always)]
fn low_nibbles(bytes: u64) -> u64 {
    let singles = bytes & 0x0f0f_0f0f_0f0f_0f0f;
    let pairs = (singles | (singles >> 4)) & 0x00ff_00ff_00ff_00ff;
    let quads = (pairs | (pairs >> 8)) & 0x0000_ffff_0000_ffff;
    (quads | (quads >> 16)) & 0xffff_ffff
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_block_on_the_grid_survives_rounding_whatever_its_largest_code() {
        for largest in 0..8u8 {
            for scale in [10, 115, 127, 136, 250] {
                let code = |index: u8| (index % (largest + 1)) | ((index % 3 / 2) << 3);
                let blocks: Vec<u8> =
                    (0..16).map(|byte| code(2 * byte) | (code(2 * byte + 1) << 4)).collect();
                let mut values = widen_mxfp4(&blocks, &[scale]);
                assert!(Mxfp4::round(&values).holds(&values), "code {largest}, scale {scale}");
                values[0] = 0.3 * number::from_e8m0(scale);
                assert!(!Mxfp4::round(&values).holds(&values), "code {largest}, scale {scale}");
            }
        }
    }

    #[test]
    fn ggml_keeps_the_second_half_of_a_block_in_the_high_nibbles() {
        let codes = (0..16).map(|byte| byte | ((15 - byte) << 4));
        let block: Vec<u8> = [128].into_iter().chain(codes).collect();
        let expected: Vec<f32> = E2M1.iter().chain(E2M1.iter().rev()).map(|value| 2.0 * value).collect();
        assert_eq!(Mxfp4::from_ggml(&block).widen(), expected);
    }

    #[test]
    fn a_transposed_matrix_is_gathered_in_rows() {
        let stored = narrow(&Vec::from_iter((0..120u8).map(f32::from)));
        let values = Float::Bf16.gather(&stored[2..], [2, 40], [1, 3]);
        assert_eq!([values[0], values[1], values[39], values[40], values[79]], [1.0, 4.0, 118.0, 2.0, 119.0]);
    }
}
