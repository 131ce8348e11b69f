//! Steers how NCCL reaches the other ranks, and finds out what it chose. It takes only variables, and tells only its log.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::{env, fs, io};

const FILE_VARIABLE: &str = "NCCL_DEBUG_FILE";
const INTERFACE_VARIABLE: &str = "NCCL_SOCKET_IFNAME";
/// A rank's standard output is a file in memory, which it can read back.
const OWN_OUTPUT: &str = "/proc/self/fd/1";
pub const SOCKETS: &str = "NET/Socket";

/// The environment that has NCCL log its connections to a rank's standard output. An owner's own file is left alone.
pub fn log_variables() -> Vec<(&'static str, &'static str)> {
    if env::var_os(FILE_VARIABLE).is_some() {
        return Vec::new();
    }
    // The other subsystems write a line for every collective.
    vec![(FILE_VARIABLE, OWN_OUTPUT), ("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "INIT,NET")]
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

/// The transports that this process's NCCL has connected so far.
pub fn in_use() -> Vec<String> {
    named_in(&String::from_utf8_lossy(&fs::read(OWN_OUTPUT).unwrap_or_default()))
}

/// A connection's line ends in a path such as `via NET/IB/0/GDRDMA`, whose first two parts name the transport.
fn named_in(log: &str) -> Vec<String> {
    let connections = log.lines().filter(|line| line.contains(" Channel "));
    let paths = connections.filter_map(|line| Some(line.split_once(" via ")?.1.trim()));
    let names: BTreeSet<String> =
        paths.map(|path| path.split('/').take(2).collect::<Vec<_>>().join("/")).collect();
    names.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_transport_of_a_connection_is_named_once() {
        let log = "\
            a:7:7 [0] NCCL INFO Using network Socket\n\
            a:7:7 [0] NCCL INFO Channel 00/02 : 0 1\n\
            a:7:9 [0] NCCL INFO Channel 00/0 : 1[0] -> 0[0] [receive] via NET/IB/0/GDRDMA\n\
            a:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 1[0] [send] via NET/IB/1(1)\n\
            a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 2[1] via P2P/CUMEM/read\n\
            a:7:9 [0] NCCL INFO Channel 00 : 0[0] -> 3[2] via SHM/direct\n\
            a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 4[0] [send] via NET/Socket/0\n";
        assert_eq!(named_in(log), ["NET/IB", SOCKETS, "P2P/CUMEM", "SHM/direct"]);
    }
}
