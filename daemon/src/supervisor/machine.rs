//! The supervisor's task: the data that it owns, and the loop that feeds events to the state machine.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::commands::CommandQueue;
use super::hangs::{LoadHealth, StepWatch};
use super::loading::Residence;
use super::selection::Selection;
use super::speed::Speedometer;
use super::state::{Event, State, Vacancy};
use super::warnings::Warnings;
use super::{Hooks, Snapshot, WarningKind, in_place, memory, on_a_thread};
use crate::model_slot::ModelSlot;
use crate::models::{InUse, Installed};
use crate::settings::Settings;

/// How often to sample what gives no notice of a change: available memory, and the engine's counters.
pub const TICK: Duration = Duration::from_millis(200);

/// Everything that outlasts a single state. Only the supervisor's task touches it, so it needs no lock.
pub struct Machine {
    pub slot: ModelSlot,
    pub hooks: Hooks,
    /// The settings at the start of the process. Those that need a restart still have these values.
    pub initial_settings: Settings,
    /// The settings as they were last read.
    pub written_settings: Settings,
    pub selection: Selection,
    /// The settings in force: `written_settings` with `selection` laid over them.
    pub settings: Arc<Settings>,
    /// The model that is loaded, or that a load would bring back.
    pub model: Option<Installed>,
    /// This is set while `model` is in memory.
    pub residence: Option<Residence>,
    /// Keeps `gptoss rm` from a model that was unloaded for want of requests, since the next one needs it.
    pub idle_locks: Option<InUse>,
    /// The memory that an unload for low memory gave back. The model returns only when this much is spare.
    pub yielded_bytes: Option<u64>,
    /// Whether the first load has ended in a settled state.
    pub has_started: bool,
    /// The kernel-ready files that were packed again for their damage, and have not passed a check since.
    pub repaired_files: Vec<PathBuf>,
    /// The loads that a rank has failed since one last served, or since a reload.
    pub failed_loads: u32,
    /// The number of the latest search for a model. An earlier one has been abandoned, and may still end.
    pub last_search: u64,
    pub last_activity: Activity,
    pub commands: CommandQueue,
    pub warnings: Warnings,
    /// Work on other threads reports back through this.
    pub events: mpsc::UnboundedSender<Event>,
    speedometer: Speedometer,
    step_watch: StepWatch,
    snapshot: watch::Sender<Snapshot>,
}

/// When the model last had work.
pub struct Activity {
    pub time: Instant,
    /// The engine's count of requests at that time. It shows a request that came and went between two ticks.
    total_requests: u64,
}

impl Machine {
    pub fn new(
        slot: ModelSlot,
        written_settings: Settings,
        hooks: Hooks,
        events: mpsc::UnboundedSender<Event>,
    ) -> Self {
        let selection = Selection::recall(&written_settings);
        let settings = Arc::new(written_settings.clone());
        let snapshot = Snapshot {
            settings: settings.clone(),
            has_started: false,
            loaded_folder: None,
            audit: None,
            load_health: LoadHealth::NotLoading,
        };
        let mut machine = Self {
            warnings: Warnings::new(slot.clone()),
            slot,
            hooks,
            initial_settings: written_settings.clone(),
            written_settings,
            selection,
            settings,
            model: None,
            residence: None,
            idle_locks: None,
            yielded_bytes: None,
            has_started: false,
            repaired_files: Vec::new(),
            failed_loads: 0,
            last_search: 0,
            last_activity: Activity { time: Instant::now(), total_requests: 0 },
            commands: CommandQueue::default(),
            events,
            speedometer: Speedometer::default(),
            step_watch: StepWatch::default(),
            snapshot: watch::Sender::new(snapshot),
        };
        machine.put_settings_in_force();
        machine
    }

    pub fn subscribe(&self) -> watch::Receiver<Snapshot> {
        self.snapshot.subscribe()
    }

    /// Runs until an error must end the process.
    pub async fn run(mut self, inbox: mpsc::UnboundedReceiver<Event>) -> anyhow::Error {
        let Err(error) = self.event_loop(inbox).await;
        error
    }

    async fn event_loop(&mut self, mut inbox: mpsc::UnboundedReceiver<Event>) -> anyhow::Result<Infallible> {
        let mut ticks = tokio::time::interval(TICK);
        // Hangs are timed by counting ticks, so a process that was paused must not get all missed ones at once.
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut state = self.first_state();
        loop {
            self.publish(&state);
            // The reply comes after publishing, so that the caller finds the new state in the status.
            self.reply_to_finished_command();
            let event = self.next_event(&state, &mut inbox, &mut ticks).await;
            if let Event::Tick { .. } = event {
                self.sample_engine(&state)?;
            }
            state = self.transition(state, event)?;
        }
    }

