//! Reads NCCL's log, which is the rank's standard output. Only that log says which transports NCCL has chosen.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader};
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use super::Leader;

/// A line of the rank's own. Once it has been read, so have all of NCCL's before it.
const MARK: &str = "caught up";

pub struct NcclLog {
    transports: Receiver<BTreeSet<String>>,
}

impl NcclLog {
    /// Takes over the standard output. The leader gets each warning as it comes, since a connection may then hang.
    pub fn capture(leader: Leader) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::stdio::dup2_stdout(writer)?;
        let (sender, transports) = channel();
        let read = move || {
            let mut seen = BTreeSet::new();
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                seen.extend(transport_in(&line));
                let is_warning = line.contains(" NCCL WARN ");
                if line.ends_with(MARK) {
                    let _ = sender.send(seen.clone());
                } else if is_warning || (leader.post.shows_nccl_log && !line.is_empty()) {
                    leader.log(is_warning, line.into());
                }
            }
        };
        thread::Builder::new().name("nccl-log".into()).spawn(read)?;
        Ok(Self { transports })
    }

    /// Waits until every line so far has been read, and gives the transports that they name.
    pub fn catch_up(&self) -> Vec<String> {
        println!("{MARK}");
        self.transports.recv().into_iter().flatten().collect()
    }
}

/// A connection's line ends in a path such as `via NET/IB/0/GDRDMA`, whose first two parts name the transport.
fn transport_in(line: &str) -> Option<String> {
    let (_, path) = line.split_once(" Channel ")?.1.split_once(" via ")?;
    Some(path.trim().split('/').take(2).collect::<Vec<_>>().join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_transport_of_a_connection_is_named() {
        let log = "\
            a:7:7 [0] NCCL INFO Using network Socket\n\
            a:7:7 [0] NCCL INFO Channel 00/02 : 0 1\n\
            a:7:9 [0] NCCL INFO Channel 00/0 : 1[0] -> 0[0] [receive] via NET/IB/0/GDRDMA\n\
            a:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 1[0] [send] via NET/IB/1(1)\n\
            a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 2[1] via P2P/CUMEM/read\n\
            a:7:9 [0] NCCL INFO Channel 00 : 0[0] -> 3[2] via SHM/direct\n\
            a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 4[0] [send] via NET/Socket/0\n";
        assert_eq!(
            Vec::from_iter(log.lines().filter_map(transport_in)),
            ["NET/IB", "NET/IB", "P2P/CUMEM", "SHM/direct", crate::group::transport::SOCKETS]
        );
    }
}
