//! What `transformers` gives on the stand-ins, and the rules by which the engine's output is judged.
//!
//! `tests/reference/make_fixtures.py` writes the fixtures. A list of scores holds the logprob of
//! each token after the first, so index `p` is the output of position `p`. Any prefix can be judged.

mod verdict;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::stand_in::Tiny;
pub use verdict::{Errors, Verdict};

const MEDIAN_LIMIT: f64 = 0.06;
const TIMES_BF16: f64 = 3.0;
const TIMES_SAME_ROUNDING: f64 = 1.5;
const UNROUNDED_LIMIT: f64 = 0.0005;
/// The published length before YaRN. Later positions are judged apart, so that they cannot hide in the rest.
const FAR: usize = 4096;

#[derive(Clone, Deserialize)]
pub struct Expected {
    #[serde(skip)]
    name: &'static str,
    checksum: String,
    pub tokens: Vec<u32>,
    pub float32: Vec<f32>,
    pub bf16: Vec<f32>,
    /// PyTorch with the default rounding of the CPU paths.
    pub int8: Vec<f32>,
    /// For `basic` and `demo`: float32 on the weights of `model.dense = mxfp4`.
    #[serde(default)]
    pub mxfp4_dense: Vec<f32>,
    /// For those two: as `int8`, but with an FP8 cache.
    #[serde(default)]
    pub fp8_cache: Vec<f32>,
    /// Float32 with one mistake each, over the first tokens.
    pub near_misses: BTreeMap<String, Vec<f32>>,
    /// For `demo`: the scores of the model that it is converted from.
    #[serde(default)]
    pub donor: Vec<f32>,
    /// For `demo`: all of `demo.txt`, as the donor's tokenizer cuts it.
    #[serde(default)]
    pub donor_tokens: Vec<u32>,
}

/// `FIXTURES` names the folder on a machine that lacks the sources.
pub fn fixture_path(file: &str) -> PathBuf {
    let own = || Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    std::env::var_os("FIXTURES").map_or_else(own, PathBuf::from).join(file)
}

