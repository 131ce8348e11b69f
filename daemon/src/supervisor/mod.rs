//! The supervisor decides which model is in memory, and when.
//!
//! It is one task that runs one state machine. [`state`] defines the states and the events, and [`transitions`]
//! lists every transition in one `match`. The task never waits for slow work: a load, for example, runs on a
//! thread and reports back as an event. So the task is always free to notice a hung device or a lack of memory.
//!
//! The rest of the daemon holds a [`Supervisor`], which sends commands to the task. Requests never talk to it.
//! They see only the [`ModelSlot`], which it fills and empties.

mod audit;
mod commands;
mod hangs;
mod in_place;
mod lifecycle;
mod loading;
mod machine;
mod memory;
mod nvidia_wait;
mod selection;
mod speed;
mod state;
mod stored;
pub mod systemd;
#[cfg(test)]
mod tests;
mod transitions;
pub mod usage;
mod warnings;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use gptoss_engine::disk_cache::Erasure;
use gptoss_engine::harmony::Effort;
use gptoss_engine::known_answers::{self, Examination};
use gptoss_kernels::PAGE_TOKENS;
use tokio::sync::{mpsc, oneshot, watch};

use audit::Audit;
use hangs::LoadHealth;
pub use loading::{BadCheckpoint, LoadModel};
use machine::Machine;
pub use memory::{Memory, check_floor, return_to_system};
pub use nvidia_wait::DRIVER_NODES;
pub use state::Command;
use state::{Event, Reply};
pub use warnings::WarningKind;

use crate::model_slot::ModelSlot;
use crate::models::{Installed, ModelStore};
use crate::settings::{HubModel, Settings, SettingsError};

/// What the supervisor needs from the layers above it.
pub struct Hooks {
    /// Reads the settings again, from the same file and flags.
    pub read_settings: Box<dyn Fn() -> Result<Settings, SettingsError> + Send + Sync>,
    /// Gets the settings that are in force, at the start and after each change.
    pub apply_settings: Box<dyn Fn(&Settings) + Send + Sync>,
    pub load_model: LoadModel,
}

/// What the task publishes after each event, besides the state in the slot.
#[derive(Clone)]
struct Snapshot {
    /// The settings in force, which include the owner's selection of a model and an effort.
    settings: Arc<Settings>,
    /// Whether the first load has ended in a state that the daemon can stay in.
    has_started: bool,
    loaded_folder: Option<PathBuf>,
    /// That of the loaded model.
    audit: Option<Arc<Audit>>,
    load_health: LoadHealth,
}

/// A handle to the supervisor's task. Clones are handles to the same task.
#[derive(Clone)]
pub struct Supervisor {
    pub slot: ModelSlot,
    events: mpsc::UnboundedSender<Event>,
    snapshot: watch::Receiver<Snapshot>,
}

impl Supervisor {
    /// Starts the task, which begins to load the model. The future resolves only with an error that must end the
    /// process.
    pub fn start(
        slot: ModelSlot,
        settings: Settings,
        hooks: Hooks,
    ) -> (Self, impl Future<Output = anyhow::Error>) {
        let (events, inbox) = mpsc::unbounded_channel();
        let machine = Machine::new(slot.clone(), settings, hooks, events.clone());
        let supervisor = Self { slot, events, snapshot: machine.subscribe() };
        let task = tokio::spawn(machine.run(inbox));
        let fatal_error = async {
            task.await
                .unwrap_or_else(|panic| anyhow!("the supervisor ended, which is a bug in gptoss: {panic}"))
        };
        (supervisor, fatal_error)
    }

    /// Returns when the command is done, which can take minutes. It goes on if the caller stops waiting.
    pub async fn execute(&self, command: Command) -> anyhow::Result<()> {
        self.ask(|reply| Event::Command(command, reply)).await
    }

    /// Sets the effort of requests that name none. `None` returns to the effort of the settings.
    pub async fn set_effort(&self, effort: Option<Effort>) -> anyhow::Result<()> {
        self.ask(|reply| Event::SetEffort(effort, reply)).await
    }

    /// Refuses new and held requests, and all further commands. Running requests go on.
    pub async fn stop(&self) -> anyhow::Result<()> {
        self.ask(Event::Stop).await
    }

    async fn ask(&self, event: impl FnOnce(Reply) -> Event) -> anyhow::Result<()> {
        let (reply, outcome) = oneshot::channel();
        // If the task has ended, the event is dropped with `reply` in it, and that shows below.
        let _ = self.events.send(event(reply));
        outcome.await.unwrap_or_else(|_| Err(anyhow!("the daemon is stopping")))
    }

    /// Shows a warning in the status, in place of the last one of its kind. `None` clears it.
    pub fn set_warning(&self, kind: WarningKind, text: Option<String>) {
        // Once the task has ended, nobody reads the status any more.
        let _ = self.events.send(Event::Warning(kind, text));
    }

    /// The settings in force.
    pub fn settings(&self) -> Arc<Settings> {
        self.snapshot.borrow().settings.clone()
    }

    pub fn loaded_folder(&self) -> Option<PathBuf> {
        self.snapshot.borrow().loaded_folder.clone()
    }

    /// Waits until the first load has ended in a state that the daemon can stay in. If the load fails for good,
    /// this never returns, and the process ends.
    pub async fn wait_until_started(&self) {
        let has_started = self.snapshot.clone().wait_for(|snapshot| snapshot.has_started).await.is_ok();
        if !has_started {
            std::future::pending().await
        }
    }

    // The methods below leave the lifecycle as it is, so they do not go through the task.

    /// Erases the prefix cache on disk, evicts the prefixes in memory that no request is using, and returns the tokens
    /// of those.
    pub async fn flush_cache(&self) -> anyhow::Result<u64> {
        let slot = self.slot.clone();
        let flush = move || {
            slot.disk_cache().erase(Erasure::Everything);
            let Some(engine) = slot.engine() else { return Ok(0) };
            Ok((engine.flush_cache()? * PAGE_TOKENS) as u64)
        };
        on_a_thread(flush).await
    }

    /// Runs the known answers again, and the tasks for gpt-oss.
    pub async fn check_model(&self) -> anyhow::Result<Examination> {
        let engine = self.slot.engine().context("no model is loaded; `gptoss status` says why")?;
        on_a_thread(move || Ok(known_answers::examine(&engine)?)).await
    }

    /// Checks the loaded model's kernel-ready copy against its digests. The task packs a damaged one again.
    pub async fn check_copy(&self) -> anyhow::Result<()> {
        let audit =
            self.snapshot.borrow().audit.clone().context("no model is loaded; `gptoss status` says why")?;
        on_a_thread(move || audit.check()).await
    }

    /// Fetches a model, and shows the progress in the status. A daemon that has no model then finds it by itself.
    pub async fn pull(&self, model: HubModel) -> anyhow::Result<Installed> {
        let store = ModelStore::new(&self.settings())?;
        let slot = self.slot.clone();
        let name = model.to_string();
        let show = move |progress: &str| slot.observed().download = Some(format!("{name}: {progress}"));
        show("starting");
        let outcome = on_a_thread(move || store.reporting_to(show).pull(&model)).await;
        self.slot.observed().download = None;
        outcome
    }
}

/// Runs blocking work. A panic in it becomes an error.
async fn on_a_thread<Done: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<Done> + Send + 'static,
) -> anyhow::Result<Done> {
    tokio::task::spawn_blocking(work).await.context("this is a bug in gptoss")?
}
