//! [`Inspect`] on the CPU.

use std::ops::Range;

use super::CpuDevice;
use super::encoding::Encoding;
use super::forward::normed;
use super::gemm::{Gemm, Group};
use super::kernels::STRIP;
use super::memory::Buffer;
use super::network::Workers;
use crate::{DeviceError, Inspect, MAX_LOGIT_ROWS, ReplaceDense, Weights};

impl Inspect for CpuDevice {
    fn logits(&mut self, outputs: Range<usize>) -> Result<Vec<f32>, DeviceError> {
        assert!(outputs.len() <= MAX_LOGIT_ROWS);
        let Weights { shape, lm_head, .. } = &self.model.weights;
        let Workers { kernels, pool } = &mut self.workers;
        let groups = [Group { rows: 0..outputs.len(), expert: 0 }];
        let input = Encoding::new(&**kernels, &lm_head.exact, &groups);
        let mut words = Buffer::new(outputs.len() * shape.hidden)?;
        let normed = normed(shape, &self.model.activations.residual, &lm_head.norm);
        input.write_rows(pool, &mut words, |row, values| normed(outputs.start + row, values));

        let stride = shape.vocab_size.next_multiple_of(STRIP);
        let mut padded = Buffer::new(outputs.len() * stride)?;
        Gemm::without_bias(&lm_head.exact).store(pool, input, &words, &mut padded, stride);
        Ok(padded.chunks(stride).map(|row| &row[..shape.vocab_size]).collect::<Vec<_>>().concat())
    }
}

impl ReplaceDense for CpuDevice {
    fn replace_dense(&mut self, weights: Weights) -> Result<(), DeviceError> {
        assert_eq!(weights.shape, self.model.weights.shape);
        self.model.replace_weights(weights);
        Ok(())
    }
}
