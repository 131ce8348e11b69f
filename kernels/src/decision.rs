//! The load report: each decision that loading a model takes, with its reason, so that nothing is chosen silently.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a decision is about. People see it as the key of the setting that overrides it, where there is one.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[serde(into = "&'static str", try_from = "String")]
pub enum Subject {
    #[strum(serialize = "device.kind")]
    DeviceKind,
    #[strum(serialize = "device.index")]
    DeviceIndex,
    #[strum(serialize = "unused GPU")]
    UnusedGpu,
    #[strum(serialize = "ranks")]
    Ranks,
    #[strum(serialize = "rank")]
    Rank,
    #[strum(serialize = "NCCL")]
    Nccl,
    #[strum(serialize = "transport")]
    Transport,
    #[strum(serialize = "all-reduce")]
    AllReduce,
    #[strum(serialize = "kernels.cpu")]
    CpuKernels,
    #[strum(serialize = "kernels.threads")]
    Threads,
    #[strum(serialize = "kernels.deterministic")]
    Deterministic,
    #[strum(serialize = "kernels.run_ahead")]
    RunAhead,
    #[strum(serialize = "decode kernels")]
    DecodeKernels,
    #[strum(serialize = "decode kernels passed over")]
    DecodeKernelsPassedOver,
    #[strum(serialize = "prefill kernels")]
    PrefillKernels,
    #[strum(serialize = "prefill kernels passed over")]
    PrefillKernelsPassedOver,
    #[strum(serialize = "failed kernels")]
    FailedKernels,
    #[strum(serialize = "weights.placement")]
    Placement,
    #[strum(serialize = "tuning")]
    Tuning,
    #[strum(serialize = "stored tuning")]
    StoredTuning,
    #[strum(serialize = "self-test")]
    SelfTest,
    #[strum(serialize = "model.dense")]
    Dense,
    #[strum(serialize = "model.context")]
    Context,
    #[strum(serialize = "cache.dtype")]
    KvDtype,
    #[strum(serialize = "cache.tokens")]
    KvCacheTokens,
    #[strum(serialize = "speculation.method")]
    SpeculationMethod,
    #[strum(serialize = "speculation.draft")]
    DraftModel,
    #[strum(serialize = "known answers")]
    KnownAnswers,
}

impl Subject {
    /// Whether the decision says which device runs the model.
    pub fn names_the_device(self) -> bool {
        matches!(self, Self::DeviceKind | Self::DeviceIndex)
    }

    /// Whether the decision is about the group of GPUs that a model is split over.
    pub fn is_about_the_group(self) -> bool {
        matches!(self, Self::Ranks | Self::Rank | Self::Nccl | Self::Transport | Self::AllReduce)
    }
}

impl TryFrom<String> for Subject {
    type Error = strum::ParseError;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse()
    }
}

/// One line of the load report, which the log, `gptoss plan` and the daemon's status show.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub subject: Subject,
    pub value: String,
    pub reason: String,
    /// Something went wrong, and this is the way around it. It is shown for as long as the model is loaded.
    pub is_warning: bool,
}

impl Decision {
    pub fn new(subject: Subject, value: impl ToString, reason: impl Into<String>) -> Self {
        Self { subject, value: value.to_string(), reason: reason.into(), is_warning: false }
    }

    pub fn warning(subject: Subject, value: impl ToString, reason: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::new(subject, value, reason) }
    }

    /// Its line without the word `warning`, for a table that says so in a column of its own.
    pub fn unmarked(&self) -> String {
        format!("{} = {} ({})", self.subject, self.value, self.reason)
    }

    pub fn log(&self) {
        if self.is_warning {
            tracing::warn!("{self}");
        } else {
            tracing::info!("{self}");
        }
    }

    /// Logs a decision that is taken while the model loads, and adds it to `report`.
    pub(crate) fn add_to(self, report: &mut Vec<Self>) {
        self.log();
        report.push(self);
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.is_warning { "warning: " } else { "" };
        write!(out, "{mark}{}", self.unmarked())
    }
}