/// SHA-256 of `config.json` and then the shards by name.
pub fn checksum(folder: &Path) -> std::io::Result<String> {
    let mut shards = Vec::new();
    for entry in folder.read_dir()? {
        shards.push(entry?.path());
    }
    shards.retain(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    shards.sort();
    let mut digest = Sha256::new();
    for path in std::iter::once(folder.join("config.json")).chain(shards) {
        std::io::copy(&mut std::fs::File::open(path)?, &mut digest)?;
    }
    Ok(format!("{:x}", digest.finalize()))
}

impl Expected {
    pub fn tiny(tiny: Tiny) -> Self {
        Self::load(if tiny == Tiny::Original { Tiny::Basic } else { tiny }.name())
    }

    pub fn demo() -> Self {
        Self::load("demo")
    }

    fn load(name: &'static str) -> Self {
        Self::read(name, &fixture_path(&format!("{name}.json")))
    }

    pub fn read(name: &'static str, path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        Self { name, ..serde_json::from_slice(&bytes).expect("a well-formed fixture") }
    }

    /// Panics unless these values were made from the checkpoint in `folder`.
    pub fn assert_made_from(&self, folder: &Path) {
        let found = checksum(folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
        assert_eq!(
            found, self.checksum,
            "the `{}` checkpoint has changed; run tests/reference/make_fixtures.py",
            self.name
        );
    }

    /// Judges a path that rounds, against `factor` times the usual limits.
    pub fn judge(&self, scores: &[f32], factor: f64) -> Verdict {
        self.judge_ranges(scores, |range| {
            let errors_of =
                |peer: &[f32]| Errors::between(&peer[range.clone()], &self.float32[range.clone()]);
            // Through 36 layers of 128 experts, any rounding changes routes: BF16 alone nears the median's limit.
            let limits = if self.name == Tiny::Deep.name() {
                errors_of(&self.int8).times(TIMES_SAME_ROUNDING)
            } else {
                Errors { median: MEDIAN_LIMIT, ..errors_of(&self.bf16).times(TIMES_BF16) }
            };
            limits.times(factor)
        })
    }

    /// The same expectations of the model that `model.dense = mxfp4` makes of this one.
    pub fn with_mxfp4_dense(&self) -> Self {
        // The limits stay, since they come from how far the other series are from float32.
        let moved = |series: &[f32]| {
            let errors = series.iter().zip(&self.float32).map(|(rounded, exact)| rounded - exact);
            self.mxfp4_dense.iter().zip(errors).map(|(exact, error)| exact + error).collect()
        };
        let tokens = self.tokens.iter().copied().take(self.mxfp4_dense.len() + 1).collect();
        Self {
            tokens,
            float32: self.mxfp4_dense.clone(),
            bf16: moved(&self.bf16),
            int8: moved(&self.int8),
            ..self.clone()
        }
    }

    /// Judges a path with an FP8 cache, whose rounding falls differently after any other, so only its size repeats.
    pub fn judge_fp8_cache(&self, scores: &[f32], factor: f64) -> Verdict {
        self.judge_ranges(scores, |range| {
            let in_pytorch = Errors::between(&self.fp8_cache[range.clone()], &self.float32[range.clone()]);
            in_pytorch.times(TIMES_SAME_ROUNDING * factor)
        })
    }

    /// Judges a path that rounds nothing.
    pub fn judge_unrounded(&self, scores: &[f32]) -> Verdict {
        self.judge_ranges(scores, |_| Errors {
            median: UNROUNDED_LIMIT,
            mean: UNROUNDED_LIMIT,
            p99: UNROUNDED_LIMIT,
        })
    }

    /// Asks that `scores` be closer to the right model than to each near miss, by the mean error.
    pub fn judge_near_misses(&self, scores: &[f32]) -> Verdict {
        assert!(!self.near_misses.is_empty(), "`{}` has no near misses", self.name);
        let mut verdict = Verdict::default();
        for (name, miss) in &self.near_misses {
            let length = scores.len().min(miss.len());
            let [right, wrong] =
                [&self.float32, miss].map(|model| Errors::between(&scores[..length], &model[..length]).mean);
            verdict.add(
                right < wrong,
                format!("mean {right:.4} from the right model, {wrong:.4} from `{name}`"),
            );
        }
        verdict
    }

    fn judge_ranges(&self, scores: &[f32], limits: impl Fn(&Range<usize>) -> Errors) -> Verdict {
        let far = (scores.len() > FAR).then_some(FAR..scores.len());
        let mut verdict = Verdict::default();
        for range in std::iter::once(0..scores.len().min(FAR)).chain(far) {
            let errors = Errors::between(&scores[range.clone()], &self.float32[range.clone()]);
            let limits = limits(&range);
            verdict.add(errors.within(&limits), format!("positions {range:?}: {errors} (limits: {limits})"));
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WITH_FIXTURES: [Tiny; 5] = [Tiny::Basic, Tiny::Odd, Tiny::Outliers, Tiny::Massive, Tiny::Deep];

    #[test]
    fn the_fixtures_belong_to_the_checkpoints_written_today() {
        for tiny in WITH_FIXTURES {
            Expected::tiny(tiny).assert_made_from(tiny.temporary().path());
        }
    }

    #[test]
    fn the_default_rounding_passes_but_not_as_unrounded() {
        for expected in WITH_FIXTURES.map(Expected::tiny) {
            for scores in [&expected.int8[..199], &expected.int8] {
                expected.judge(scores, 1.0).assert_passed(expected.name);
                assert!(!expected.judge(scores, 0.25).passed());
                assert!(!expected.judge_unrounded(scores).passed());
            }
        }
    }

    #[test]
    fn every_near_miss_is_caught() {
        let expected = Expected::tiny(Tiny::Basic);
        assert_eq!(expected.near_misses.len(), 6);
        expected.judge_near_misses(&expected.bf16).assert_passed("BF16");
        for (name, miss) in &expected.near_misses {
            let noise = expected.bf16.iter().zip(&expected.float32).map(|(rounded, exact)| rounded - exact);
            let noisy: Vec<f32> = miss.iter().zip(noise).map(|(score, noise)| score + noise).collect();
            assert!(!expected.judge_near_misses(&noisy).passed(), "{name}");
        }
    }

    #[test]
    fn a_small_fault_past_position_4096_is_caught() {
        let expected = Expected::tiny(Tiny::Basic);
        let mut scores = expected.float32.clone();
        scores[FAR..].iter_mut().for_each(|score| *score += 0.07);
        assert!(!expected.judge(&scores, 1.0).passed());
    }

    #[test]
    fn one_nan_is_caught() {
        let expected = Expected::tiny(Tiny::Basic);
        let mut scores = expected.float32.clone();
        scores[7] = f32::NAN;
        assert!(!expected.judge(&scores, 1.0).passed());
        assert!(!expected.judge_near_misses(&scores).passed());
    }
}
