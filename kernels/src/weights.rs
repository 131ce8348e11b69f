//! A model's weights as views of mapped files.

use crate::profile::Operation;
use crate::{Attention, Batch, Bytes, KvDtype, Matrix, PAGE_TOKENS, Shape};

/// A matrix with a bias.
#[derive(Clone)]
pub struct Linear {
    pub matrix: Matrix,
    /// Little-endian BF16, one for each row.
    pub bias: Bytes,
}

impl Linear {
    fn bytes(&self) -> u64 {
        (self.matrix.layout().streamed_bytes() + self.bias.len()) as u64
    }
}

#[derive(Clone)]
pub struct Layer {
    pub attention_norm: Vec<f32>,
    /// The rows of Q, then K, then V.
    pub qkv: Linear,
    /// For each head, a logit that takes part in the softmax and has no value.
    pub sinks: Vec<f32>,
    pub output: Linear,
    pub experts_norm: Vec<f32>,
    /// Always BF16.
    pub router: Linear,
    /// Every expert's rows in turn, always MXFP4. Even rows are gates and odd rows ups.
    pub gate_up: Linear,
    /// Every expert's rows in turn, always MXFP4.
    pub down: Linear,
}

#[derive(Clone)]
pub struct LmHead {
    /// The final RMSNorm.
    pub norm: Vec<f32>,
    pub exact: Matrix,
    /// An int2 copy of an int8 `exact`, less any one vector in every row. See `two_stage`.
    pub coarse: Option<Matrix>,
}

#[derive(Clone)]
pub struct Weights {
    pub shape: Shape,
    /// Little-endian BF16 rows, as published, so only byte alignment is certain.
    pub embedding: Bytes,
    pub layers: Vec<Layer>,
    pub lm_head: LmHead,
}

impl Weights {
    /// One row of `embedding`.
    pub(crate) fn embedding_of(&self, token: u32) -> &[u8] {
        let row_bytes = 2 * self.shape.hidden;
        &self.embedding[token as usize * row_bytes..][..row_bytes]
    }

    /// The bytes that the layers must read for `batch`, whichever experts its tokens choose.
    pub(crate) fn dense_reads(&self, batch: &Batch<'_>, kv_dtype: KvDtype) -> [(Operation, u64); 4] {
        let shape = &self.shape;
        let mut keys = 0;
        for pool in [Attention::Full, Attention::Window] {
            let layers = shape.layers.iter().filter(|&&attention| attention == pool).count();
            keys += layers * distinct_keys(shape, batch, pool);
        }
        let cache_bytes = keys * 2 * shape.kv_width() * kv_dtype.value_bytes();
        let layer = &self.layers[0];
        let in_all_layers = |linear: &Linear| self.layers.len() as u64 * linear.bytes();
        [
            (Operation::Qkv, in_all_layers(&layer.qkv)),
            (Operation::Attention, cache_bytes as u64),
            (Operation::Output, in_all_layers(&layer.output)),
            (Operation::Router, in_all_layers(&layer.router)),
        ]
    }

    /// The bytes of that many experts.
    pub(crate) fn expert_reads(&self, experts: u64) -> [(Operation, u64); 2] {
        // A rank's share of the experts may differ from layer to layer.
        let of_experts = |linear: fn(&Layer) -> &Linear| {
            let all_bytes: u64 = self.layers.iter().map(|layer| linear(layer).bytes()).sum();
            experts * (all_bytes / (self.layers.len() * self.shape.experts) as u64)
        };
        [
            (Operation::GateUp, of_experts(|layer| &layer.gate_up)),
            (Operation::Down, of_experts(|layer| &layer.down)),
        ]
    }
}

/// The keys that one layer of `pool` reads for `batch`. Pages that a span shares with the span before it count once,
/// since the second read can come from a cache, and would make the memory look faster than it is.
fn distinct_keys(shape: &Shape, batch: &Batch<'_>, pool: Attention) -> usize {
    let mut keys = 0;
    let mut previous_table: &[u32] = &[];
    for span in batch {
        let table = span.block_table(pool);
        let shared_pages = table.iter().zip(previous_table).take_while(|(own, other)| own == other).count();
        let shared_keys = (shared_pages * PAGE_TOKENS).min(span.position);
        let first_own = shape.first_visible(pool, span.position).max(shared_keys);
        keys += span.position + span.tokens.len() - first_own;
        previous_table = table;
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{HEAD_DIM, Rope, Span};

    #[test]
    fn a_prefix_that_streams_share_counts_once() {
        let shape = Shape {
            hidden: 64,
            intermediate: 64,
            vocab_size: 64,
            kv_heads: 1,
            experts: 1,
            experts_per_token: 1,
            layers: vec![Attention::Full],
            window: 128,
            norm_epsilon: 1e-5,
            swiglu_limit: 7.0,
            rope: Rope { frequencies: [0.0; HEAD_DIM / 2], scale: 1.0 },
        };
        let position = 2 * PAGE_TOKENS;
        let span = |table| Span { position, tokens: &[0], outputs: 1, full_table: table, window_table: &[] };
        let keys = |batch: &[Span]| distinct_keys(&shape, batch, Attention::Full);
        assert_eq!(keys(&[span(&[0, 1, 2]), span(&[3, 4, 5])]), 2 * (position + 1));
        assert_eq!(keys(&[span(&[0, 1, 2]), span(&[0, 1, 3])]), position + 2);
    }
}
