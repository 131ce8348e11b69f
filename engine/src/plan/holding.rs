//! The memory that a loaded model holds, on which the plan of the model that is to replace it can count.

use serde::{Deserialize, Serialize};

use super::MemoryPlan;
use crate::backend::{Backend, Memory};
use crate::claims::Unseen;
use gptoss_kernels::DeviceError;

/// What one process holds: the daemon, or one rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holding {
    /// The address of the worker that has it. `None` on the daemon's machine.
    pub(crate) worker: Option<String>,
    process: u32,
    /// The index of the discrete GPU that has it. `None` for the system's memory.
    card: Option<usize>,
    bytes: u64,
    /// What was available there before it was taken.
    available_before: u64,
}

impl Holding {
    /// Those of `holdings` that are on one machine.
    pub(crate) fn on(worker: Option<&str>, holdings: &[Self]) -> Vec<Self> {
        holdings.iter().filter(|holding| holding.worker.as_deref() == worker).cloned().collect()
    }
}

impl MemoryPlan {
    /// What this process holds once it has carried the plan out.
    pub(crate) fn holding(&self) -> Holding {
        Holding {
            worker: None,
            process: std::process::id(),
            card: card_of(&self.backend),
            bytes: self.total_bytes(),
            available_before: self.available,
        }
    }
}

fn card_of(backend: &Backend) -> Option<usize> {
    match backend {
        Backend::Cuda(cuda) if backend.is_discrete() => Some(cuda.gpu().index),
        _ => None,
    }
}

/// The memory that `backend` will have once `freed`, which is on this machine, has been given back.
pub(super) fn memory_after(
    freed: &[Holding],
    backend: &Backend,
    unseen: Unseen,
) -> Result<Memory, DeviceError> {
    let card = card_of(backend);
    let in_its_memory = freed.iter().filter(|holding| holding.card == card);
    let of_another_process = in_its_memory.clone().find(|holding| holding.process != std::process::id());
    if let (Backend::Cuda(cuda), Some(_), Some(holding)) = (backend, card, of_another_process) {
        // To measure a card takes a CUDA context. One that is full may have no room for a second, or may allow none.
        return Ok(Memory { available: holding.available_before, default_reserve: cuda.default_reserve() });
    }
    let mut memory = backend.memory(unseen)?;
    memory.available += in_its_memory.map(|holding| holding.bytes).sum::<u64>();
    Ok(memory)
}
