//! What the load report says of a group: its ranks, NCCL's version and transports, and the speed of the link.

use std::collections::BTreeSet;

use gptoss_kernels::{Decision, Subject};

use super::messages::{Joined, Planned};
use super::transport::SOCKETS;
use crate::options::ParallelOptions;
use crate::source::Opened;
use crate::units::Size;

/// Logs the decisions about the group. They are followed by the other ranks' warnings, which those have logged.
pub fn of_group(
    parallel: &ParallelOptions,
    names: &[&str],
    planned: &[Planned],
    opened: &[Opened],
    joined: &[Joined],
) -> Vec<Decision> {
    let on_workers = names.len() - parallel.gpus;
    let places = format!("{} on this machine and {on_workers} on workers", parallel.gpus);
    let mut decisions = vec![Decision::new(Subject::Ranks, names.len(), places)];
    for (rank, name) in names.iter().enumerate() {
        let gpu = &planned[rank].gpu;
        let footprint = opened[rank].footprint;
        let reason = format!(
            "{name} has GPU {}, {}, with {} of weights in a plan of {}",
            gpu.index,
            gpu.name,
            Size(footprint.weights),
            Size(footprint.total)
        );
        decisions.push(Decision::new(Subject::Rank, rank, reason));
    }
    decisions.push(Decision::new(
        Subject::Nccl,
        planned[0].nccl,
        "its collectives passed the self-test on every rank",
    ));
    decisions.push(transport(joined));
    let speed = joined[0].speed;
    let reason = format!(
        "measured for one token in a CUDA graph; a full chunk is summed at {:.1} GB/s",
        speed.chunk_rate / 1e9
    );
    decisions.push(Decision::new(Subject::AllReduce, format!("{:.0} us", speed.token_seconds * 1e6), reason));
    decisions.iter().for_each(Decision::log);

    for (name, rank) in names.iter().zip(opened).skip(1) {
        let named = |warning: &Decision| Decision {
            reason: format!("{name}: {}", warning.reason),
            ..warning.clone()
        };
        decisions.extend(rank.decisions.iter().filter(|decision| decision.is_warning).map(named));
    }
    decisions
}

fn transport(joined: &[Joined]) -> Decision {
    let transports: BTreeSet<&str> =
        joined.iter().flat_map(|rank| &rank.transports).map(String::as_str).collect();
    let names = Vec::from_iter(transports.iter().copied()).join(", ");
    if transports.contains(SOCKETS) {
        let reason = "NCCL fell back to TCP sockets, which can make a split model slower than one GPU; see that \
            `ibv_devinfo` shows an active port on each machine, and name it in NCCL_IB_HCA";
        Decision::warning(Subject::Transport, names, reason)
    } else if transports.is_empty() {
        let reason = "NCCL's log names none; if NCCL_DEBUG_FILE is set, look for `via` in that file";
        Decision::new(Subject::Transport, "unknown", reason)
    } else {
        Decision::new(Subject::Transport, names, "as NCCL chose")
    }
}
