//! Detects a load or a step of the model that has hung, as on a GPU that no longer answers.
//!
//! Time is counted in the supervisor's ticks and not read from a clock. A process that was paused gets no ticks,
//! so the pause is not held against it.

use std::time::{Duration, Instant};

use anyhow::ensure;
use gptoss_engine::Engine;
use gptoss_engine::options::Options;
use gptoss_engine::progress::{LoadStage, disk_bytes_read};

use super::machine::TICK;
use crate::settings::Settings;

/// After this long without a sign of life, systemd is no longer asked to wait for a load.
const MAX_SILENCE_FOR_SYSTEMD: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoadHealth {
    NotLoading,
    Alive,
    Silent,
}

/// Watches one load for signs of life. A sign is a new stage, or a read from a disk.
pub struct LoadWatch {
    stage: Option<LoadStage>,
    disk_bytes_read: Option<u64>,
    silence: Duration,
    /// Silence for up to this long is to be expected.
    allowance: Duration,
    /// `service.longest_step`. Zero is no limit.
    limit: Duration,
    limit_for_systemd: Duration,
}

impl LoadWatch {
    pub fn new(settings: &Settings) -> Self {
        let limit = settings.service.longest_step.0;
        let mut limit_for_systemd = MAX_SILENCE_FOR_SYSTEMD;
        // Tuning the GPU's kernels gives no sign.
        let mut allowance = Duration::from_secs(settings.kernels.tune_seconds as u64);
        if let Ok(Options { parallel, .. }) = settings.engine_options(None)
            && parallel.is_split()
        {
            // The group gives up a rank that hangs, which the daemon outlives, so neither limit may come first. Ending
            // the ranks takes up to two timeouts.
            allowance += 3 * parallel.timeout;
            limit_for_systemd = limit_for_systemd.max(limit);
        }
        Self {
            stage: None,
            disk_bytes_read: disk_bytes_read(),
            silence: Duration::ZERO,
            allowance,
            limit,
            limit_for_systemd,
        }
    }

    pub fn set_stage(&mut self, stage: LoadStage) {
        self.stage = Some(stage);
        self.silence = Duration::ZERO;
    }

    /// Returns an error once the load has been silent for too long.
    pub fn tick(&mut self, model_name: &str) -> anyhow::Result<()> {
        let bytes_read = disk_bytes_read();
        self.silence = if bytes_read == self.disk_bytes_read { self.silence + TICK } else { Duration::ZERO };
        self.disk_bytes_read = bytes_read;
        ensure!(
            self.limit.is_zero() || self.unexplained_silence() < self.limit,
            "{} has not moved in {:?}, so it is taken to hang; start again, and if it is only slow, raise \
             service.longest_step",
            self.describe(model_name),
            self.limit
        );
        Ok(())
    }

    pub fn health(&self) -> LoadHealth {
        if self.unexplained_silence() < self.limit_for_systemd {
            LoadHealth::Alive
        } else {
            LoadHealth::Silent
        }
    }

    pub fn describe(&self, model_name: &str) -> String {
        match &self.stage {
            Some(stage) => format!("loading {model_name}: {stage}"),
            None => format!("loading {model_name}"),
        }
    }

    fn unexplained_silence(&self) -> Duration {
        self.silence.saturating_sub(self.allowance)
    }
}

/// Watches how long the engine's current step has lasted.
#[derive(Default)]
pub struct StepWatch {
    /// The start of the step that was running at the last tick. It serves only to tell steps apart.
    step_started: Option<Instant>,
    lasted: Duration,
}

impl StepWatch {
    /// Returns an error once one step has lasted for `limit`. Zero is no limit.
    pub fn tick(&mut self, engine: Option<&Engine>, limit: Duration) -> anyhow::Result<()> {
        let step_started = engine.and_then(Engine::step_started);
        let is_same_step = step_started.is_some() && step_started == self.step_started;
        self.lasted = if is_same_step { self.lasted + TICK } else { Duration::ZERO };
        self.step_started = step_started;
        ensure!(
            limit.is_zero() || self.lasted < limit,
            "a step of the model has not ended in {limit:?}, so the device is taken to hang; start again, and if it \
             is only slow, raise service.longest_step or lower scheduler.chunk"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Environment;

    #[test]
    fn systemd_waits_for_a_silent_load_only_if_a_group_is_going_to_end_it() {
        let is_alive_when_a_group_has_ended_its_ranks = |gpus| {
            let environment = Environment::from_iter([("HOME", "/home/ann"), ("GPTOSS_PARALLEL_GPUS", gpus)]);
            let settings = Settings::load(None, &environment, &[]).unwrap();
            let Options { parallel, gpu, .. } = settings.engine_options(None).unwrap();
            let silence = parallel.longest_stall + gpu.tuning_limit + 2 * parallel.timeout;
            LoadWatch { silence, ..LoadWatch::new(&settings) }.health() == LoadHealth::Alive
        };
        assert_eq!(["1", "2"].map(is_alive_when_a_group_has_ended_its_ranks), [false, true]);
    }
}
