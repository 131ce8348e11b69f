//! Random weights of any width, made directly in the kernels' layout.

use std::collections::HashMap;
use std::ops::Range;

use gptoss_kernels::layout::{
    MatrixLayout, Published, ROW_MULTIPLE, SLAB_COLUMNS, STRIP_TILES, TILE_ROWS, WeightDtype, pack,
    put_tile_scales,
};
use gptoss_kernels::number::{BLOCK, to_bf16};
use gptoss_kernels::{
    Attention, Bytes, GQA_GROUP, Layer, Linear, LmHead, Matrix, Rope, Shape, Weights, noise,
};

/// One MXFP4 tile in this many is wide, as in `gptoss bench --shapes`.
const WIDE_EVERY: usize = 64;

pub struct Random(pub u64);

/// Zeros that `fill` writes over. They start on a cache line's edge, as in a kernel-ready file.
pub fn aligned(len: usize, fill: impl FnOnce(&mut [u8])) -> Bytes {
    let mut memory = vec![0u8; len + 128];
    let start = memory.as_ptr().align_offset(128);
    fill(&mut memory[start..start + len]);
    Bytes::new(memory).slice(start..start + len)
}

impl Random {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 += 1;
        noise::key(7, self.0) as usize % end
    }

    /// Uniform between `-size` and `size`.
    pub fn values(&mut self, count: usize, size: f32) -> Vec<f32> {
        (0..count).map(|_| (self.below(1 << 20) as f32 / (1 << 19) as f32 - 1.0) * size).collect()
    }

    fn bf16(&mut self, count: usize, size: f32) -> Vec<u8> {
        self.values(count, size).into_iter().flat_map(to_bf16).collect()
    }

    fn slab(&mut self, dtype: WeightDtype) -> Vec<u8> {
        let mut slab: Vec<u8> = (0..dtype.words_at(2)).map(|_| self.below(256) as u8).collect();
        match dtype {
            // Each block's offset is 0 or 1.
            WeightDtype::Mxfp4 => slab.extend((0..TILE_ROWS).map(|_| self.below(256) as u8 & 0x11)),
            WeightDtype::Int2 | WeightDtype::Int6 | WeightDtype::Int8 => slab
                .extend((0..2 * TILE_ROWS).flat_map(|_| (0x0800 + self.below(0x600) as u16).to_le_bytes())),
            WeightDtype::Bf16 => return self.bf16(slab.len() / 2, 0.03),
        }
        slab
    }

    /// Gives a tile of MXFP4 the scales `least` to `least + 2`. A wide one also has some that are 16 lower, if that can be.
    fn finish_scales(&mut self, strip: &mut [u8], tile: usize, columns: usize, least: u8) {
        let place = tile % STRIP_TILES;
        if tile % WIDE_EVERY == 1 {
            let mut scale = |_| {
                let usual = least + self.below(3) as u8;
                if usual > 16 && self.below(4) == 0 { usual - 16 } else { usual }
            };
            let scales: Vec<u8> = (0..TILE_ROWS * columns / BLOCK).map(&mut scale).collect();
            put_tile_scales(strip, place, columns, &scales);
        } else {
            let bases = &mut strip[place * WeightDtype::Mxfp4.tile_bytes(columns)..][..TILE_ROWS];
            bases.fill_with(|| least + self.below(2) as u8);
        }
    }

    /// Weights of about 2^(`power` − 6). Only MXFP4 takes a power other than zero.
    /// Rows outside `filled` are zero, and take no memory.
    pub fn matrix(
        &mut self,
        dtype: WeightDtype,
        rows: usize,
        columns: usize,
        filled: &[Range<usize>],
        power: i32,
    ) -> Matrix {
        let slabs: Vec<_> = (0..101).map(|_| self.slab(dtype)).collect();
        let bytes = aligned(dtype.matrix_bytes(rows, columns), |bytes| {
            let strips =
                filled.iter().flat_map(|rows| rows.start / ROW_MULTIPLE..rows.end.div_ceil(ROW_MULTIPLE));
            for tile in strips.flat_map(|strip| strip * STRIP_TILES..(strip + 1) * STRIP_TILES) {
                let strip = &mut bytes[tile / STRIP_TILES * dtype.strip_bytes(columns)..];
                let own =
                    &mut strip[tile % STRIP_TILES * dtype.tile_bytes(columns)..][..dtype.tile_bytes(columns)];
                for slab in own[dtype.header_bytes()..].chunks_exact_mut(dtype.slab_bytes()) {
                    slab.copy_from_slice(&slabs[self.below(slabs.len())]);
                }
                if dtype == WeightDtype::Mxfp4 {
                    self.finish_scales(strip, tile, columns, (118 + power) as u8);
                }
            }
        });
        Matrix::new(dtype, rows, columns, bytes)
    }

    pub fn whole_matrix(&mut self, dtype: WeightDtype, rows: usize, columns: usize, power: i32) -> Matrix {
        self.matrix(dtype, rows, columns, std::slice::from_ref(&(0..rows)), power)
    }

    pub fn biased(&mut self, matrix: Matrix, size: f32) -> Linear {
        let pattern = self.bf16(10_007, size);
        let repeat = |bytes: &mut [u8]| {
            bytes.iter_mut().zip(pattern.iter().cycle()).for_each(|(to, from)| *to = *from)
        };
        Linear { bias: aligned(2 * matrix.rows(), repeat), matrix }
    }

    fn linear(&mut self, dtype: WeightDtype, rows: usize, columns: usize) -> Linear {
        let matrix = self.whole_matrix(dtype, rows, columns, 0);
        self.biased(matrix, 0.5)
    }

    fn qkv(&mut self, shape: &Shape, dense: WeightDtype) -> Linear {
        let layout = MatrixLayout::of_qkv(shape, dense);
        if layout.int8_rows == 0 {
            return self.linear(dense, layout.rows, layout.columns);
        }
        let parts =
            layout.parts().map(|part| self.whole_matrix(part.dtype, part.rows.len(), layout.columns, 0));
        let bytes = aligned(layout.bytes(), |bytes| {
            for (part, matrix) in layout.parts().into_iter().zip(parts) {
                bytes[part.bytes].copy_from_slice(matrix.bytes());
            }
        });
        self.biased(Matrix::with_layout(layout, bytes), 0.5)
    }

    /// Every layer has the same weights.
    pub fn weights(&mut self, shape: &Shape, dense: WeightDtype) -> Weights {
        let hidden = shape.hidden;
        let inner = shape.intermediate;
        let experts = shape.experts;
        let [attention_norm, experts_norm, norm] = [(); 3].map(|()| self.values(hidden, 3.0));
        let layer = Layer {
            attention_norm,
            qkv: self.qkv(shape, dense),
            sinks: self.values(shape.kv_heads * GQA_GROUP, 6.0),
            output: self.linear(dense, hidden, shape.query_width()),
            experts_norm,
            router: self.linear(WeightDtype::Bf16, experts, hidden),
            gate_up: self.linear(WeightDtype::Mxfp4, experts * 2 * inner, hidden),
            down: self.linear(WeightDtype::Mxfp4, experts * hidden, inner),
        };
        let exact = self.whole_matrix(WeightDtype::of_lm_head(dense)[0], shape.vocab_size, hidden, 0);
        let coarse = (dense != WeightDtype::Bf16).then(|| coarse_copy(&exact));
        let lm_head = LmHead { norm, exact, coarse };
        // Only the first 64 tokens have an embedding.
        let embedding = Bytes::new(self.bf16(64 * hidden, 1.0));
        Weights { shape: shape.clone(), embedding, layers: vec![layer; shape.layers.len()], lm_head }
    }
}

