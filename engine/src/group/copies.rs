//! The kernel-ready files of all ranks, which the leader audits as it does those of one GPU.
//!
//! A check takes many seconds, so its order and its findings pass beside the steps and their answers.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;

use gptoss_kernels::DeviceError;
use parking_lot::Mutex;

use super::GroupHealth;
use super::link::{Frame, Link};
use super::messages::{Finding, Order};
use super::ranks::POLL;
use crate::packed::{self, Auditable, Damage};

pub struct Copies {
    pub(super) links: Mutex<Vec<Link>>,
    /// The lock keeps the findings of two checks apart.
    pub(super) findings: Mutex<Receiver<Finding>>,
    pub(super) health: GroupHealth,
    /// Where the leader keeps its verdicts on the checkpoint. `None` for random weights.
    pub(super) folder: Option<PathBuf>,
    pub(super) is_in_doubt: AtomicBool,
}

impl Auditable for Copies {
    /// Each rank checks its own before it answers.
    fn check_seals(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    fn find_damage(&self, should_go_on: &dyn Fn() -> bool) -> Result<Option<Damage>, String> {
        let findings = self.findings.lock();
        // A check that ended early has left some.
        findings.try_iter().for_each(drop);
        let order = Frame::of(&Order::Audit).map_err(|error| error.to_string())?;
        let links = self.links.lock().clone();
        // A link that cannot be written to shows as a fault.
        links.iter().for_each(|link| _ = link.send(&order));

        let mut sound_ranks = 0;
        while sound_ranks < links.len() && should_go_on() {
            match (findings.recv_timeout(POLL), self.health.fault()) {
                (Ok(Ok(None)), _) => sound_ranks += 1,
                // Damaged weights must not serve while slower ranks finish. The audit of the next load covers those.
                (Ok(finding), _) => {
                    self.folder.as_deref().into_iter().for_each(packed::forget_verdicts);
                    return finding;
                }
                (Err(_), Some(fault)) => return Err(format!("the check did not end, since {fault}")),
                (Err(_), None) => {}
            }
        }
        Ok(None)
    }

    fn raise_doubt(&self) {
        self.is_in_doubt.store(true, Ordering::Relaxed);
    }

    fn take_doubt(&self) -> bool {
        self.is_in_doubt.swap(false, Ordering::Relaxed)
    }
}
