//! Tensor parallelism: which part of a model each rank of a group of GPUs holds.
//!
//! Attention is split by KV head, each expert by its width, and the LM head by rows. The norms, the router and the
//! embedding are whole on every rank. The first rank samples, so it also keeps the LM head's other rows for rescoring.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Shape;
use crate::layout::{ROW_MULTIPLE, SLAB_COLUMNS};

/// One rank's place in its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub rank: usize,
    pub ranks: usize,
}

impl Share {
    /// That of a device which has the model to itself.
    pub const WHOLE: Self = Self { rank: 0, ranks: 1 };

    /// Every share of a group, in the order of the ranks.
    pub fn all(ranks: usize) -> impl Iterator<Item = Self> {
        (0..ranks).map(move |rank| Self { rank, ranks })
    }

    /// The most ranks that `model` can be split over. Each needs a KV head, and a slab of every expert.
    pub fn max_ranks(model: &Shape) -> usize {
        model.kv_heads.min(model.intermediate / SLAB_COLUMNS)
    }

    pub fn is_first(self) -> bool {
        self.rank == 0
    }

    pub fn kv_heads(self, model: &Shape) -> Range<usize> {
        self.run_of(model.kv_heads, 0)
    }

    /// The columns of each expert's down projection, in whole slabs. Where those do not divide evenly, the ranks take
    /// the wider shares in turn, which evens out their memory.
    pub fn expert_columns(self, model: &Shape, layer: usize) -> Range<usize> {
        let slabs = self.run_of(model.intermediate / SLAB_COLUMNS, layer);
        slabs.start * SLAB_COLUMNS..slabs.end * SLAB_COLUMNS
    }

    /// How many rows of the LM head each rank scans. NCCL gathers only equal parts, so all scan as many.
    pub fn scanned_rows(self, model: &Shape) -> usize {
        model.vocab_size.div_ceil(ROW_MULTIPLE).div_ceil(self.ranks) * ROW_MULTIPLE
    }

    /// The rows of the LM head that this rank holds. A run that would pass the end starts earlier instead.
    pub fn lm_head_rows(self, model: &Shape) -> Range<usize> {
        if self.is_first() {
            return 0..model.vocab_size;
        }
        let rows = self.scanned_rows(model);
        let start = (self.rank * rows).min(model.vocab_size.next_multiple_of(ROW_MULTIPLE) - rows);
        start..(start + rows).min(model.vocab_size)
    }

    /// This share as a model of its own, which is what the tuner and the self-test run. Its `intermediate` is that of
    /// the widest layer.
    pub fn shape(self, model: &Shape) -> Shape {
        let widths = (0..model.layers.len()).map(|layer| self.expert_columns(model, layer).len());
        Shape {
            kv_heads: self.kv_heads(model).len(),
            intermediate: widths.max().unwrap_or(0),
            vocab_size: self.lm_head_rows(model).len(),
            ..model.clone()
        }
    }

    /// This rank's run of `count` things. The longer runs go to the last ranks, and move on by one with each `turn`.
    fn run_of(self, count: usize, turn: usize) -> Range<usize> {
        let shorter_runs = self.ranks - count % self.ranks;
        let length =
            |rank: usize| count / self.ranks + usize::from((rank + turn) % self.ranks >= shorter_runs);
        let start = (0..self.rank).map(length).sum();
        start..start + length(self.rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Attention, HEAD_DIM, Rope};

    fn shape(vocab_size: usize) -> Shape {
        Shape {
            hidden: 2880,
            intermediate: 2880,
            vocab_size,
            kv_heads: 8,
            experts: 128,
            experts_per_token: 4,
            layers: vec![Attention::Full; 36],
            window: 128,
            norm_epsilon: 1e-5,
            swiglu_limit: 7.0,
            rope: Rope { frequencies: [0.0; HEAD_DIM / 2], scale: 1.0 },
        }
    }

    #[test]
    fn every_head_and_every_column_belongs_to_one_rank() {
        let model = shape(201_088);
        for ranks in 1..=Share::max_ranks(&model) {
            assert!(Share::all(ranks).flat_map(|share| share.kv_heads(&model)).eq(0..8));
            for layer in 0..36 {
                assert!(Share::all(ranks).flat_map(|share| share.expert_columns(&model, layer)).eq(0..2880));
            }
        }
    }

    #[test]
    fn two_ranks_take_22_and_23_slabs_and_swap_them_by_layer() {
        let model = shape(201_088);
        let slabs = |rank, layer| Share { rank, ranks: 2 }.expert_columns(&model, layer).len() / SLAB_COLUMNS;
        assert_eq!([slabs(0, 0), slabs(1, 0), slabs(0, 1), slabs(1, 1)], [22, 23, 23, 22]);
    }

    #[test]
    fn a_last_rank_that_would_have_no_rows_repeats_some() {
        let rows: Vec<_> = Share::all(4).map(|share| share.lm_head_rows(&shape(301))).collect();
        assert_eq!(rows, [0..301, 128..256, 192..301, 192..301]);
    }
}
