//! What the leader and a rank say to each other. No tensor is here but between the leader and its own first rank.

use gptoss_kernels::cuda::{Gpu, LinkSpeed, NcclVersion, UniqueId};
use gptoss_kernels::profile::Profile;
use gptoss_kernels::{
    Attention, Batch, DeviceError, NonFinite, PendingToken, Sample, SampleRequest, Shape, Span, States,
    WeightDtype,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::checkpoint::CheckpointError;
use crate::options::Options;
use crate::packed::{Damage, PackError};
use crate::plan::{Holding, PlanError, PlanSummary};
use crate::source::{LoadError, Opened, Purpose};

/// Changes with any message, and with what the ranks exchange through NCCL.
pub const PROTOCOL: u32 = 1;

/// From the leader, in the order of a load.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Answered with `Digest`.
    Digest,
    /// Answered with `Planned`. It takes no memory yet.
    Plan(Box<Job>),
    /// Packs the share for a later load. Answered with `Done`.
    Pack,
    /// Loads the share, with a KV cache of this many pages. Answered with `Opened`.
    Open {
        pages: usize,
    },
    /// Answered with `Joined`.
    Join(UniqueId),
    Call(Call),
    /// Checks the share's files while the steps go on. It leads to a `Report::Audited`.
    Audit,
}

/// The damage in a rank's files, or why they could not be checked.
pub type Finding = Result<Option<Damage>, String>;

/// The rank's part in one load.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// The leader's. A rank keeps its own machine's values of those that [`super::Post`] has.
    pub options: Options,
    pub purpose: Purpose,
    /// The shape and the context of random weights. `None` stands for the rank's checkpoint.
    pub random: Option<(Shape, usize)>,
    /// That of the leader's checkpoint, if any rank is on another machine.
    pub digest: Option<String>,
    /// What another model will have given back.
    pub freed: Vec<Holding>,
}

/// A method of `Device`. Only those that wait there are answered.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// `pending` is set for a step that runs ahead.
    Forward {
        spans: Vec<OwnedSpan>,
        pending: Option<Vec<PendingToken>>,
    },
    Sample {
        rounds: Vec<Vec<SampleRequest>>,
    },
    Collect,
    Draft {
        spans: Vec<OwnedSpan>,
        states: OwnedStates,
    },
    SampleDrafts(Vec<SampleRequest>),
    CopyPage {
        pool: Attention,
        from: u32,
        to: u32,
    },
    ReadPage {
        pool: Attention,
        page: u32,
    },
    /// Only the first rank gets the contents.
    WritePage {
        pool: Attention,
        page: u32,
        contents: ByteBuf,
    },
    Profile(bool),
    MeasureBandwidth,
    Logits(std::ops::Range<usize>),
    ReplaceDense(WeightDtype),
}

/// From a rank, at any time.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Answer(Answer),
    /// The last thing that a rank says.
    Failed(Fault),
    /// A line of its log.
    Log {
        is_warning: bool,
        text: String,
    },
    /// A new stage of its load, or the last one again while it reads from a disk.
    Stage(String),
    Audited(Finding),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done,
    Digest(String),
    Planned(Box<Planned>),
    /// The first rank gives the id by which the others find it.
    Opened(Box<Opened>, Option<UniqueId>),
    Joined(Joined),
    Sampled(Sampled),
    Page(ByteBuf),
    Bandwidth(f64),
    Logits(Vec<f32>),
}

#[derive(Serialize, Deserialize)]
pub struct Planned {
    pub plan: PlanSummary,
    pub gpu: Gpu,
    pub nccl: NcclVersion,
    /// Of the kernels that this build has for `gpu`.
    pub kernels_digest: String,
}

#[derive(Serialize, Deserialize)]
pub struct Joined {
    pub speed: LinkSpeed,
    /// NCCL's names for the ways by which this rank reaches others.
    pub transports: Vec<String>,
    pub can_run_ahead: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Sampled {
    pub samples: Vec<Result<Sample, NonFinite>>,
    pub bytes_read: u64,
    pub experts_read: u64,
    /// Since the last such answer.
    pub profile: Profile,
}

/// Why a rank cannot go on, in the kinds that the daemon treats differently.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Fault {
    #[error("{sums}\n{cure}")]
    DoesNotFit { sums: String, cure: String },
    #[error("{0}")]
    Setting(String),
    #[error(transparent)]
    Checkpoint(CheckpointError),
    #[error("{0}")]
    Other(String),
}

impl<Error: Into<LoadError>> From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error.into() {
            LoadError::MemoryPlan(PlanError::DoesNotFit { sums, cure }) => Self::DoesNotFit { sums, cure },
            LoadError::MemoryPlan(PlanError::Setting(problem)) => Self::Setting(problem),
            LoadError::Pack(PackError::Checkpoint(error)) => Self::Checkpoint(error),
            error => Self::Other(error.to_string()),
        }
    }
}

impl From<CheckpointError> for Fault {
    fn from(error: CheckpointError) -> Self {
        Self::Checkpoint(error)
    }
}

impl Fault {
    /// The error of a load. What is wrong on another machine can be mended there, so the leader waits for that.
    pub fn into_error(self, rank_name: &str, is_remote: bool) -> LoadError {
        match self {
            Self::DoesNotFit { sums, cure } => {
                PlanError::DoesNotFit { sums: format!("{rank_name}:\n{sums}"), cure }.into()
            }
            Self::Setting(problem) => PlanError::Setting(format!("{rank_name}: {problem}")).into(),
            fault if is_remote => DeviceError::RankLost(format!("{rank_name}: {fault}")).into(),
            Self::Checkpoint(error) => PackError::Checkpoint(error).into(),
            Self::Other(problem) => DeviceError::Failed(format!("{rank_name}: {problem}")).into(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct OwnedSpan {
    position: usize,
    tokens: Vec<u32>,
    outputs: usize,
    full_table: Vec<u32>,
    window_table: Vec<u32>,
}

impl OwnedSpan {
    pub fn all_of(batch: &Batch<'_>) -> Vec<Self> {
        let owned = |span: &Span<'_>| Self {
            position: span.position,
            tokens: span.tokens.to_vec(),
            outputs: span.outputs,
            full_table: span.full_table.to_vec(),
            window_table: span.window_table.to_vec(),
        };
        batch.iter().map(owned).collect()
    }

    pub fn as_span(&self) -> Span<'_> {
        let Self { position, tokens, outputs, full_table, window_table } = self;
        Span { position: *position, tokens, outputs: *outputs, full_table, window_table }
    }
}

#[derive(Serialize, Deserialize)]
pub enum OwnedStates {
    Aux(Vec<u32>),
    Results(Vec<u32>),
}

impl OwnedStates {
    pub fn of(states: States<'_>) -> Self {
        match states {
            States::Aux(rows) => Self::Aux(rows.to_vec()),
            States::Results(rows) => Self::Results(rows.to_vec()),
        }
    }

    pub fn as_states(&self) -> States<'_> {
        match self {
            Self::Aux(rows) => States::Aux(rows),
            Self::Results(rows) => States::Results(rows),
        }
    }
}
