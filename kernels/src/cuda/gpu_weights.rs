//! Puts the weights where the GPU can read them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arguments::{Activations, Epilogue, Gemm, dtype_code};
use super::driver::{Address, Allocation, Context, Pinned, Result};
use crate::layout::{MatrixLayout, ROW_MULTIPLE};
use crate::{DeviceError, Linear, Matrix, WeightDtype, Weights};

/// The two staging buffers have this many bytes each.
pub const STAGING_BYTES: usize = 16 << 20;
/// Copied arrays start on a cache line, so that a warp's read touches no more lines than it must.
const COPY_ALIGNMENT: usize = 256;
/// What the kernels' widest loads need.
const MIN_ALIGNMENT: u64 = 16;

/// Where a GPU reads the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    /// In the mapped files, whose pages the caller keeps in memory.
    Mapped,
    /// In memory of its own.
    Copied,
}

impl Placement {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Mapped => "mapped",
            Self::Copied => "copied",
        }
    }
}

#[derive(Clone, Copy)]
pub struct GpuMatrix {
    pub address: Address,
    /// Null if it has none.
    pub bias: Address,
    pub dtype: WeightDtype,
    /// The rows of one expert, without padding.
    pub rows: usize,
    pub columns: usize,
    /// As in `MatrixLayout`.
    int8_rows: usize,
}

impl GpuMatrix {
    pub fn at(address: Address, matrix: &Matrix) -> Self {
        let MatrixLayout { dtype, rows, columns, int8_rows } = matrix.layout();
        assert!(int8_rows == 0 || dtype == WeightDtype::Int6, "only the kernels for int6 go on in int8");
        Self { address, bias: 0, dtype, rows, columns, int8_rows }
    }

    /// The arguments that every GEMM with this matrix has.
    pub fn gemm(&self, input: Activations, epilogue: Epilogue, output: Activations) -> Gemm {
        Gemm {
            matrix: self.address,
            bias: self.bias,
            input,
            output,
            rows: self.rows.next_multiple_of(ROW_MULTIPLE) as u32,
            bias_rows: self.rows as u32,
            columns: self.columns as u32,
            dtype: dtype_code(self.dtype),
            int8_from: if self.int8_rows == 0 { u32::MAX } else { (self.rows - self.int8_rows) as u32 },
            epilogue: epilogue as u32,
            ..Gemm::default()
        }
    }

    /// The first `rows` of a matrix that has one dtype.
    pub fn first_rows(&self, rows: usize) -> Self {
        Self { rows, ..*self }
    }

    /// The bytes that a GEMM reads of one expert, if no tile is wide.
    pub fn bytes(&self) -> usize {
        let Self { dtype, rows, columns, int8_rows, .. } = *self;
        MatrixLayout { dtype, rows, columns, int8_rows }.streamed_bytes()
    }
}

pub struct GpuLayer {
    pub attention_norm: Address,
    pub sinks: Address,
    pub experts_norm: Address,
    pub qkv: GpuMatrix,
    pub output: GpuMatrix,
    pub router: GpuMatrix,
    pub gate_up: GpuMatrix,
    pub down: GpuMatrix,
}

/// The addresses of `Weights` for the GPU. The embedding is not here: it stays in the host's memory.
pub struct GpuWeights {
    pub layers: Vec<GpuLayer>,
    pub final_norm: Address,
    pub lm_head: GpuMatrix,
    pub coarse_lm_head: Option<GpuMatrix>,
    /// The copies of the further arrays that `new` was given, in order.
    pub extras: Vec<Address>,
    _memory: Option<Allocation>,
}

/// Where an array is on the host. The small ones on the heap are copied under either placement.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    File,
    Heap,
}

/// Gives an array its address on the GPU.
type Place<'a> = dyn FnMut(&[u8], Origin) -> Result<Address> + 'a;

