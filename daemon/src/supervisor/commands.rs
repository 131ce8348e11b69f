//! The owner's commands: the queue in which they take turns, and what each does to the settings.
//!
//! A command changes the settings only once the lifecycle has done its part. So after any failure the old
//! settings are still in force.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Context;
use gptoss_engine::harmony::Effort;
use gptoss_engine::options::Options;
use tokio::time::Instant;

use super::in_place::{self, InMemory};
use super::machine::Machine;
use super::state::{Command, Event, Reply, State, Target, Vacancy};
use super::{WarningKind, loading};
use crate::logging;
use crate::models::{self, Installed};
use crate::settings::{ModelName, Settings};

#[derive(Default)]
pub struct CommandQueue {
    running: Option<RunningCommand>,
    /// The model that the running command has prepared, if it was done while the state was not settled.
    prepared: Option<anyhow::Result<Target>>,
    waiting: VecDeque<(Command, Reply)>,
}

struct RunningCommand {
    reply: Reply,
    commit: Commit,
    /// This is set once the lifecycle has done its part.
    outcome: Option<anyhow::Result<()>>,
}

/// What is left to do when the lifecycle has done its part of a command.
enum Commit {
    Nothing,
    SelectModel(Option<ModelName>),
    /// Holds the settings that were read, or `None` if they could not be read.
    Reload(Option<Box<Settings>>),
}

impl CommandQueue {
    pub fn is_busy(&self) -> bool {
        self.running.is_some()
    }

    pub fn begin(&mut self, reply: Reply) {
        self.running = Some(RunningCommand { reply, commit: Commit::Nothing, outcome: None });
    }

    pub fn postpone(&mut self, command: Command, reply: Reply) {
        self.waiting.push_back((command, reply));
    }

    pub fn postpone_prepared(&mut self, outcome: anyhow::Result<Target>) {
        self.prepared = Some(outcome);
    }

    /// The next postponed event that a settled state can take.
    pub fn take_postponed(&mut self) -> Option<Event> {
        if self.is_busy() {
            return self.prepared.take().map(Event::Prepared);
        }
        let (command, reply) = self.waiting.pop_front()?;
        Some(Event::Command(command, reply))
    }

    /// Drops the reply of every command, which tells its caller that the daemon is stopping.
    pub fn abandon_all(&mut self) {
        *self = Self::default();
    }

    fn running_mut(&mut self) -> &mut RunningCommand {
        self.running.as_mut().expect("only a running command leads to this transition")
    }
}

impl Machine {
    /// Records the outcome of the running command, and passes `next_state` through.
    pub(super) fn finish_command(&mut self, outcome: anyhow::Result<()>, next_state: State) -> State {
        self.commands.running_mut().outcome = Some(outcome);
        next_state
    }

    /// If the running command has an outcome, this commits the command's change and answers its caller.
    pub(super) fn reply_to_finished_command(&mut self) {
        let finished = self.commands.running.take_if(|command| command.outcome.is_some());
        let Some(RunningCommand { reply, commit, outcome: Some(outcome) }) = finished else { return };
        let outcome = match commit {
            Commit::Nothing => outcome,
            Commit::SelectModel(name) => outcome.and_then(|()| self.commit_model(name)),
            Commit::Reload(written) => self.commit_reload(written, outcome),
        };
        // The caller may have stopped waiting.
        let _ = reply.send(outcome);
    }

    /// This needs no turn in the queue, because it does not touch the model.
    pub(super) fn set_effort(&mut self, effort: Option<Effort>, reply: Reply) {
        let saved = self.selection.select_effort(effort, &self.written_settings);
        self.put_settings_in_force();
        let _ = reply.send(saved.context("the effort is set, but a restart will forget it"));
    }

    /// Starts a switch to the model `name`, or with `None` to the model of the settings.
    pub(super) fn prepare_selected_model(&mut self, name: Option<ModelName>) {
        let mut settings = Settings::clone(&self.settings);
        settings.model.name = name.clone().or_else(|| self.written_settings.model.name.clone());
        self.commands.running_mut().commit = Commit::SelectModel(name);
        self.prepare(settings, None);
    }

    fn commit_model(&mut self, name: Option<ModelName>) -> anyhow::Result<()> {
        let saved = self.selection.select_model(name, &self.written_settings);
        self.put_settings_in_force();
        saved.context("the model is serving, but a restart will forget it")
    }

    /// Checks and packs `model`, or else the one that `settings` mean. The state stays as it is meanwhile, so the
    /// old model goes on serving.
    fn prepare(&mut self, settings: Settings, model: Option<Installed>) {
        let freed = self.slot.engine().map(|engine| engine.holdings().to_vec()).unwrap_or_default();
        let in_memory = self.in_memory();
        let work = move || {
            let model = loading::prepare(model, &settings, &freed)?;
            let is_in_memory = match in_memory {
                Some(in_memory) => {
                    in_memory.would_be_loaded_by(&model, &models::engine_options(&settings)?)?
                }
                None => false,
            };
            Ok(Target { model, settings: Arc::new(settings), is_in_memory })
        };
        self.spawn_work(work, Event::Prepared);
    }

