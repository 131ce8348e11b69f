//! The actions that load and free the model. Most start work on a thread, and return the state that waits for it.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use gptoss_engine::packed::Damage;
use gptoss_engine::progress::Progress;
use tokio::time::Instant;

use super::hangs::LoadWatch;
use super::loading::{self, GaveWay, Loaded, Obstacle};
use super::machine::Machine;
use super::memory::{self, BelowFloor, Memory};
use super::state::{self, Event, FreeCause, Load, LoadCause, Reply, Retry, State, Target, Vacancy};
use super::{WarningKind, nvidia_wait};
use crate::model_slot::STOPPING;
use crate::models::{self, Installed, Missing};
use crate::status;

const RETRY_WITHOUT_MODEL: Duration = Duration::from_secs(1);
const RETRY_WITHOUT_MEMORY: Duration = Duration::from_secs(5);
const RETRY_WITHOUT_RANK: Duration = Duration::from_secs(5);
/// A load reads the whole model, so each further one that a rank fails doubles the wait, this many times.
const MAX_DOUBLINGS: u32 = 5;

impl Machine {
    pub(super) fn first_state(&mut self) -> State {
        if !nvidia_wait::may_be_late(&self.settings) {
            return self.find(LoadCause::Automatic);
        }
        tokio::spawn(nvidia_wait::wait(self.settings.service.driver_wait.0, self.events.clone()));
        State::WaitingForDriver { missing_node: None }
    }

    /// Looks for the model to load: the last one if it is still there, or else the one that the settings mean.
    pub(super) fn find(&mut self, cause: LoadCause) -> State {
        let settings = self.settings.clone();
        let last_model = self.model.clone();
        // Nobody watches a service, so it never starts a download of many gigabytes by itself.
        let is_watched = !settings.environment.is_service() && !self.has_started;
        let missing = if is_watched { Missing::Pull } else { Missing::Refuse };
        let was_waiting =
            matches!(self.slot.state().0, status::State::Waiting | status::State::WaitingForRank);
        let work = move || {
            let model = match last_model {
                Some(model) if model.folder.exists() => model,
                _ => models::select(&settings, missing)?,
            };
            memory::check_floor(&settings)?;
            if was_waiting {
                // A load that is bound to fail would hold requests and fill the log at every retry.
                loading::check_fit(&model, &settings, &[])?;
            }
            Ok(model)
        };
        self.last_search += 1;
        let search = self.last_search;
        self.spawn_work(work, move |outcome| Event::Found(search, outcome));
        State::Finding(cause)
    }

    pub(super) fn under_current_settings(&self, model: Installed) -> Target {
        Target { model, settings: self.settings.clone(), is_in_memory: false }
    }

    pub(super) fn load(&mut self, Target { model, settings, .. }: Target, cause: LoadCause) -> State {
        tracing::info!("loading {model}");
        let events = self.events.clone();
        let progress = Progress::new(move |stage| drop(events.send(Event::LoadProgress(stage.clone()))));
        let load = Load {
            model: model.clone(),
            cause,
            watch: LoadWatch::new(&settings),
            progress: progress.clone(),
            shortage: None,
        };
        let load_model = self.hooks.load_model;
        let disk_cache = self.slot.disk_cache().clone();
        self.spawn_work(
            move || loading::load(model, &settings, load_model, &disk_cache, progress).map(Box::new),
            Event::Loaded,
        );
        State::Loading(load)
    }

    /// Puts a model that has loaded into the slot, which releases the held requests.
    pub(super) fn serve(&mut self, load: Load, Loaded { model, residence }: Loaded) -> State {
        self.residence = Some(residence);
        self.idle_locks = None;
        let events = self.events.clone();
        let group = model.engine.group().cloned();
        model.engine.on_stop(move |cause| {
            let has_lost_a_rank = group.is_some_and(|group| group.fault().is_some());
            drop(events.send(if has_lost_a_rank { Event::GroupBroke } else { Event::EngineDied(cause) }));
        });
        self.slot.set_ready(model);
        tracing::info!("ready: serving {} on {}/v1", load.model.name, self.slot.observed().url);
        self.model = Some(load.model);
        self.yielded_bytes = None;
        self.failed_loads = 0;
        self.last_activity.time = Instant::now();
        match load.cause {
            LoadCause::Automatic | LoadCause::Retry { .. } => State::Ready,
            LoadCause::Command { .. } | LoadCause::Switch => self.finish_command(Ok(()), State::Ready),
            LoadCause::Recovery { switch_error } => self.finish_failed_switch(switch_error, State::Ready),
        }
    }

