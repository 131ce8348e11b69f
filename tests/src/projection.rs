//! Projects the speed of decoding on a GB10, from a model's shapes and the simulator's cost model for one stream.
//!
//! Nothing here is a measurement. `docs/performance.md` must hold these figures.
//! `docs/internals/performance-analysis.md` explains the method.

use gptoss_engine::checkpoint::{Config, Published};
use gptoss_kernels::layout::MatrixLayout;
use gptoss_kernels::{KvDtype, Shape, Share, WeightDtype, noise};

/// What real kernels read at, where a loop that only reads gets 231 to 251 GB/s.
const BYTES_PER_SECOND: f64 = 225e9;
/// For how long the memory idles in a step that runs ahead. `tests/cuda/counts/projection.rs` holds it to the cost model.
const IDLE_SECONDS: f64 = 0.77e-3;
/// The same for one of two ranks, without the collectives. `tests/cuda/counts/split.rs` holds it to the cost model.
const IDLE_SECONDS_OF_A_RANK: f64 = 1.0e-3;
/// The deviation of the experts' popularity, as in `gptoss bench --shapes 120b`.
const SKEW: f64 = 0.75;

pub const PERFORMANCE_PAGE: &str = include_str!("../../docs/performance.md");

pub struct Projection {
    shape: Shape,
}

impl Projection {
    fn of(model: Published) -> Self {
        Self { shape: Config::parse(&model.config()).expect("a published configuration").shape }
    }

    pub fn of_20b() -> Self {
        Self::of(Published::GptOss20b)
    }

    pub fn of_120b() -> Self {
        Self::of(Published::GptOss120b)
    }

    /// The seconds of a step that decodes a token of each of `streams` short texts, under the default settings.
    pub fn decode_step(&self, streams: usize) -> f64 {
        let experts = self.loads(streams).into_iter().filter(|&load| load > 0).count();
        streams as f64 / self.decode(WeightDtype::Int8, KvDtype::Bf16, 128, streams, experts)
    }

    /// Of weights and cache, in a step in which the streams use `experts` in each layer.
    pub fn decode_bytes(
        &self,
        dense: WeightDtype,
        cache: KvDtype,
        depth: usize,
        streams: usize,
        experts: usize,
    ) -> f64 {
        let shape = &self.shape;
        let with_bias =
            |dtype: WeightDtype, rows: usize, columns: usize| dtype.streamed_bytes(rows, columns) + 2 * rows;
        let expert = with_bias(WeightDtype::Mxfp4, 2 * shape.intermediate, shape.hidden)
            + with_bias(WeightDtype::Mxfp4, shape.hidden, shape.intermediate);
        let layer = MatrixLayout::of_qkv(shape, dense).streamed_bytes()
            + 2 * shape.qkv_width()
            + with_bias(dense, shape.hidden, shape.query_width())
            + with_bias(WeightDtype::Bf16, shape.experts, shape.hidden)
            + experts * expert;
        let keys: usize = shape.layers.iter().map(|&kind| depth + 1 - shape.first_visible(kind, depth)).sum();
        let cached = streams * keys * 2 * shape.kv_width() * cache.value_bytes();
        let scanned_head = *WeightDtype::of_lm_head(dense).last().expect("there is a head");
        (shape.layers.len() * layer + cached + scanned_head.streamed_bytes(shape.vocab_size, shape.hidden))
            as f64
    }

    /// Tokens a second, of all streams together.
    pub fn decode(
        &self,
        dense: WeightDtype,
        cache: KvDtype,
        depth: usize,
        streams: usize,
        experts: usize,
    ) -> f64 {
        let reading = self.decode_bytes(dense, cache, depth, streams, experts) / BYTES_PER_SECOND;
        streams as f64 / (reading + IDLE_SECONDS)
    }

    /// Tokens a second of one stream on two GB10s, whose collectives take `latency` seconds each.
    pub fn decode_on_two(&self, dense: WeightDtype, latency: f64) -> f64 {
        // Each layer waits for the rank with the wider experts. The second rank's shape has those, and half the LM head.
        let slower_rank = Self { shape: Share { rank: 1, ranks: 2 }.shape(&self.shape) };
        let reading = slower_rank.decode_bytes(dense, KvDtype::Bf16, 128, 1, 4) / BYTES_PER_SECOND;
        let collectives = 2 * self.shape.layers.len() + 2;
        1.0 / (reading + IDLE_SECONDS_OF_A_RANK + collectives as f64 * latency)
    }

    /// How many of `tokens` choose each expert.
    pub fn loads(&self, tokens: usize) -> Vec<usize> {
        // The sum of twelve uniform values, less their mean, is nearly normal.
        let normal = |key: u64| {
            (0..12).map(|index| f64::from(noise::bits(key, index)) / 2f64.powi(32)).sum::<f64>() - 6.0
        };
        let experts = self.shape.experts;
        let mut loads = vec![0; experts];
        for token in 1..=tokens as u64 {
            let logit = |expert: usize| {
                SKEW * normal(noise::key(0, expert as u64)) + normal(noise::key(token, expert as u64))
            };
            let mut logits: Vec<(f64, usize)> = (0..experts).map(|expert| (logit(expert), expert)).collect();
            logits.sort_by(|left, right| right.0.total_cmp(&left.0));
            logits[..self.shape.experts_per_token].iter().for_each(|&(_, expert)| loads[expert] += 1);
        }
        loads
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_gives_these_projections() {
        use KvDtype::{Bf16, Fp8};
        use WeightDtype::{Int6, Int8, Mxfp4};
        let gb10 = Projection::of_120b();
        let streams = |count, experts: [usize; 3]| {
            experts.map(|experts| format!("{:.0}", gb10.decode(Int8, Bf16, 128, count, experts))).join(" / ")
        };
        let alone = |dense, cache| {
            [128, 32_768].map(|depth| format!("{:.0}", gb10.decode(dense, cache, depth, 1, 4))).join(" | ")
        };
        let rows = [
            format!("| 8 streams that use 18 / 22 / 29 experts a layer | {} |", streams(8, [18, 22, 29])),
            format!("| 32 streams that use 35 / 51 / 81 | {} |", streams(32, [35, 51, 81])),
            format!("| `model.dense = int8` | {} |", alone(Int8, Bf16)),
            format!("| `model.dense = int6` | {} |", alone(Int6, Bf16)),
            format!("| `model.dense = mxfp4` | {} |", alone(Mxfp4, Bf16)),
            format!("| `int8` with `cache.dtype = fp8` | {} |", alone(Int8, Fp8)),
        ];
        let on_two = |dense| {
            let range = |[fast, slow]: [f64; 2]| {
                let [low, high] =
                    [slow, fast].map(|microseconds| gb10.decode_on_two(dense, microseconds * 1e-6));
                format!("{low:.0} to {high:.0}")
            };
            format!("| Two GB10s, `{}` | {} | {} |", dense.name(), range([30.0, 35.0]), range([67.0, 77.0]))
        };
        let rows = [&rows[..], &[Int8, Int6].map(on_two)].concat();
        println!("{}", rows.join("\n"));
        for row in rows {
            assert!(PERFORMANCE_PAGE.contains(&row), "docs/performance.md lacks: {row}");
        }
    }
}
