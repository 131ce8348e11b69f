//! The package's systemd units, as the commands see them.

use std::process::Command;

pub const SOCKET: &str = "gptoss.socket";
pub const WORKER: &str = "gptoss-worker.service";

/// False on a machine without systemd.
pub fn is_active(unit: &str) -> bool {
    let asked = Command::new("systemctl").args(["is-active", unit]).output();
    asked.is_ok_and(|answer| answer.status.success())
}