    fn in_memory(&self) -> Option<InMemory> {
        Some(InMemory::new(self.model.as_ref()?, &self.residence.as_ref()?.options, &self.slot.engine()?))
    }

    /// A policy that needs a larger workspace is no reason to hold anyone up. So it leads to a load only while
    /// nobody uses the model.
    pub(super) fn can_serve_in_place(&self, next: &Target) -> bool {
        let Ok(options) = next.settings.engine_options(None) else { return false };
        next.is_in_memory && (self.has_room_for_policy(&options) || self.slot.is_in_use())
    }

    /// The command's commit then applies the policy.
    pub(super) fn serve_in_place(&mut self, next: &Target) -> State {
        if let (Some(residence), Ok(options)) = (&mut self.residence, models::engine_options(&next.settings))
        {
            residence.options = Options { policy: residence.options.policy, ..options };
        }
        self.finish_command(Ok(()), State::Ready)
    }

    /// Whether the policy of `next` needs no more memory than is planned now.
    fn has_room_for_policy(&self, next: &Options) -> bool {
        match (self.slot.engine(), self.settings.engine_options(None)) {
            (Some(engine), _) => engine.check_policy(&next.policy).is_ok(),
            (None, Ok(Options { policy, .. })) => {
                next.policy.running <= policy.running && next.policy.chunk == policy.chunk
            }
            (None, Err(_)) => false,
        }
    }

    /// Starts a reload. It touches the model only if the new settings do.
    pub(super) fn reload(&mut self, mut state: State) -> State {
        self.commands.running_mut().commit = Commit::Reload(None);
        let reload = match self.read_new_settings() {
            Ok(reload) => reload,
            Err(error) => return self.finish_command(Err(error), state),
        };
        self.commands.running_mut().commit = Commit::Reload(Some(Box::new(reload.written)));

        let has_model_to_replace = matches!(state, State::Ready | State::Empty(Vacancy::Idle));
        if reload.impact != Impact::None && has_model_to_replace {
            let same_model = if reload.impact == Impact::OtherModel { None } else { self.model.clone() };
            self.prepare(reload.in_force, same_model);
            return state;
        }
        if reload.impact == Impact::OtherModel {
            self.model = None;
        }
        if reload.impact != Impact::None {
            // The new settings may take less memory than the old ones gave back.
            self.yielded_bytes = None;
        }
        if let State::Empty(
            Vacancy::NoModel(retry) | Vacancy::WaitingForMemory(retry) | Vacancy::WaitingForRank(retry),
        ) = &mut state
        {
            self.failed_loads = 0;
            retry.not_before = Instant::now();
        }
        self.finish_command(Ok(()), state)
    }

    fn read_new_settings(&self) -> anyhow::Result<NewSettings> {
        let written = (self.hooks.read_settings)()?;
        let in_force = self.selection.laid_over(written.clone());
        let old = &self.settings;
        if in_force.model.name != old.model.name || in_force.model.folder != old.model.folder {
            return Ok(NewSettings { written, in_force, impact: Impact::OtherModel });
        }
        let next = models::engine_options(&in_force)?;
        let current = match &self.residence {
            Some(residence) => residence.options.clone(),
            None => models::engine_options(old)?,
        };
        let is_in_place =
            in_place::differs_only_in_policy(&current, &next) && self.has_room_for_policy(&next);
        let impact = if is_in_place { Impact::None } else { Impact::EngineOptions };
        Ok(NewSettings { written, in_force, impact })
    }

    fn commit_reload(
        &mut self,
        written: Option<Box<Settings>>,
        outcome: anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let outcome = match (written, outcome) {
            (Some(written), Ok(())) => {
                self.adopt_settings(*written);
                Ok(())
            }
            (Some(written), Err(error)) => Err(written.with_origins(loading::classify(error))),
            (None, outcome) => outcome,
        };
        let outcome = outcome.context("the old settings stay in force");
        // A warning is logged only when it appears, so clear the last one to have every failure logged.
        self.warnings.set(WarningKind::ReloadFailed, None);
        if let Err(error) = &outcome {
            self.warnings.set(WarningKind::ReloadFailed, Some(format!("a reload failed: {error:#}")));
        }
        outcome
    }

    fn adopt_settings(&mut self, written: Settings) {
        let unapplied = self.initial_settings.changes_needing_restart(&written).join(", ");
        let warning = (!unapplied.is_empty()).then(|| format!("a change to {unapplied} needs a restart"));
        self.warnings.set(WarningKind::RestartNeeded, warning);
        logging::set_level(&written);
        self.selection.drop_lapsed(&written);
        self.written_settings = written;
        self.put_settings_in_force();
        tracing::info!("reloaded the settings");
    }
}

struct NewSettings {
    written: Settings,
    /// `written` with the owner's selection laid over it.
    in_force: Settings,
    impact: Impact,
}

/// What new settings mean for the model.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Impact {
    /// At most the policy changes, which the commit applies in place.
    None,
    /// The same model must be planned again, and loaded anew if that gives another result.
    EngineOptions,
    OtherModel,
}
