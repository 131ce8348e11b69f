//! Lays a checkpoint's row-major weights out in tiles, rounding them on the way if their dtype asks for it.

use std::ops::Range;

use super::{LINE_BYTES, SLAB_COLUMNS, STRIP_TILES, TILE_ROWS, WeightDtype, put_tile_scales};
use crate::number::{self, BLOCK};

/// Row-major weights as a checkpoint holds them.
#[derive(Clone, Copy)]
pub enum Published<'a> {
    Bf16(&'a [u8]),
    F32(&'a [f32]),
    Mxfp4 { blocks: &'a [u8], scales: &'a [u8] },
}

/// A weight that is NaN or infinite, or too large for its dtype's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadWeight {
    pub row: usize,
}

/// Lays `rows` of `source` out from the start of `strips`, which must be zeroed.
/// MXFP4 is only ever moved; floats are rounded to `dtype`.
pub fn pack(
    source: Published<'_>,
    rows: Range<usize>,
    columns: usize,
    dtype: WeightDtype,
    strips: &mut [u8],
) -> Result<(), BadWeight> {
    let slabs_in_row = columns / SLAB_COLUMNS;
    let mut mxfp4_scales = Vec::new();
    for (tile, first_row) in rows.clone().step_by(TILE_ROWS).enumerate() {
        let strip = &mut strips[tile / STRIP_TILES * dtype.strip_bytes(columns)..];
        let slabs = &mut strip[tile % STRIP_TILES * dtype.tile_bytes(columns)..][dtype.header_bytes()..];
        mxfp4_scales.clear();
        for (lane, row) in (first_row..rows.end).take(TILE_ROWS).enumerate() {
            for (index, slab) in slabs.chunks_exact_mut(dtype.slab_bytes()).take(slabs_in_row).enumerate() {
                let mut place = RowPlace { slab, dtype, lane, mxfp4_scales: &mut mxfp4_scales };
                let at = row * slabs_in_row + index;
                let is_finite = match source {
                    Published::Mxfp4 { blocks, scales } => {
                        place.put_mxfp4(&blocks.as_chunks().0[at], scales.as_chunks().0[at])
                    }
                    Published::Bf16(bytes) => {
                        let pairs: &[[u8; 2]; SLAB_COLUMNS] = &bytes.as_chunks().0.as_chunks().0[at];
                        place.put_floats(&pairs.map(number::from_bf16))
                    }
                    Published::F32(values) => place.put_floats(&values.as_chunks().0[at]),
                };
                if !is_finite {
                    return Err(BadWeight { row });
                }
            }
        }
        if dtype == WeightDtype::Mxfp4 {
            put_tile_scales(strip, tile % STRIP_TILES, columns, &mxfp4_scales);
        }
    }
    Ok(())
}

/// The place of one row in a slab. Each `put_` that takes weights says whether they were finite.
struct RowPlace<'a> {
    slab: &'a mut [u8],
    dtype: WeightDtype,
    lane: usize,
    /// Those of the tile so far. They can be packed only once all are known.
    mxfp4_scales: &'a mut Vec<u8>,
}

