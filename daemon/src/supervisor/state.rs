//! The states and the events of the model's lifecycle, and how each state looks from outside.
//!
//! The lifecycle has two *settled* states, [`State::Ready`] and [`State::Empty`]. Every other state waits for an
//! event that moves it on. Commands start only in a settled state or in place of a retry, and one at a time.

use std::path::PathBuf;
use std::sync::Arc;

use gptoss_engine::harmony::Effort;
use gptoss_engine::progress::{LoadStage, Progress};
use gptoss_engine::units::Size;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::WarningKind;
use super::hangs::LoadWatch;
use super::loading::Loaded;
use super::memory::Memory;
use crate::models::Installed;
use crate::settings::{ModelName, Settings};
use crate::status;

pub const IDLE: &str = "the model was unloaded for want of requests, and the next one loads it";
pub const UNLOADED: &str = "the model was unloaded to free the machine; `gptoss load` brings it back";

pub enum State {
    /// A service has started before the NVIDIA driver. `missing_node` is the device node that it waits for.
    WaitingForDriver {
        missing_node: Option<PathBuf>,
    },
    /// A thread looks for the model to load, and may pull it. From outside, the previous state still shows.
    Finding(LoadCause),
    Loading(Load),
    Ready,
    /// New requests are held, and the running ones may end on the old model until the deadline.
    DrainingToSwitch {
        next: Target,
        deadline: Instant,
    },
    /// New requests are refused, and the running ones may end until the deadline.
    DrainingToUnload {
        deadline: Instant,
    },
    /// A thread shuts the engine down and gives its memory back.
    Freeing(FreeCause),
    Empty(Vacancy),
    /// The process is about to end. No event leaves this state.
    Stopping,
}

/// Why there is no model in memory.
pub enum Vacancy {
    /// It was unloaded for want of requests.
    Idle,
    /// It was unloaded by command.
    Unloaded,
    NoModel(Retry),
    WaitingForMemory(Retry),
    /// A rank of a split model is away, or has refused.
    WaitingForRank(Retry),
}

/// An obstacle to loading that may go away by itself.
pub struct Retry {
    /// The obstacle in words, with its cure.
    pub detail: String,
    pub not_before: Instant,
}

/// An installed model, and the settings to load it under.
pub struct Target {
    pub model: Installed,
    pub settings: Arc<Settings>,
    /// Whether a load would only give what is in memory already, apart from the policy.
    pub is_in_memory: bool,
}

pub struct Load {
    pub model: Installed,
    pub cause: LoadCause,
    pub watch: LoadWatch,
    pub progress: Progress,
    /// The state of the memory when it fell below the floor, for which the load was told to stop.
    pub shortage: Option<Memory>,
}

/// Why a model is being loaded. This decides what a failure leads to.
pub enum LoadCause {
    /// The daemon has started, or a request has woken it. After a failure it waits if the obstacle may go away, and
    /// otherwise ends.
    Automatic,
    /// As `Automatic`, once the wait is over. Until the model is found, a command goes back to the vacancy.
    Retry { instead_of: Vacancy },
    /// A command fills the empty slot. A failure goes back to the same vacancy.
    Command { instead_of: Vacancy },
    /// A command has freed the old model. A failure leads to a `Recovery`.
    Switch,
    /// The old model is being brought back, as if automatically. The command then fails with `switch_error`.
    Recovery { switch_error: anyhow::Error },
}

/// Why the model is being freed. This decides what comes next.
pub enum FreeCause {
    Idle,
    Unload,
    Switch { next: Target },
    Damage,
    RankLost(String),
    LowMemory { before: Memory, planned_bytes: u64 },
}

/// A change to the lifecycle that the owner asks for, over D-Bus or with a signal.
pub enum Command {
    /// `None` returns to the model of the settings.
    SwitchModel(Option<ModelName>),
    Unload,
    Load,
    /// Reads the settings again. After any error the old ones are still in force.
    Reload,
}

pub type Reply = oneshot::Sender<anyhow::Result<()>>;

