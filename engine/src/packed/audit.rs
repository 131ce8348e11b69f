//! What the engine and the daemon ask of a loaded model's kernel-ready copy, wherever its files are.

use std::io;

use gptoss_kernels::DeviceError;

use super::{Damage, Seal, verify};

/// A kernel-ready copy: files that this process has open, or those of all ranks of a split model.
pub trait Auditable: Send + Sync {
    /// Fails if another program has written to a file. Whatever was computed before this passes is right.
    fn check_seals(&self) -> Result<(), DeviceError>;

    /// Reads the copy for as long as `should_go_on` says so, and gives its damage. An error says why there is no verdict.
    fn find_damage(&self, should_go_on: &dyn Fn() -> bool) -> Result<Option<Damage>, String>;

    /// Notes that the model has computed something that sound weights would not give.
    fn raise_doubt(&self);

    /// Whether doubt was raised since the last call.
    fn take_doubt(&self) -> bool;
}

impl Auditable for Vec<Seal> {
    fn check_seals(&self) -> Result<(), DeviceError> {
        self.iter().try_for_each(Seal::check)
    }

    fn find_damage(&self, should_go_on: &dyn Fn() -> bool) -> Result<Option<Damage>, String> {
        let outcome = verify(self, should_go_on);
        // A file that another program has written to fails the next step, and is not repaired under it.
        self.check_seals().map_err(|error| error.to_string())?;
        Ok(outcome.err())
    }

    fn raise_doubt(&self) {
        self.iter().for_each(Seal::raise_doubt);
    }

    fn take_doubt(&self) -> bool {
        // `count` takes the doubt of every seal, so that one event leads to one check.
        self.iter().filter(|seal| seal.take_doubt()).count() > 0
    }
}

/// Gives the calling thread the idle scheduling policy, from which Linux also derives the idle class for its reads.
pub fn yield_to_all_other_work() {
    // SAFETY: the parameters are all integers, for which zero is valid, and they outlive the call that reads them.
    let status = unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
    if status != 0 {
        let error = io::Error::last_os_error();
        tracing::warn!(
            "the kernel-ready copy is checked at normal priority, as it cannot be lowered: {error}"
        );
    }
}
