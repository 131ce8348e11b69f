//! What `model.dense = auto` makes of a [comparison](crate::comparison) of int8 and int6, and where it keeps that.

use std::fmt;
use std::io;

use gptoss_kernels::{Decision, Subject, WeightDtype};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::options::Options;
use crate::packed;
use crate::record::Record;

/// The most that int6 may add to int8's mean KL divergence from BF16.
pub const MAX_ADDED_KL: f64 = 0.001;
/// The most points of top tokens that agree with BF16's that int6 may lose.
pub const MAX_LOST_POINTS: usize = 1;
/// What `auto` is without a verdict. It is the larger of the two, so a plan for it holds for both.
pub const WITHOUT_VERDICT: WeightDtype = WeightDtype::Int8;

/// How far one dtype is from BF16.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub mean_kl: f64,
    pub same_top_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// How many tokens were scored. Both dtypes had the same ones.
    pub tokens: usize,
    pub int8: Score,
    pub int6: Score,
    /// The standard error of the difference between the two mean KLs.
    pub standard_error: f64,
}

impl Verdict {
    /// The added KL must keep its bound with one standard error to spare. Rounding changes the experts of a few
    /// tokens by chance, and one such token in int8 lowers the difference by just what it adds to the standard
    /// error. So it cannot make int6 pass.
    pub fn dense(&self) -> WeightDtype {
        let added_kl = self.int6.mean_kl - self.int8.mean_kl;
        let lost_tokens = self.int8.same_top_tokens.saturating_sub(self.int6.same_top_tokens);
        let keeps_kl = added_kl + self.standard_error <= MAX_ADDED_KL;
        let keeps_top_tokens = 100 * lost_tokens <= MAX_LOST_POINTS * self.tokens;
        if keeps_kl && keeps_top_tokens { WeightDtype::Int6 } else { WeightDtype::Int8 }
    }

    pub fn decision(&self) -> Decision {
        Decision::new(Subject::Dense, self.dense().name(), self.to_string())
    }

    pub(crate) fn store(&self, checkpoint: &Checkpoint, options: &Options) -> io::Result<()> {
        record(checkpoint, options).write(self)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tokens, int8, int6, standard_error } = self;
        let added_kl = int6.mean_kl - int8.mean_kl;
        let lost_points =
            100.0 * (int8.same_top_tokens as f64 - int6.same_top_tokens as f64) / *tokens as f64;
        write!(
            out,
            "against bf16 on {tokens} tokens of the model's own, int6 adds {added_kl:.5} ± {standard_error:.5} to \
             int8's mean KL of {:.5} and loses {lost_points:.1} points of top tokens; auto allows {MAX_ADDED_KL} and \
             {MAX_LOST_POINTS}",
            int8.mean_kl
        )
    }
}

/// A dtype of the dense weights, and why.
pub struct Choice {
    pub dense: WeightDtype,
    pub decision: Decision,
    /// False while `auto` has no verdict.
    pub is_settled: bool,
}

impl Choice {
    /// What the options or a stored verdict say. This measures nothing.
    pub fn recall(checkpoint: &Checkpoint, options: &Options) -> Self {
        if let Some(dense) = options.dense {
            return Self::settled(dense, "as set");
        }
        let damage = match record(checkpoint, options).read::<Verdict>() {
            Ok(Some(verdict)) => return Self::of(&verdict),
            Ok(None) => String::new(),
            Err(damage) => format!("the stored verdict is damaged ({damage}), so "),
        };
        let reason = format!(
            "{damage}the next load measures int8 and int6; until then the plan is for int8, the larger"
        );
        Self {
            dense: WITHOUT_VERDICT,
            decision: Decision::new(Subject::Dense, "auto", reason),
            is_settled: false,
        }
    }

    pub(crate) fn for_random_weights(options: &Options) -> Self {
        match options.dense {
            Some(dense) => Self::settled(dense, "as set"),
            None => Self::settled(WITHOUT_VERDICT, "auto cannot judge random weights"),
        }
    }

    pub(crate) fn of(verdict: &Verdict) -> Self {
        Self { dense: verdict.dense(), decision: verdict.decision(), is_settled: true }
    }

    /// For a load that could not measure. The next one tries again.
    pub(crate) fn unmeasured(obstacle: impl fmt::Display) -> Self {
        let reason =
            format!("auto could not measure int6, since {obstacle}; set model.dense to skip the attempt");
        let decision = Decision::warning(Subject::Dense, WITHOUT_VERDICT.name(), reason);
        Self { dense: WITHOUT_VERDICT, decision, is_settled: true }
    }

    pub(crate) fn applied_to(&self, options: &Options) -> Options {
        Options { dense: Some(self.dense), ..options.clone() }
    }

    fn settled(dense: WeightDtype, reason: &str) -> Self {
        Self { dense, decision: Decision::new(Subject::Dense, dense.name(), reason), is_settled: true }
    }
}

/// The verdict lies beside the kernel-ready weights. It holds on any device and in any version that rounds the weights
/// alike, so that a seed keeps its answer.
fn record(checkpoint: &Checkpoint, options: &Options) -> Record {
    Record {
        path: packed::folder(&options.cache_folder, checkpoint.folder()).join(packed::DENSE_VERDICT),
        key: vec![packed::FORMAT.trim_end().to_owned(), Record::key_of(checkpoint)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn int6_must_keep_both_bounds() {
        let dense = |mean_kl, same_top_tokens, standard_error| {
            let int8 = Score { mean_kl: 0.004, same_top_tokens: 390 };
            Verdict { tokens: 400, int8, int6: Score { mean_kl, same_top_tokens }, standard_error }
                .dense()
                .name()
        };
        assert_eq!(dense(0.0049, 386, 0.0), "int6");
        assert_eq!(dense(0.003, 400, 0.0001), "int6");
        assert_eq!(dense(0.0051, 390, 0.0), "int8");
        assert_eq!(dense(0.0049, 385, 0.0), "int8");
        assert_eq!(dense(0.0049, 390, 0.0002), "int8");
        assert_eq!(dense(f64::NAN, 390, 0.0), "int8");
    }
}
