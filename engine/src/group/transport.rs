//! Steers how NCCL reaches the other ranks, and has it log what it chose. It takes only variables.

use std::net::IpAddr;
use std::{env, io};

const LEVEL_VARIABLE: &str = "NCCL_DEBUG";
const FILE_VARIABLE: &str = "NCCL_DEBUG_FILE";
const INTERFACE_VARIABLE: &str = "NCCL_SOCKET_IFNAME";
pub const SOCKETS: &str = "NET/Socket";

/// Whether the owner has asked for more of NCCL's log than its warnings.
pub fn is_log_wanted() -> bool {
    env::var(LEVEL_VARIABLE).is_ok_and(|level| ["INFO", "TRACE"].contains(&level.to_uppercase().as_str()))
}

/// The environment that has NCCL log its connections to a rank's standard output. An owner's own file is left alone.
pub fn log_variables() -> Vec<(&'static str, &'static str)> {
    if env::var_os(FILE_VARIABLE).is_some() {
        return Vec::new();
    }
    // NCCL writes to a named file at once, and buffers its standard output.
    let mut variables = vec![(FILE_VARIABLE, "/proc/self/fd/1")];
    if !is_log_wanted() {
        // The other subsystems write a line for every collective.
        variables.extend([(LEVEL_VARIABLE, "INFO"), ("NCCL_DEBUG_SUBSYS", "INIT,NET")]);
    }
    variables
}

/// The environment that has NCCL open its ports on the interface with `address`, unless the owner has named one. Left to
/// itself it takes the machine's first, which the others may not reach, and which a local group need not show them on.
pub fn interface_variable(address: IpAddr) -> io::Result<Option<(&'static str, String)>> {
    if env::var_os(INTERFACE_VARIABLE).is_some() {
        return Ok(None);
    }
    let interface =
        if_addrs::get_if_addrs()?.into_iter().find(|interface| interface.ip() == address.to_canonical());
    // Without the equals sign, the name would be a prefix.
    Ok(interface.map(|interface| (INTERFACE_VARIABLE, format!("={}", interface.name))))
}
