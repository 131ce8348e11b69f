//! How a token is sampled from a row of logits, on any device.
//!
//! A device adds Gumbel noise to the logits and takes the argmax, which is the same as sampling from their softmax.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SampleRequest {
    /// Which of the batch's outputs gives the logits. Several requests may share one.
    pub output: usize,
    pub mode: SampleMode,
    /// Asks for `Logprobs` with this many best tokens, at most `MAX_TOP_LOGPROBS`.
    pub top_logprobs: Option<usize>,
}

impl SampleRequest {
    /// Such a request may scan the coarse LM head. Logprobs need every logit to be exact.
    pub fn wants_only_a_token(&self) -> bool {
        self.top_logprobs.is_none() && matches!(self.mode, SampleMode::Sample { .. })
    }

    /// The least request that scans the same LM head for the same output. It is all that a rank needs which does not sample.
    pub fn for_scanning(&self) -> Self {
        let greedy = SampleMode::Sample {
            temperature: 0.0,
            filter: Filter::NONE,
            noise: 0,
            logit_biases: Vec::new(),
            allowed: None,
        };
        let mode = if self.wants_only_a_token() { greedy } else { SampleMode::Given(0) };
        Self { output: self.output, mode, top_logprobs: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SampleMode {
    /// The token is known, and only its logprob is wanted.
    Given(u32),
    /// The argmax of `logit / temperature + noise` over the tokens that the mask and the filter leave.
    /// Ties go to the lowest id.
    Sample {
        /// Zero takes the best logit, with no noise and no filter.
        temperature: f32,
        filter: Filter,
        /// From `noise::key`.
        noise: u64,
        /// At most one for a token.
        logit_biases: Vec<LogitBias>,
        /// Bit `id % 32` of word `id / 32` allows a token. Ids past its end are not allowed.
        #[serde(with = "mask_as_bytes")]
        allowed: Option<Arc<[u32]>>,
    },
}

/// A mask has 6,284 words, and a step may have one for each stream. As bytes it is serialised in one copy.
mod mask_as_bytes {
    use std::sync::Arc;

    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(mask: &Option<Arc<[u32]>>, serializer: S) -> Result<S::Ok, S::Error> {
        serde_bytes::serialize(&mask.as_deref().map(bytemuck::cast_slice::<u32, u8>), serializer)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Option<Arc<[u32]>>, D::Error> {
        let bytes: Option<&[u8]> = serde_bytes::deserialize(deserializer)?;
        Ok(bytes.map(|bytes| bytemuck::pod_collect_to_vec(bytes).into()))
    }
}

/// The filters are applied in this order, after the temperature. Each keeps all tokens that tie with its last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    /// Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens that hold this share of the probability that `top_k` left.
    pub top_p: f32,
    /// Keeps tokens at least this likely, relative to the best.
    pub min_p: f32,
}

impl Filter {
    pub const NONE: Self = Self { top_k: 0, top_p: 1.0, min_p: 0.0 };
}

/// Biases, penalties and bans of one token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogitBias {
    pub token: u32,
    /// Divides a positive logit and multiplies a negative one.
    pub repetition: f32,
    /// Added after that. Negative infinity bans the token.
    pub bias: f32,
}

impl LogitBias {
    pub fn apply(&self, logit: f32) -> f32 {
        (if logit > 0.0 { logit / self.repetition } else { logit * self.repetition }) + self.bias
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

/// The model's own logprobs: before temperature, biases, masks and filters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub logprob: f32,
    /// Each token with its logprob, best first.
    pub top: Vec<(u32, f32)>,
}

/// A row's logits held a NaN or an infinity, or no token was allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NonFinite;

/// Gumbel noise as a pure function of seed, position and token, so that no schedule can change a sample.
pub mod noise {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

    /// SplitMix64's output function.
    #[inline]
    fn mix(mut state: u64) -> u64 {
        state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ (state >> 31)
    }

    /// Derives an independent stream: a choice's from a request's seed, or a position's from a choice's.
    #[inline]
    pub fn key(seed: u64, index: u64) -> u64 {
        mix(mix(seed.wrapping_add(GOLDEN)).wrapping_add(index.wrapping_mul(GOLDEN)))
    }

    /// The random bits of one token, under a position's key.
    #[inline]
    pub fn bits(key: u64, token: u32) -> u32 {
        (mix(key.wrapping_add(u64::from(token).wrapping_mul(GOLDEN))) >> 32) as u32
    }

    /// Small `bits` give the large values, which decide a sample, because floats are densest near zero.
    #[inline]
    pub fn gumbel(bits: u32) -> f32 {
        let uniform = ((bits as f32 + 0.5) * 2f32.powi(-32)).min(1.0 - f32::EPSILON / 2.0);
        -(-(-uniform).ln_1p()).ln()
    }

    /// An upper bound of `gumbel`, which is never negative, and which vectorises.
    ///
    /// `gumbel` is at most −ln(uniform), and a float's bits, read as an integer, are nearly its logarithm and never more.
    #[inline]
    pub fn gumbel_bound(bits: u32) -> f32 {
        // Every instruction set converts signed integers, so the lowest bit is dropped.
        let scaled = (bits >> 1) as i32 as f32;
        let below_one = 2f32.powi(31).to_bits() - scaled.to_bits();
        below_one as i32 as f32 * (0.6932 * 2f32.powi(-23)) + 0.001
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn noise_is_finite_and_under_its_bound_at_every_edge() {
            let powers = (0..32).flat_map(|shift| [(1u32 << shift) - 1, 1 << shift]);
            let spread = (0..10_000).map(|token| bits(1, token) >> (token % 32));
            for bits in powers.chain(spread).chain([u32::MAX - 1, u32::MAX]) {
                assert!(gumbel(bits).is_finite() && gumbel(bits) <= gumbel_bound(bits), "{bits}");
            }
        }
    }
}