    async fn next_event(
        &mut self,
        state: &State,
        inbox: &mut mpsc::UnboundedReceiver<Event>,
        ticks: &mut Interval,
    ) -> Event {
        if state.is_settled()
            && let Some(event) = self.commands.take_postponed()
        {
            return event;
        }
        let is_idle = matches!(state, State::Empty(Vacancy::Idle));
        let drain = async {
            let deadline = state.drain_deadline()?;
            let outcome = tokio::time::timeout_at(deadline, self.slot.wait_until_unused()).await;
            Some(if outcome.is_ok() { Event::Drained } else { Event::DrainDeadline })
        };
        tokio::select! {
            Some(event) = inbox.recv() => event,
            Some(event) = drain => event,
            () = self.slot.wait_for_held_request(), if is_idle => Event::RequestHeld,
            _ = ticks.tick() => Event::Tick { shortage: memory::shortage(&self.settings) },
        }
    }

    /// Reads the engine's counters, in every state. Returns an error if a step has hung.
    fn sample_engine(&mut self, state: &State) -> anyhow::Result<()> {
        let engine = self.slot.engine();
        self.step_watch.tick(engine.as_ref(), self.settings.service.longest_step.0)?;

        let model_name = self.model.as_ref().map_or("", |model| &model.name);
        let speed = self.speedometer.sample(engine.as_ref(), model_name, &self.settings, &mut self.warnings);
        self.slot.observed().speed = speed;

        let stats = engine.map(|engine| engine.stats()).unwrap_or_default();
        let total_requests = stats.totals.requests;
        let had_work =
            stats.running + stats.waiting > 0 || total_requests != self.last_activity.total_requests;
        if had_work || !matches!(state, State::Ready) {
            self.last_activity = Activity { time: Instant::now(), total_requests };
        }
        Ok(())
    }

    /// Shows `state` to requests, through the slot, and to the holders of a `Supervisor`.
    pub fn publish(&mut self, state: &State) {
        let model_name = self.model.as_ref().map_or("", |model| &model.name);
        if let Some((shown, detail)) = state.shown(model_name) {
            self.slot.set_state(shown, detail);
        }
        self.has_started |= state.is_settled();
        let loaded_model = self.slot.engine().and(self.model.as_ref());
        self.snapshot.send_modify(|snapshot| {
            snapshot.has_started = self.has_started;
            snapshot.loaded_folder = loaded_model.map(|model| model.folder.clone());
            snapshot.audit = self.residence.as_ref().map(|residence| residence.auditor.0.clone());
            snapshot.load_health = match state {
                State::WaitingForDriver { .. } => LoadHealth::Alive,
                State::Loading(load) => load.watch.health(),
                _ => LoadHealth::NotLoading,
            };
        });
    }

    /// Call this after a change to `written_settings` or to `selection`.
    pub fn put_settings_in_force(&mut self) {
        self.settings = Arc::new(self.selection.laid_over(self.written_settings.clone()));
        self.slot.set_default_effort(self.settings.model.effort);
        // Without a cache folder no model loads, and the load says why.
        if let Ok(options) = self.settings.disk_options() {
            self.slot.disk_cache().configure(options);
        }
        (self.hooks.apply_settings)(&self.settings);
        self.snapshot.send_modify(|snapshot| snapshot.settings = self.settings.clone());
        // The draft model has no bearing on the policy, so it is not looked up.
        if let (Some(engine), Some(residence), Ok(options)) =
            (self.slot.engine(), &self.residence, self.settings.engine_options(None))
        {
            let warning = in_place::apply_policy(&engine, options.policy, residence.options.policy);
            self.warnings.set(WarningKind::LoadNeeded, warning);
        }
    }

    /// Runs blocking `work` on a thread. Its outcome comes back as the event that `to_event` makes of it.
    pub fn spawn_work<Done: Send + 'static>(
        &self,
        work: impl FnOnce() -> anyhow::Result<Done> + Send + 'static,
        to_event: impl FnOnce(anyhow::Result<Done>) -> Event + Send + 'static,
    ) {
        let events = self.events.clone();
        tokio::spawn(async move {
            // This fails only if the task has ended, and then the process is ending too.
            let _ = events.send(to_event(on_a_thread(work).await));
        });
    }
}
