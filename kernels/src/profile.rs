//! Where a device's time goes, kernel by kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

/// What a kernel is run for, in the order of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Operation {
    /// Norms, and all else that only moves activations.
    Norm,
    Qkv,
    Attention,
    Output,
    Router,
    GateUp,
    Down,
    /// Both of those, on a device that runs them as one stage.
    Experts,
    LmHead,
    Sampler,
    /// What the GPUs of a split model exchange, with their waits for each other.
    Collectives,
}

impl Operation {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Norm => "norm",
            Self::Qkv => "qkv",
            Self::Attention => "attention",
            Self::Output => "output",
            Self::Router => "router",
            Self::GateUp => "gate_up",
            Self::Down => "down",
            Self::Experts => "experts",
            Self::LmHead => "lm_head",
            Self::Sampler => "sampler",
            Self::Collectives => "collectives",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    pub kernels: BTreeSet<String>,
    pub calls: u64,
    pub seconds: f64,
    /// Of weights and cache, each counted once a step.
    pub bytes: u64,
}

pub type Profile = BTreeMap<Operation, Cost>;

/// Shared between a device, which another thread may own, and whoever measures it.
#[derive(Clone, Default)]
pub struct Profiler(Arc<Mutex<Option<Profile>>>);

impl Profiler {
    /// From its next step on the device times each kernel, which slows a GPU down.
    pub fn start(&self) {
        self.with(|profile| *profile = Some(Profile::new()));
    }

    pub fn stop(&self) -> Profile {
        self.with(Option::take).unwrap_or_default()
    }

    /// Gives what has been timed so far, and goes on.
    pub fn take(&self) -> Profile {
        self.with(|profile| profile.as_mut().map(std::mem::take)).unwrap_or_default()
    }

    /// Adds the profile of a device in another process.
    pub fn add(&self, profile: Profile) {
        for (operation, added) in profile {
            self.update(operation, |cost| {
                cost.kernels.extend(added.kernels);
                cost.calls += added.calls;
                cost.seconds += added.seconds;
                cost.bytes += added.bytes;
            });
        }
    }

    pub fn is_running(&self) -> bool {
        self.with(|profile| profile.is_some())
    }

    pub(crate) fn add_call(&self, operation: Operation, kernel: &'static str, seconds: f64) {
        self.update(operation, |cost| {
            cost.kernels.insert(kernel.to_owned());
            cost.calls += 1;
            cost.seconds += seconds;
        });
    }

    pub(crate) fn add_bytes(&self, operation: Operation, bytes: u64) {
        self.update(operation, |cost| cost.bytes += bytes);
    }

    fn update(&self, operation: Operation, change: impl FnOnce(&mut Cost)) {
        self.with(|profile| profile.as_mut().map(|profile| change(profile.entry(operation).or_default())));
    }

    fn with<Done>(&self, work: impl FnOnce(&mut Option<Profile>) -> Done) -> Done {
        work(&mut self.0.lock().expect("nothing panics while it holds the profile"))
    }
}

/// What a device has read since it was opened.
#[derive(Default)]
pub(crate) struct Traffic {
    pub bytes: u64,
    /// For each layer of each step, the experts that any token chose.
    pub experts: u64,
    pub profiler: Profiler,
}

impl Traffic {
    pub fn add(&mut self, reads: impl IntoIterator<Item = (Operation, u64)>) {
        for (operation, bytes) in reads {
            self.bytes += bytes;
            self.profiler.add_bytes(operation, bytes);
        }
    }
}
