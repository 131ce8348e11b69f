//! Every transition of the model's lifecycle.
//!
//! ```text
//! WaitingForDriver ─► Finding ─► Loading ─► Ready ─► DrainingToSwitch, DrainingToUnload
//!                      ▲   │      │  ▲        │ idle, fault, low memory  │
//!                      │   ▼      ▼  │        ▼                          │
//!                      Empty ◄────┘  └──── Freeing ◄─────────────────────┘
//!                        ▲                    │
//!                        └────────────────────┘
//! ```
//!
//! The old model is always freed before the next is loaded, so two are never in memory together. The actions are
//! in `lifecycle.rs` and `commands.rs`.

use anyhow::{anyhow, bail};

use super::loading::Obstacle;
use super::machine::Machine;
use super::state::{Command, Event, FreeCause, LoadCause, Reply, State, Vacancy};

impl Machine {
    /// Returns the next state. An error ends the process.
    pub(super) fn transition(&mut self, state: State, event: Event) -> anyhow::Result<State> {
        use Event::{
            DrainDeadline, Drained, DriverNodeMissing, DriverWaitEnded, EngineDied, Found, Freed, GroupBroke,
            LoadProgress, Loaded, Prepared, RequestHeld, SetEffort, Stop, Tick, Warning,
        };
        use State::*;
        Ok(match (state, event) {
            // These events mean the same in every state.
            (_, EngineDied(cause)) => bail!("the engine stopped: {cause}"),
            (_, Stop(reply)) => self.stop(reply),
            (state, SetEffort(effort, reply)) => {
                self.set_effort(effort, reply);
                state
            }
            (state, Warning(kind, text)) => {
                self.warnings.set(kind, text);
                state
            }

            // A stopping daemon drops commands, which fails them. It still gives way when memory runs out.
            (Stopping, Tick { shortage: Some(_) }) => self.end_requests_now(),
            (Stopping, _) => Stopping,

            // A retry may wait for minutes on a rank that hangs, and the command may be the cure for that.
            (Finding(LoadCause::Retry { instead_of }), Event::Command(command, reply)) => {
                self.start_command(Empty(instead_of), command, reply)
            }
            (state, Found(search, _)) if search != self.last_search => state,

            // Otherwise a command starts only in a settled state, and only when the one before it has ended.
            (state, Event::Command(command, reply)) if !state.is_settled() || self.commands.is_busy() => {
                self.commands.postpone(command, reply);
                state
            }
            (state, Event::Command(command, reply)) => self.start_command(state, command, reply),

            // Starting up and loading.
            (WaitingForDriver { .. }, DriverNodeMissing(node)) => {
                WaitingForDriver { missing_node: Some(node) }
            }
            (WaitingForDriver { .. }, DriverWaitEnded) => self.find(LoadCause::Automatic),
            (Finding(cause), Found(_, Ok(model))) => self.load(self.under_current_settings(model), cause),
            (Finding(cause), Found(_, Err(error))) => self.fail_load(cause, error)?,
            (Loading(mut load), LoadProgress(stage)) => {
                load.watch.set_stage(stage);
                Loading(load)
            }
            (Loading(mut load), Tick { shortage }) => {
                load.watch.tick(&load.model.name)?;
                if shortage.is_some() && load.shortage.is_none() {
                    load.shortage = shortage;
                    load.progress.cancel();
                }
                Loading(load)
            }
            (Loading(load), Loaded(Ok(model))) => self.serve(load, *model),
            (Loading(load), Loaded(Err(error))) => {
                let error = error.context(format!("cannot load {}", load.model.name));
                if gptoss_kernels::cuda::has_faulted() {
                    // After a kernel's fault, CUDA works again only in a new process.
                    bail!("{error:#}");
                }
                if let Some(Obstacle::RankLost) = Obstacle::of(&error) {
                    self.failed_loads += 1;
                }
                match load.shortage {
                    Some(before) => self.give_way(load.cause, before, &error)?,
                    None => self.fail_load(load.cause, error)?,
                }
            }

            // Serving. Low memory waits for no request: on a GB10 the host hangs before the OOM killer acts.
            (Ready, Tick { shortage: Some(memory) }) => self.free_for_low_memory(memory),
            (Ready, Tick { .. } | GroupBroke) if self.group_fault().is_some() => self.free_to_regroup(),
            (Ready, Tick { .. }) if self.damage().is_some() => self.free_to_repair()?,
            (Ready, Tick { .. }) if self.close_slot_if_idle() => self.free(FreeCause::Idle),

            // Switching, once the next model has been checked and packed.
            (Ready, Prepared(Ok(next))) if self.can_serve_in_place(&next) => self.serve_in_place(&next),
            (Ready, Prepared(Ok(next))) => self.drain_to_switch(next),
            (Empty(vacancy), Prepared(Ok(next))) => {
                self.load(next, LoadCause::Command { instead_of: vacancy })
            }
            (state @ (Ready | Empty(_)), Prepared(Err(error))) => self.finish_command(Err(error), state),
            (state, Prepared(outcome)) => {
                self.commands.postpone_prepared(outcome);
                state
            }
            (DrainingToSwitch { next, .. }, Drained) => self.free(FreeCause::Switch { next }),
            (DrainingToSwitch { next, .. }, Tick { .. }) if self.damage().is_some() => {
                self.free(FreeCause::Switch { next })
            }
            (DrainingToSwitch { .. }, DrainDeadline) => {
                let cure = "raise service.switch_drain, or end them with `gptoss unload`";
                let error = anyhow!("requests are still running, so nothing was changed; {cure}");
                self.finish_command(Err(error), Ready)
            }
            (DrainingToSwitch { .. }, Tick { shortage: Some(_) }) => {
                let error = anyhow!(
                    "the machine's memory fell below memory.floor, so nothing was changed; free some"
                );
                self.finish_command(Err(error), Ready)
            }

            // Unloading.
            (DrainingToUnload { .. }, Drained | DrainDeadline | Tick { shortage: Some(_) }) => {
                self.free(FreeCause::Unload)
            }
            (DrainingToUnload { .. }, Tick { .. }) if self.damage().is_some() => self.free(FreeCause::Unload),
            (Freeing(FreeCause::Damage | FreeCause::RankLost(_)), Freed) => self.find(LoadCause::Automatic),
            (Freeing(FreeCause::Switch { next }), Freed) => self.load(next, LoadCause::Switch),
            (Freeing(cause @ FreeCause::Idle), Freed) => {
                tracing::info!("{}", cause.reason());
                Empty(Vacancy::Idle)
            }
            (Freeing(cause @ FreeCause::Unload), Freed) => {
                tracing::info!("{}", cause.reason());
                self.finish_command(Ok(()), Empty(Vacancy::Unloaded))
            }
            (Freeing(cause @ FreeCause::LowMemory { before, planned_bytes }), Freed) => {
                self.wait_for_memory(cause.reason(), before, planned_bytes)
            }

            // Coming back without a command.
            (Empty(Vacancy::Idle), RequestHeld) => self.find(LoadCause::Automatic),
            (Empty(vacancy), Tick { .. }) if self.may_retry(&vacancy) => {
                self.find(LoadCause::Retry { instead_of: vacancy })
            }

            // All that is left is a tick on which nothing is due, or a notice that has come too late to matter.
            (state, _) => state,
        })
    }

    /// The transitions that start a command. `state` is settled.
    fn start_command(&mut self, state: State, command: Command, reply: Reply) -> State {
        use State::*;
        self.commands.begin(reply);
        match (state, command) {
            (state, Command::SwitchModel(name)) => {
                self.prepare_selected_model(name);
                state
            }
            (state, Command::Reload) => self.reload(state),
            (Ready, Command::Unload) => self.drain_to_unload(),
            // The weights of a model that is gone already may still be in the page cache.
            (_, Command::Unload) => self.free(FreeCause::Unload),
            (Empty(vacancy), Command::Load) => self.find(LoadCause::Command { instead_of: vacancy }),
            (state, Command::Load) => self.finish_command(Ok(()), state),
        }
    }
}
