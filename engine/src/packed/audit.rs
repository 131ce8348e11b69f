//! Checks the loaded model's kernel-ready copy against its digests: after the load, after logits that were not finite,
//! and when the doctor asks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use super::{Seal, verify};

/// How often to look whether a seal is in doubt.
const POLL: Duration = Duration::from_millis(200);

/// What the checks of one loaded model have found.
pub struct Audit {
    seals: Vec<Seal>,
    damage: OnceLock<String>,
    has_passed: AtomicBool,
    is_over: AtomicBool,
}

impl Audit {
    pub fn damage(&self) -> Option<&str> {
        self.damage.get().map(String::as_str)
    }

    /// Whether a whole check has found no damage.
    pub fn has_passed(&self) -> bool {
        self.has_passed.load(Ordering::Relaxed)
    }

    /// Reads the whole copy. It fails if that is damaged, or if the model is unloaded first.
    pub fn check(&self) -> Result<(), String> {
        let outcome = verify(&self.seals, || !self.is_over());
        // A file that another program has written to ends the process at the next step, and is not repaired under it.
        self.seals.iter().try_for_each(Seal::check).map_err(|error| error.to_string())?;
        if let Err(damage) = outcome {
            self.damage.get_or_init(|| damage.to_string());
        }
        if let Some(damage) = self.damage() {
            return Err(format!("{damage}; the daemon is packing it again"));
        }
        if self.is_over() {
            return Err("the model was unloaded during the check; try again".into());
        }
        self.has_passed.store(true, Ordering::Relaxed);
        tracing::info!("the kernel-ready copy matches its digests");
        Ok(())
    }

    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    fn check_whenever_due(&self) {
        yield_to_all_other_work();
        // The leader of a split model has no files, and random weights are in none.
        if self.seals.is_empty() {
            return;
        }
        // Whoever holds the model learns of damage from `Self::damage`.
        while self.check().is_ok() {
            // `count` takes the doubt of every seal, so that one event leads to one check.
            while !self.is_over() && self.seals.iter().filter(|seal| seal.take_doubt()).count() == 0 {
                thread::sleep(POLL);
            }
        }
    }
}

/// Keeps a thread checking the copy, until this is dropped.
pub struct Auditor(pub Arc<Audit>);

impl Auditor {
    pub fn start(seals: Vec<Seal>) -> io::Result<Self> {
        let audit = Arc::new(Audit {
            seals,
            damage: OnceLock::new(),
            has_passed: false.into(),
            is_over: false.into(),
        });
        let of_thread = audit.clone();
        thread::Builder::new().name("audit".into()).spawn(move || of_thread.check_whenever_due())?;
        Ok(Self(audit))
    }
}

impl Drop for Auditor {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::Relaxed);
    }
}

/// Gives the calling thread the idle scheduling policy, from which Linux also derives the idle class for its reads.
fn yield_to_all_other_work() {
    // SAFETY: the parameters are all integers, for which zero is valid, and they outlive the call that reads them.
    let status = unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
    if status != 0 {
        let error = io::Error::last_os_error();
        tracing::warn!(
            "the kernel-ready copy is checked at normal priority, as it cannot be lowered: {error}"
        );
    }
}
