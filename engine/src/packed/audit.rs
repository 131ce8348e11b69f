//! Checks the loaded model's kernel-ready copy against its digests: after the load, after logits that were not finite,
//! and when the doctor asks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use super::{Seal, verify};

/// How often to look whether a seal is in doubt.
const POLL: Duration = Duration::from_millis(200);

/// A kernel-ready copy: files that this process has open, or those of all ranks of a split model.
pub trait Auditable: Send + Sync {
    /// Reads the copy for as long as `should_go_on` says so, and gives its damage. An error says why there is no verdict.
    fn find_damage(&self, should_go_on: &dyn Fn() -> bool) -> Result<Option<String>, String>;

    /// Whether logits have not been finite since the last call.
    fn take_doubt(&self) -> bool;
}

impl Auditable for Vec<Seal> {
    fn find_damage(&self, should_go_on: &dyn Fn() -> bool) -> Result<Option<String>, String> {
        let outcome = verify(self, should_go_on);
        // A file that another program has written to fails the next step, and is not repaired under it.
        self.iter().try_for_each(Seal::check).map_err(|error| error.to_string())?;
        Ok(outcome.err().map(|damage| damage.to_string()))
    }

    fn take_doubt(&self) -> bool {
        // `count` takes the doubt of every seal, so that one event leads to one check.
        self.iter().filter(|seal| seal.take_doubt()).count() > 0
    }
}

/// What the checks of one loaded model have found.
pub struct Audit {
    copy: Arc<dyn Auditable>,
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
        if let Some(damage) = self.copy.find_damage(&|| !self.is_over())? {
            self.damage.get_or_init(|| damage);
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
        // Whoever holds the model learns of damage from `Self::damage`.
        while self.check().is_ok() {
            while !self.is_over() && !self.copy.take_doubt() {
                thread::sleep(POLL);
            }
        }
    }
}

/// Keeps a thread checking the copy, until this is dropped.
pub struct Auditor(pub Arc<Audit>);

impl Auditor {
    pub fn start(copy: Arc<dyn Auditable>) -> io::Result<Self> {
        let audit = Arc::new(Audit {
            copy,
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
pub(crate) fn yield_to_all_other_work() {
    // SAFETY: the parameters are all integers, for which zero is valid, and they outlive the call that reads them.
    let status = unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
    if status != 0 {
        let error = io::Error::last_os_error();
        tracing::warn!(
            "the kernel-ready copy is checked at normal priority, as it cannot be lowered: {error}"
        );
    }
}
