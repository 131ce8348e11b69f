//! The lines of `NCCL_DEBUG=INFO` that name a channel's transports.

use std::ffi::CStr;
use std::fs::File;
use std::io::Write;

use super::wire::Seat;

unsafe extern "C" {
    safe fn gettid() -> i32;
    fn gethostname(name: *mut u8, len: usize) -> i32;
}

fn host_name() -> String {
    let mut name = [0; 256];
    // SAFETY: the buffer is longer than the length given, so it also keeps a final zero.
    unsafe { gethostname(name.as_mut_ptr(), name.len() - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

fn is_set_to(variable: &str, value: &str) -> bool {
    std::env::var(variable).is_ok_and(|set| set.eq_ignore_ascii_case(value))
}

/// A rank's links in a ring. As in NCCL, only the sender tells of a link within a host.
fn links(rank: usize, seats: &[Seat]) -> Vec<String> {
    let uses_sockets = is_set_to("NCCL_IB_DISABLE", "1") || is_set_to("NCCL_NET", "Socket");
    let network = if uses_sockets { "NET/Socket/0" } else { "NET/IB/0" };
    let link =
        |from: usize, to: usize| format!("{from}[{}] -> {to}[{}]", seats[from].device, seats[to].device);
    let previous = (rank + seats.len() - 1) % seats.len();
    let next = (rank + 1) % seats.len();
    let mut links = Vec::new();
    if seats[previous].host != seats[rank].host {
        links.push(format!("{} [receive] via {network}", link(previous, rank)));
    }
    if seats[next].host != seats[rank].host {
        links.push(format!("{} [send] via {network}", link(rank, next)));
    } else if next != rank {
        links.push(format!("{} via P2P/CUMEM", link(rank, next)));
    }
    links
}

pub fn describe_channel(rank: usize, seats: &[Seat]) {
    let Some(path) = std::env::var_os("NCCL_DEBUG_FILE") else { return };
    if !is_set_to("NCCL_DEBUG", "INFO") {
        return;
    }
    let prefix = format!("{}:{}:{} [{}]", host_name(), std::process::id(), gettid(), seats[rank].device);
    let line = |link| format!("{prefix} NCCL INFO Channel 00/0 : {link}\n");
    let lines: String = links(rank, seats).into_iter().map(line).collect();
    let file = File::options().create(true).append(true).open(&path);
    if let Err(error) = file.and_then(|mut file| file.write_all(lines.as_bytes())) {
        eprintln!("GPU simulator: NCCL_DEBUG_FILE={}: {error}", path.display());
    }
}
