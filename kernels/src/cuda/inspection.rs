//! [`Inspect`] on a GPU.

use std::ops::Range;

use super::arguments::{Activations, Epilogue, Gemm};
use super::driver::{Allocation, Pinned, Result};
use super::gpu_weights::GpuWeights;
use super::launcher::Launcher;
use super::packer::Packer;
use super::step::Rows;
use super::workspace::Buffer;
use super::{CudaDevice, GemmOp, Placement};
use crate::layout::ROW_MULTIPLE;
use crate::{Bytes, Inspect, Linear, MAX_LOGIT_ROWS, Matrix, ReplaceDense, WeightDtype, Weights};

/// Room for the count of the rows and for their outputs' numbers, ahead of the logits.
const ROW_LIST_BYTES: usize = 1024;

impl Inspect for CudaDevice {
    fn logits(&mut self, outputs: Range<usize>) -> Result<Vec<f32>> {
        assert!(outputs.len() <= MAX_LOGIT_ROWS && outputs.end <= self.model.last_batch.outputs);
        self.enter()?;
        let resources = &self.model.resources;
        let vocab_size = resources.weights.shape.vocab_size;
        let stride = vocab_size.next_multiple_of(ROW_MULTIPLE);
        let logit_bytes = outputs.len() * stride * size_of::<f32>();
        let memory = Allocation::new(&resources.context, ROW_LIST_BYTES + logit_bytes, "the logits")?;
        let mut staging = Pinned::new(&resources.context, ROW_LIST_BYTES + logit_bytes)?;

        let mut packer = Packer::new(&mut staging.bytes()?[..ROW_LIST_BYTES], memory.address());
        let rows = Rows { count: packer.push(&[outputs.len() as u32]), max: outputs.len() };
        let sources = packer.push(&outputs.map(|output| output as u32).collect::<Vec<_>>());
        staging.upload(ROW_LIST_BYTES, memory.address())?;

        let lm_head = &resources.gpu_weights.lm_head;
        let logits = memory.address() + ROW_LIST_BYTES as u64;
        let input = Activations::at(resources.workspace.at(Buffer::Normed));
        let gemm = Gemm { sources, ..lm_head.gemm(input, Epilogue::Store, Activations::at(logits)) };
        Launcher::new(resources).dense_gemm(
            self.model.last_batch.family,
            GemmOp::LmHead,
            lm_head,
            rows,
            gemm,
        )?;

        staging.download(logits, logit_bytes)?;
        let padded: &[f32] = bytemuck::cast_slice(&staging.bytes()?[..logit_bytes]);
        Ok(padded.chunks(stride).map(|row| &row[..vocab_size]).collect::<Vec<_>>().concat())
    }
}

impl ReplaceDense for CudaDevice {
    fn replace_dense(&mut self, weights: Weights) -> Result<()> {
        assert_eq!(weights.shape, self.weights().shape);
        self.enter()?;
        let resources = &mut self.model.resources;
        resources.context.synchronize()?;
        // The graphs hold the addresses of the weights.
        self.model.graphs.clear();
        self.model.sampler.replace_lm_head(&resources.context, &weights)?;
        // An earlier replacement makes room first.
        if let Some(first) = self.first_weights.take() {
            (resources.gpu_weights, resources.weights) = first;
        }
        let dense = without_experts(&weights);
        let mut placed = GpuWeights::new(&resources.context, &dense, &[], Placement::Copied, &|_| ())?;
        for (layer, earlier) in placed.layers.iter_mut().zip(&resources.gpu_weights.layers) {
            layer.gate_up = earlier.gate_up;
            layer.down = earlier.down;
        }
        let first_placed = std::mem::replace(&mut resources.gpu_weights, placed);
        self.first_weights = Some((first_placed, std::mem::replace(&mut resources.weights, weights)));
        Ok(())
    }
}

fn without_experts(weights: &Weights) -> Weights {
    let nothing = Bytes::new([]);
    let empty = Linear { matrix: Matrix::new(WeightDtype::Bf16, 0, 0, nothing.clone()), bias: nothing };
    let mut dense = weights.clone();
    for layer in &mut dense.layers {
        layer.gate_up = empty.clone();
        layer.down = empty.clone();
    }
    dense
}