pub enum Event {
    // These come from a `Supervisor` handle.
    Command(Command, Reply),
    SetEffort(Option<Effort>, Reply),
    Warning(WarningKind, Option<String>),
    Stop(Reply),

    // These come from work that the supervisor has started.
    DriverNodeMissing(PathBuf),
    DriverWaitEnded,
    /// The outcome of the search with this number.
    Found(u64, anyhow::Result<Installed>),
    /// The model for a switch has been checked and packed, while the state machine went on.
    Prepared(anyhow::Result<Target>),
    LoadProgress(LoadStage),
    Loaded(anyhow::Result<Box<Loaded>>),
    Freed,
    EngineDied(String),
    /// The engine has stopped because its group of GPUs broke, which a new group mends.
    GroupBroke,

    // These come from the slot and the clock.
    RequestHeld,
    Drained,
    DrainDeadline,
    /// It is time to sample what gives no notice. `shortage` is set if memory is below the floor.
    Tick {
        shortage: Option<Memory>,
    },
}

impl State {
    pub fn is_settled(&self) -> bool {
        matches!(self, Self::Ready | Self::Empty(_))
    }

    pub fn drain_deadline(&self) -> Option<Instant> {
        match self {
            Self::DrainingToSwitch { deadline, .. } | Self::DrainingToUnload { deadline } => Some(*deadline),
            _ => None,
        }
    }

    /// The public state and its detail, or `None` if the previous ones still show. `model_name` is that of the
    /// last model that was loaded.
    pub fn shown(&self, model_name: &str) -> Option<(status::State, String)> {
        use status::State as Shown;
        Some(match self {
            Self::Finding(_) | Self::Stopping => return None,
            Self::WaitingForDriver { missing_node } => {
                (Shown::Loading, super::nvidia_wait::waiting_for(missing_node.as_ref()?))
            }
            Self::Loading(load) => (Shown::Loading, load.watch.describe(&load.model.name)),
            Self::Ready => (Shown::Ready, format!("serving {model_name}")),
            Self::DrainingToSwitch { next, .. } | Self::Freeing(FreeCause::Switch { next }) => {
                (Shown::Switching, switching_to(next))
            }
            Self::DrainingToUnload { .. }
            | Self::Freeing(FreeCause::Unload)
            | Self::Empty(Vacancy::Unloaded) => (Shown::Unloaded, UNLOADED.into()),
            Self::Freeing(FreeCause::Idle) | Self::Empty(Vacancy::Idle) => (Shown::Idle, IDLE.into()),
            Self::Freeing(cause @ (FreeCause::Damage | FreeCause::RankLost(_))) => {
                (Shown::Loading, cause.reason())
            }
            Self::Freeing(cause @ FreeCause::LowMemory { .. }) => (Shown::Waiting, cause.reason()),
            Self::Empty(Vacancy::WaitingForMemory(retry)) => (Shown::Waiting, retry.detail.clone()),
            Self::Empty(Vacancy::WaitingForRank(retry)) => (Shown::WaitingForRank, retry.detail.clone()),
            Self::Empty(Vacancy::NoModel(retry)) => (Shown::NoModel, retry.detail.clone()),
        })
    }
}

pub fn switching_to(next: &Target) -> String {
    format!("switching to {}, once the running requests end", next.model.name)
}

impl FreeCause {
    /// The error for the requests that are still running.
    pub fn reason(&self) -> String {
        match self {
            Self::Idle => IDLE.into(),
            Self::Unload | Self::Switch { .. } => UNLOADED.into(),
            Self::Damage => "the model's kernel-ready copy was damaged, and is being packed again".into(),
            Self::RankLost(fault) => format!("{fault}; the ranks are started again"),
            Self::LowMemory { before, .. } => format!(
                "the model was unloaded because the {} had only {} of memory available, below the \
                 memory.floor of {}; it is loaded again once there is room",
                before.scope,
                Size(before.available),
                Size(before.floor)
            ),
        }
    }
}