impl RowPlace<'_> {
    #[inline(always)]
    fn put_words(&mut self, words: &[u32]) {
        assert_eq!(words.len(), self.dtype.row_words());
        for (index, word) in words.iter().enumerate() {
            self.slab[index * LINE_BYTES + 4 * self.lane..][..4].copy_from_slice(&word.to_le_bytes());
        }
    }

    #[inline(always)]
    fn put_mxfp4(&mut self, published: &[u8; SLAB_COLUMNS / 2], scales: [u8; 2]) -> bool {
        let words: [u32; 8] = std::array::from_fn(|index| {
            // Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7: swap the middle bytes, then the middle
            // nibbles of each half.
            let mut word = u32::from_le_bytes(published.as_chunks().0[index]);
            for (shift, mask) in [(8, 0x0000_ff00), (4, 0x00f0_00f0)] {
                let differing = (word ^ (word >> shift)) & mask;
                word ^= differing | (differing << shift);
            }
            word
        });
        self.put_words(&words);
        self.mxfp4_scales.extend(scales);
        !scales.contains(&number::E8M0_NAN)
    }

    #[inline(always)]
    fn put_floats(&mut self, values: &[f32; SLAB_COLUMNS]) -> bool {
        let [first, second]: &[[f32; BLOCK]; 2] = bytemuck::cast_ref(values);
        match self.dtype {
            WeightDtype::Bf16 => {
                self.put_words(&bytemuck::cast::<_, [u32; SLAB_COLUMNS / 2]>(values.map(number::to_bf16)));
                [first, second].iter().all(|block| number::max_magnitude(block) <= half::bf16::MAX.to_f32())
            }
            WeightDtype::Int8 => self.put_integers([number::to_int8(first), number::to_int8(second)]),
            WeightDtype::Int6 => self.put_integers([number::to_int6(first), number::to_int6(second)]),
            WeightDtype::Int2 => self.put_integers([number::to_int2(first), number::to_int2(second)]),
            WeightDtype::Mxfp4 => {
                let (first_codes, first_scale) = number::to_mxfp4(first);
                let (second_codes, second_scale) = number::to_mxfp4(second);
                self.put_mxfp4(&bytemuck::cast([first_codes, second_codes]), [first_scale, second_scale])
            }
        }
    }

    /// The inverse of `int8_word`.
    #[inline(always)]
    fn put_integers(&mut self, blocks: [([i8; BLOCK], half::f16); 2]) -> bool {
        let words: [[u32; 8]; 2] = blocks.map(|(codes, _)| bytemuck::cast(codes));
        let quads: [[u32; 4]; 4] = std::array::from_fn(|octet| {
            [words[0][2 * octet], words[0][2 * octet + 1], words[1][2 * octet], words[1][2 * octet + 1]]
        });
        let top_bits = |word: u32, shift: u32| (word << shift) & 0xc0c0_c0c0;
        match self.dtype {
            WeightDtype::Int6 => {
                let stored = quads
                    .map(|quad| [0, 1, 2].map(|part| quad[part] | top_bits(quad[3], 2 * part as u32) >> 6));
                self.put_words(stored.as_flattened());
            }
            WeightDtype::Int2 => {
                self.put_words(
                    &quads.map(|quad| (0..4).map(|part| top_bits(quad[part], 0) >> (2 * part)).sum()),
                );
            }
            _ => self.put_words(words.as_flattened()),
        }
        for (block, (_, scale)) in blocks.iter().enumerate() {
            self.slab[self.dtype.scales_at(block)..].as_chunks_mut().0[self.lane] = scale.to_le_bytes();
        }
        blocks.iter().all(|(_, scale)| scale.is_finite())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::TileScales;
    use crate::{Bytes, Matrix};

    fn packed(
        source: Published<'_>,
        rows: usize,
        columns: usize,
        dtype: WeightDtype,
    ) -> Result<Matrix, BadWeight> {
        let mut tiles = vec![0; dtype.matrix_bytes(rows, columns)];
        pack(source, 0..rows, columns, dtype, &mut tiles)?;
        Ok(Matrix::new(dtype, rows, columns, Bytes::new(tiles)))
    }

    #[test]
    fn published_mxfp4_reads_back_value_for_value_from_narrow_and_wide_tiles() {
        const ROWS: usize = 100;
        let blocks: Vec<u8> = (0..ROWS * 64).map(|index: usize| (index * 37 + index / 7) as u8).collect();
        let mut scales: Vec<u8> = (0..ROWS * 4).map(|index| (120 + index % 11) as u8).collect();
        // The first two just fit an offset, and the others make tiles 1, 3 and the padded tile 6 wide.
        let rows = [(2, [1, 16, 9, 1]), (33, [239, 254, 250, 240]), (17, [115, 131, 120, 120])];
        for (row, row_scales) in rows.into_iter().chain([(63, [254, 1, 127, 16]), (99, [136, 120, 115, 121])])
        {
            scales[4 * row..][..4].copy_from_slice(&row_scales);
        }
        let matrix =
            packed(Published::Mxfp4 { blocks: &blocks, scales: &scales }, ROWS, 128, WeightDtype::Mxfp4)
                .unwrap();
        let is_wide = |&tile: &usize| {
            matches!(
                TileScales::of(matrix.strip_of(tile * TILE_ROWS).1, tile % 4, 128),
                TileScales::Wide { .. }
            )
        };
        assert_eq!(Vec::from_iter((0..8).filter(is_wide)), [1, 3, 6]);
        let mut values = [0.0; 128];
        for row in 0..ROWS {
            matrix.read_row(row, &mut values);
            for (column, &value) in values.iter().enumerate() {
                let code = (blocks[row * 64 + column / 2] >> (4 * (column % 2))) & 15;
                let scale = 2f32.powi(i32::from(scales[row * 4 + column / 32]) - 127);
                assert_eq!(value, number::E2M1[usize::from(code)] * scale);
            }
        }
    }

    #[test]
    fn int6_and_int2_read_back_exactly_what_was_rounded() {
        let value = |index: usize| ((index * 29) % 97) as f32 / 8.0 - 6.0;
        let bytes: Vec<u8> = (0..128).flat_map(|index| number::to_bf16(value(index))).collect();
        let roundings = [number::to_int6, number::to_int2];
        for (dtype, round) in [WeightDtype::Int6, WeightDtype::Int2].into_iter().zip(roundings) {
            let mut values = [0.0; 128];
            packed(Published::Bf16(&bytes), 1, 128, dtype).unwrap().read_row(0, &mut values);
            for (block, read) in values.chunks(BLOCK).enumerate() {
                let (codes, scale) = round(&std::array::from_fn(|index| value(block * BLOCK + index)));
                assert_eq!(read, codes.map(|code| f32::from(code) * scale.to_f32()), "{dtype:?}");
            }
        }
    }

    #[test]
    fn bf16_reads_back_within_half_a_step_of_each_dtype_and_nan_is_refused() {
        let value = |index: usize| ((index * 29) % 97) as f32 / 8.0 - 6.0;
        let mut bytes: Vec<u8> = (0..18 * 128).flat_map(|index| number::to_bf16(value(index))).collect();
        let half_steps = [
            (WeightDtype::Bf16, 0.0),
            (WeightDtype::Int8, 0.024),
            (WeightDtype::Int6, 0.19),
            (WeightDtype::Mxfp4, 1.0),
            (WeightDtype::Int2, 1.8),
        ];
        for (dtype, half_step) in half_steps {
            let mut values = [0.0; 128];
            packed(Published::Bf16(&bytes), 18, 128, dtype).unwrap().read_row(17, &mut values);
            for (column, read) in values.iter().enumerate() {
                assert!((read - value(17 * 128 + column)).abs() <= half_step, "{dtype:?} {column}");
            }
        }
        bytes[2 * 128 * 5..][..2].copy_from_slice(&number::to_bf16(f32::NAN));
        for (dtype, _) in half_steps {
            assert_eq!(packed(Published::Bf16(&bytes), 18, 128, dtype).err(), Some(BadWeight { row: 5 }));
        }
    }
}