/// One layer of 120b. Tests narrow whatever they do not run.
pub fn true_shape() -> Shape {
    Shape {
        hidden: 2880,
        intermediate: 2880,
        vocab_size: 201_088,
        kv_heads: 8,
        experts: 128,
        experts_per_token: 4,
        layers: vec![Attention::Full],
        window: 128,
        norm_epsilon: 1e-5,
        swiglu_limit: 7.0,
        rope: Rope {
            frequencies: std::array::from_fn(|pair| 150_000f32.powf(pair as f32 / -32.0)),
            scale: 1.3466,
        },
    }
}

pub fn narrow_shape() -> Shape {
    Shape { hidden: 64, intermediate: 64, vocab_size: 64, kv_heads: 1, experts: 4, ..true_shape() }
}

/// The same values in int2. `Random::matrix` repeats a few slabs, so each is converted once.
fn coarse_copy(exact: &Matrix) -> Matrix {
    let convert = |slab: &[u8]| {
        let mut strip = slab.to_vec();
        strip.resize(exact.dtype().matrix_bytes(TILE_ROWS, SLAB_COLUMNS), 0);
        let strip = Matrix::new(exact.dtype(), TILE_ROWS, SLAB_COLUMNS, Bytes::new(strip));
        let mut values = [[0.0; SLAB_COLUMNS]; TILE_ROWS];
        values.iter_mut().enumerate().for_each(|(row, values)| strip.read_row(row, values));
        let published: Vec<u8> = values.as_flattened().iter().copied().flat_map(to_bf16).collect();
        let mut converted = vec![0; WeightDtype::Int2.slab_bytes()];
        pack(Published::Bf16(&published), 0..TILE_ROWS, SLAB_COLUMNS, WeightDtype::Int2, &mut converted)
            .unwrap();
        converted
    };
    let mut converted = HashMap::new();
    let bytes = aligned(WeightDtype::Int2.matrix_bytes(exact.rows(), exact.columns()), |bytes| {
        let exact_slabs = exact.bytes().chunks_exact(exact.dtype().slab_bytes());
        for (slab, exact) in bytes.chunks_exact_mut(WeightDtype::Int2.slab_bytes()).zip(exact_slabs) {
            slab.copy_from_slice(converted.entry(&exact[..8]).or_insert_with(|| convert(exact)));
        }
    });
    Matrix::new(WeightDtype::Int2, exact.rows(), exact.columns(), bytes)
}