    /// Handles a load that was stopped because memory fell below the floor.
    pub(super) fn give_way(
        &mut self,
        cause: LoadCause,
        before: Memory,
        error: &anyhow::Error,
    ) -> anyhow::Result<State> {
        // If it was the load that took the memory, another try would end in the same way until more is spare.
        let planned_bytes = error.downcast_ref().map_or(0, |gave_way: &GaveWay| gave_way.planned_bytes);
        self.note_yield(before, planned_bytes);
        self.fail_load(cause, BelowFloor(before).into())
    }

    /// Handles a model that was not found or did not load. Returns an error if the process must end.
    pub(super) fn fail_load(&mut self, cause: LoadCause, error: anyhow::Error) -> anyhow::Result<State> {
        self.idle_locks = None;
        Ok(match cause {
            LoadCause::Automatic | LoadCause::Retry { .. } => self.wait_out(error)?,
            LoadCause::Command { instead_of } => {
                tracing::error!("{error:#}");
                self.finish_command(Err(error), State::Empty(instead_of))
            }
            LoadCause::Switch => {
                tracing::error!("{error:#}");
                self.find(LoadCause::Recovery { switch_error: error })
            }
            LoadCause::Recovery { switch_error } => {
                let waiting = self.wait_out(error)?;
                self.finish_failed_switch(switch_error, waiting)
            }
        })
    }

    /// Fails the switch, and tells its caller what state the daemon has been left in.
    fn finish_failed_switch(&mut self, error: anyhow::Error, state: State) -> State {
        self.publish(&state);
        let (_, detail) = self.slot.state();
        self.finish_command(Err(anyhow!("{error:#}\nThe daemon is now {detail}")), state)
    }

    /// Schedules a retry if `error` may go away by itself. Otherwise it returns the error, to end the process.
    fn wait_out(&mut self, error: anyhow::Error) -> anyhow::Result<State> {
        let is_below_floor = error.is::<BelowFloor>();
        if is_below_floor {
            // This makes the retry wait for a margin above the floor.
            self.yielded_bytes.get_or_insert(0);
        }
        // Someone who has just started the daemon at a terminal would rather have the prompt back, unless only
        // other programs stand in the way.
        let may_wait = self.has_started || self.settings.environment.is_service() || is_below_floor;
        let obstacle = match Obstacle::of(&error) {
            Some(obstacle) if may_wait => obstacle,
            _ => return Err(loading::classify(error)),
        };
        let mut detail = format!("{error:#}");
        if self.settings.model.name != self.written_settings.model.name {
            detail +=
                "\nIt was chosen with `gptoss use`; `gptoss use auto` returns to the model of the settings";
        }
        let state = State::Empty(match obstacle {
            Obstacle::NoModel => {
                Vacancy::NoModel(Retry { detail, not_before: Instant::now() + RETRY_WITHOUT_MODEL })
            }
            Obstacle::NoMemory => Vacancy::WaitingForMemory(Retry {
                detail: format!("waiting for memory: {detail}"),
                not_before: Instant::now() + RETRY_WITHOUT_MEMORY,
            }),
            Obstacle::RankLost => {
                let doublings = self.failed_loads.saturating_sub(1).min(MAX_DOUBLINGS);
                let not_before = Instant::now() + RETRY_WITHOUT_RANK * 2u32.pow(doublings);
                Vacancy::WaitingForRank(Retry { detail, not_before })
            }
        });
        // Only the first failure is logged. A retry that fails again leaves the public state as it was.
        if let Some((shown, detail)) = state.shown("")
            && shown != self.slot.state().0
        {
            tracing::warn!("{detail}");
        }
        Ok(state)
    }

    pub(super) fn may_retry(&self, vacancy: &Vacancy) -> bool {
        let (Vacancy::NoModel(retry) | Vacancy::WaitingForMemory(retry) | Vacancy::WaitingForRank(retry)) =
            vacancy
        else {
            return false;
        };
        let has_room = |bytes| Memory::now(&self.settings).iter().all(|memory| memory.has_room_for(bytes));
        let is_due = retry.not_before <= Instant::now() && !self.commands.is_busy();
        is_due && self.yielded_bytes.is_none_or(has_room)
    }

    pub(super) fn drain_to_switch(&mut self, next: Target) -> State {
        tracing::info!("{}", state::switching_to(&next));
        let deadline = Instant::now() + next.settings.service.switch_drain.0;
        State::DrainingToSwitch { next, deadline }
    }

    pub(super) fn drain_to_unload(&mut self) -> State {
        State::DrainingToUnload { deadline: Instant::now() + self.settings.service.drain.0 }
    }

    /// If the model has had no work for `model.idle_unload`, this closes the slot to requests and returns true.
    pub(super) fn close_slot_if_idle(&self) -> bool {
        let limit = self.settings.model.idle_unload.0;
        let is_due = !limit.is_zero() && self.last_activity.time.elapsed() >= limit;
        is_due && self.slot.set_state_if_unused(status::State::Idle, state::IDLE)
    }

