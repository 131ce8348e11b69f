//! The memory that a loaded model holds, on which the plan of the model that is to replace it can count.

use std::{fs, process};

use gptoss_kernels::{Decision, DeviceError};
use serde::{Deserialize, Serialize};

use super::{MemoryPlan, PlanError};
use crate::backend::{Backend, Memory};
use crate::claims::{OtherClaims, Unseen};
use crate::options::Options;

/// What one process holds: the daemon, or one rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holding {
    place: Place,
    process: u32,
    bytes: u64,
    /// What was available there before it was taken.
    available_before: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Place {
    /// Linux's boot id, which does not depend on the name or the address by which the machine is reached.
    machine: String,
    /// The index of a discrete GPU. `None` for the system's memory.
    card: Option<usize>,
}

impl Place {
    fn of(backend: &Backend) -> Self {
        let card = match backend {
            Backend::Cuda(cuda) if backend.is_discrete() => Some(cuda.gpu().index),
            _ => None,
        };
        Self { machine: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(), card }
    }
}

impl MemoryPlan {
    /// What this process holds once it has carried the plan out.
    pub(crate) fn holding(&self) -> Holding {
        Holding {
            place: Place::of(&self.backend),
            process: process::id(),
            bytes: self.total_bytes(),
            available_before: self.available,
        }
    }

    /// Makes a plan with `plan_within`, for when another model will have given back `freed`.
    pub(crate) fn unclaimed(
        options: &Options,
        freed: &[Holding],
        plan_within: impl Fn(Backend, Memory, Vec<Decision>) -> Result<Self, PlanError>,
    ) -> Result<Self, PlanError> {
        let mut decisions = Vec::new();
        let backend = Backend::choose(options, &mut decisions)?;
        let place = Place::of(&backend);
        let freed: Vec<&Holding> = freed.iter().filter(|holding| holding.place == place).collect();
        let others = OtherClaims::of(backend.pool());
        let remembered = remembered_memory(&backend, &freed);
        let is_remembered = remembered.is_some();
        let memory = remembered.map_or_else(|| measured_memory(&backend, &freed, others.unseen()), Ok)?;

        let mut plan = plan_within(backend, memory, decisions)?.beside(&others);
        plan.others.retain(|other| freed.iter().all(|holding| holding.process != other.process()));
        Ok(Self { is_remembered, ..plan })
    }
}

/// To measure a card takes a CUDA context. One that another process has filled may have no room for that, or allow none.
fn remembered_memory(backend: &Backend, freed: &[&Holding]) -> Option<Memory> {
    let Backend::Cuda(cuda) = backend else { return None };
    let holding = freed.iter().find(|holding| backend.is_discrete() && holding.process != process::id())?;
    Some(Memory { available: holding.available_before, default_reserve: cuda.default_reserve() })
}

fn measured_memory(backend: &Backend, freed: &[&Holding], unseen: Unseen) -> Result<Memory, DeviceError> {
    let mut memory = backend.memory(unseen)?;
    memory.available += freed.iter().map(|holding| holding.bytes).sum::<u64>();
    Ok(memory)
}
