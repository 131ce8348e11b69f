//! Checks the loaded model's kernel-ready copy against its digests: after the load, after logits that were not finite,
//! and when the doctor asks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::{io, thread};

use anyhow::{bail, ensure};
use gptoss_engine::packed::{Auditable, Damage, yield_to_all_other_work};

use super::machine::TICK;

/// What the checks of one loaded model have found.
pub struct Audit {
    copy: Arc<dyn Auditable>,
    damage: OnceLock<Damage>,
    has_passed: AtomicBool,
    is_over: AtomicBool,
}

impl Audit {
    pub fn damage(&self) -> Option<&Damage> {
        self.damage.get()
    }

    /// Whether a whole check has found no damage.
    pub fn has_passed(&self) -> bool {
        self.has_passed.load(Ordering::Relaxed)
    }

    /// Reads the whole copy. It fails if that is damaged, or if the model is unloaded first.
    pub fn check(&self) -> anyhow::Result<()> {
        if let Some(damage) = self.copy.find_damage(&|| !self.is_over()).map_err(anyhow::Error::msg)? {
            self.damage.get_or_init(|| damage);
        }
        if let Some(damage) = self.damage() {
            bail!("{damage}; the daemon is packing it again");
        }
        ensure!(!self.is_over(), "the model was unloaded during the check; try again");
        self.has_passed.store(true, Ordering::Relaxed);
        tracing::info!("the kernel-ready copy matches its digests");
        Ok(())
    }

    fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    fn check_whenever_due(&self) {
        yield_to_all_other_work();
        // The supervisor learns of damage from `Self::damage`.
        while self.check().is_ok() {
            while !self.is_over() && !self.copy.take_doubt() {
                thread::sleep(TICK);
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