impl GpuWeights {
    /// `on_copied` gets each piece of the files that has been copied, and that the GPU will never read.
    pub fn new(
        context: &Arc<Context>,
        weights: &Weights,
        extras: &[&[u8]],
        placement: Placement,
        on_copied: &dyn Fn(&[u8]),
    ) -> Result<Self> {
        let is_read_in_place = |origin| placement == Placement::Mapped && origin == Origin::File;

        // A first walk adds up the sizes. All go in one allocation, because the driver rounds each up to 2 MiB.
        let mut total = 0;
        Self::walk(weights, extras, &mut |bytes, origin| {
            if !is_read_in_place(origin) {
                total += bytes.len().next_multiple_of(COPY_ALIGNMENT);
            }
            Ok(0)
        })?;
        let memory = Allocation::new(context, total, "the weights")?;

        let mut staging = Staging::new(context, total.min(STAGING_BYTES))?;
        let mut next = memory.address();
        let placed = Self::walk(weights, extras, &mut |bytes, origin| {
            if is_read_in_place(origin) {
                return mapped_address(bytes);
            }
            let address = next;
            next += bytes.len().next_multiple_of(COPY_ALIGNMENT) as u64;
            for (destination, piece) in (address..).step_by(STAGING_BYTES).zip(bytes.chunks(STAGING_BYTES)) {
                staging.send(piece, destination)?;
                if origin == Origin::File {
                    on_copied(piece);
                }
            }
            Ok(address)
        })?;
        context.synchronize()?;
        Ok(Self { _memory: Some(memory), ..placed })
    }

    /// Calls `place` for every array, always in the same order.
    fn walk(weights: &Weights, extras: &[&[u8]], place: &mut Place<'_>) -> Result<Self> {
        let experts = weights.shape.experts;
        let mut layers = Vec::new();
        for layer in &weights.layers {
            layers.push(GpuLayer {
                attention_norm: place_floats(&layer.attention_norm, place)?,
                sinks: place_floats(&layer.sinks, place)?,
                experts_norm: place_floats(&layer.experts_norm, place)?,
                qkv: place_linear(&layer.qkv, 1, place)?,
                output: place_linear(&layer.output, 1, place)?,
                router: place_linear(&layer.router, 1, place)?,
                gate_up: place_linear(&layer.gate_up, experts, place)?,
                down: place_linear(&layer.down, experts, place)?,
            });
        }
        let lm_head = &weights.lm_head;
        Ok(Self {
            layers,
            final_norm: place_floats(&lm_head.norm, place)?,
            lm_head: place_matrix(&lm_head.exact, place)?,
            coarse_lm_head: lm_head.coarse.as_ref().map(|coarse| place_matrix(coarse, place)).transpose()?,
            extras: extras.iter().map(|bytes| place(bytes, Origin::Heap)).collect::<Result<_>>()?,
            _memory: None,
        })
    }
}

/// A GPU that can read pageable memory uses the host's own addresses.
pub fn mapped_address(bytes: &[u8]) -> Result<Address> {
    let address = bytes.as_ptr() as Address;
    if !address.is_multiple_of(MIN_ALIGNMENT) {
        return Err(DeviceError::Internal(format!(
            "mapped weights are not aligned to {MIN_ALIGNMENT} bytes"
        )));
    }
    Ok(address)
}

fn place_floats(values: &[f32], place: &mut Place<'_>) -> Result<Address> {
    place(bytemuck::cast_slice(values), Origin::Heap)
}

fn place_matrix(matrix: &Matrix, place: &mut Place<'_>) -> Result<GpuMatrix> {
    Ok(GpuMatrix::at(place(matrix.bytes(), Origin::File)?, matrix))
}

fn place_linear(linear: &Linear, experts: usize, place: &mut Place<'_>) -> Result<GpuMatrix> {
    let matrix = place_matrix(&linear.matrix, place)?;
    Ok(GpuMatrix { bias: place(&linear.bias, Origin::File)?, rows: matrix.rows / experts, ..matrix })
}

/// Copies through two pinned buffers, and fills one while the other is being copied. On a GB10 the driver's own copy
/// from a file mapping is very slow, or hangs.
struct Staging {
    buffers: [Pinned; 2],
}

impl Staging {
    fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        Ok(Self { buffers: [Pinned::new(context, bytes)?, Pinned::new(context, bytes)?] })
    }

    fn send(&mut self, piece: &[u8], destination: Address) -> Result<()> {
        self.buffers.swap(0, 1);
        let buffer = &mut self.buffers[0];
        buffer.bytes()?[..piece.len()].copy_from_slice(piece);
        buffer.upload(piece.len(), destination)
    }
}