    pub(super) fn free_for_low_memory(&mut self, before: Memory) -> State {
        let planned_bytes = self.slot.status().memory.total;
        self.free(FreeCause::LowMemory { before, planned_bytes })
    }

    /// What is wrong with the loaded model's kernel-ready copy, if a check has found anything.
    pub(super) fn damage(&self) -> Option<&Damage> {
        self.residence.as_ref()?.auditor.0.damage()
    }

    /// Frees a model whose damaged file has been removed, so that its next load packs that file again.
    pub(super) fn free_to_repair(&mut self) -> anyhow::Result<State> {
        if self.residence.as_ref().is_some_and(|residence| residence.auditor.0.has_passed()) {
            self.repaired_files.clear();
        }
        let damage = self.damage().expect("only damage leads to this transition");
        ensure!(
            !self.repaired_files.contains(&damage.path),
            "{damage}, although it was just packed again; check the disk and the memory"
        );
        tracing::error!("{damage}; it is packed again, and the answers since the load may have been wrong");
        self.repaired_files.push(damage.path.clone());
        Ok(self.free(FreeCause::Damage))
    }

    /// Why the loaded model's group of GPUs has broken, if it has.
    pub(super) fn group_fault(&self) -> Option<String> {
        Some(self.slot.engine()?.group_fault()?.to_owned())
    }

    /// Ends the ranks that are left, so that the next load forms the group again.
    pub(super) fn free_to_regroup(&mut self) -> State {
        let cause = FreeCause::RankLost(self.group_fault().unwrap_or_default());
        tracing::error!("{}", cause.reason());
        self.free(cause)
    }

    /// Fails the requests that are still running, and frees the model.
    pub(super) fn free(&mut self, cause: FreeCause) -> State {
        let reason = cause.reason();
        let next = if let FreeCause::Switch { next } = &cause { Some(next.model.clone()) } else { None };
        // A model that is only loaded again, under other settings, loads faster from the page cache.
        let keeps_page_cache = matches!(cause, FreeCause::RankLost(_))
            || next.as_ref().is_some_and(|next| self.is_last_model(next));
        let is_idle = matches!(cause, FreeCause::Idle);
        // A machine that is short of memory cannot wait, and writing would take yet more. What damaged weights
        // have computed is not worth saving, and a broken group cannot give its pages.
        let is_urgent = matches!(cause, FreeCause::LowMemory { .. })
            || self.damage().is_some()
            || self.group_fault().is_some();
        let save_time = if is_urgent { Duration::ZERO } else { self.settings.cache.save_time.0 };
        if !matches!(cause, FreeCause::Damage) {
            self.repaired_files.clear();
        }
        let state = State::Freeing(cause);
        // The slot must stop handing out the model before its engine shuts down.
        self.publish(&state);

        self.warnings.set(WarningKind::LoadNeeded, None);
        let mut locks = self.residence.take().map(|residence| residence.in_use);
        self.idle_locks = locks.take_if(|_| is_idle);
        let slot = self.slot.clone();
        let model = self.model.clone();
        let settings = self.settings.clone();
        let work = move || {
            slot.shut_down_model(&reason, save_time);
            drop(locks);
            if !keeps_page_cache {
                memory::return_to_system(model.as_ref(), next.as_ref(), &settings);
            }
            Ok(())
        };
        self.spawn_work(work, |_| Event::Freed);
        state
    }

    pub(super) fn wait_for_memory(&mut self, reason: String, before: Memory, planned_bytes: u64) -> State {
        tracing::error!("{reason}");
        self.note_yield(before, planned_bytes);
        State::Empty(Vacancy::WaitingForMemory(Retry { detail: reason, not_before: Instant::now() }))
    }

    /// Notes how much memory the model gave back, so that it returns only when that much is spare.
    fn note_yield(&mut self, before: Memory, planned_bytes: u64) {
        let now = Memory::now(&self.settings).into_iter().find(|memory| memory.scope == before.scope);
        let available_now = now.map_or(0, |memory| memory.available);
        self.yielded_bytes = Some(memory::given_back(before.available, available_now, planned_bytes));
    }

    fn is_last_model(&self, model: &Installed) -> bool {
        self.model.as_ref().is_some_and(|last| last.folder == model.folder)
    }

    pub(super) fn stop(&mut self, reply: Reply) -> State {
        self.slot.set_stopping();
        self.commands.abandon_all();
        // The caller may have stopped waiting.
        let _ = reply.send(Ok(()));
        State::Stopping
    }

    /// Cuts a stop's drain short.
    pub(super) fn end_requests_now(&mut self) -> State {
        let slot = self.slot.clone();
        tokio::task::spawn_blocking(move || slot.shut_down_model(STOPPING, Duration::ZERO));
        State::Stopping
    }
}
