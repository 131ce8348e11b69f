//! The leader's links to its ranks: starting them, sending orders, waiting for answers, and ending them.

use std::io;
use std::net::{Ipv4Addr, TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gptoss_kernels::DeviceError;
use parking_lot::Mutex;
use socket2::Socket;

use super::copies::Copies;
use super::handshake::{self, Greeting, HandshakeError, Request, TIME_TO_GREET};
use super::link::{self, Frame, Link};
use super::messages::{Answer, Finding, Order, Report};
use super::{Post, Secret};
use crate::options::Options;
use crate::packed::{self, Damage, PackError};
use crate::plan::PlanError;
use crate::progress::{LoadStage, Progress};
use crate::source::LoadError;

/// How often a wait looks whether its load has been cancelled.
pub(super) const POLL: Duration = Duration::from_millis(100);

/// Tells whether a group has broken, even while it has no work. Clones are of the same group.
#[derive(Clone, Default)]
pub struct GroupHealth(Arc<OnceLock<String>>);

impl GroupHealth {
    /// The first thing that went wrong.
    pub fn fault(&self) -> Option<&str> {
        self.0.get().map(String::as_str)
    }

    /// Gives the first fault, which may be an earlier one than `error`.
    pub(super) fn record(&self, error: &LoadError) -> &str {
        self.0.get_or_init(|| error.to_string())
    }
}

struct Rank {
    /// Such as `rank 1 on spark2:8100`.
    name: String,
    link: Link,
    reader: JoinHandle<()>,
    /// `None` for a rank on a worker.
    process: Option<Child>,
}

/// A rank's answer, or the error that ends its group.
type Outcome = Result<(usize, Answer), LoadError>;

/// Dropping it ends every rank, and waits until their memory is free.
pub struct Ranks {
    ranks: Vec<Rank>,
    outcomes: Receiver<Outcome>,
    pub health: GroupHealth,
    pub copies: Arc<Copies>,
    pub timeout: Duration,
    longest_stall: Duration,
    tuning_limit: Duration,
    /// When any rank last reported a stage of its load. One that waits for another's packing reports none itself.
    last_stage: Arc<Mutex<Instant>>,
    progress: Progress,
}

fn lost(problem: String) -> LoadError {
    DeviceError::RankLost(problem).into()
}

impl Ranks {
    /// This machine's ranks come first. `checkpoint` is `None` for random weights.
    pub fn start(options: &Options, checkpoint: Option<&Path>) -> Result<Self, LoadError> {
        // A worker that is away shows before any process is started.
        let workers = connect_to_workers(options, checkpoint)?;
        let (outcome_sender, outcomes) = channel();
        let (finding_sender, findings) = channel();
        let senders = (outcome_sender, finding_sender);
        let health = GroupHealth::default();
        let copies = Copies {
            links: Mutex::default(),
            findings: Mutex::new(findings),
            health: health.clone(),
            folder: checkpoint.map(|checkpoint| packed::folder(&options.cache_folder, checkpoint)),
            is_in_doubt: false.into(),
        };
        let mut ranks = Self {
            ranks: Vec::new(),
            outcomes,
            health,
            copies: Arc::new(copies),
            timeout: options.parallel.timeout,
            longest_stall: options.parallel.longest_stall,
            tuning_limit: options.gpu.tuning_limit,
            last_stage: Arc::new(Mutex::new(Instant::now())),
            progress: options.progress.clone(),
        };
        let unstarted =
            |error| DeviceError::Failed(format!("cannot start a rank of the split model: {error}"));
        let own_address = match workers.first() {
            Some((_, stream)) => stream.local_addr().map_err(unstarted)?.ip(),
            None => Ipv4Addr::LOCALHOST.into(),
        };
        for taken_gpus in 0..options.parallel.gpus {
            let (socket, theirs) = UnixStream::pair().map_err(unstarted)?;
            let post = Post::local(options, checkpoint, taken_gpus);
            let process =
                post.start(&options.parallel.program, theirs.into(), own_address).map_err(unstarted)?;
            ranks.add(None, socket.into(), Some(process), senders.clone()).map_err(unstarted)?;
        }
        for (address, stream) in workers {
            ranks.add(Some(address), stream.into(), None, senders.clone()).map_err(unstarted)?;
        }
        Ok(ranks)
    }

    fn add(
        &mut self,
        worker: Option<&str>,
        socket: Socket,
        process: Option<Child>,
        (outcomes, findings): (Sender<Outcome>, Sender<Finding>),
    ) -> io::Result<()> {
        let rank = self.ranks.len();
        let name = format!("rank {rank} on {}", worker.unwrap_or("this machine"));
        let is_remote = worker.is_some();
        let timeout = self.timeout;
        let health = self.health.clone();
        let progress = self.progress.clone();
        let last_stage = self.last_stage.clone();
        let rank_name = name.clone();
        let deliver = move |report: io::Result<Report>| {
            let outcome = match report {
                Ok(Report::Log { is_warning: true, text }) => return tracing::warn!("rank {rank}: {text}"),
                Ok(Report::Log { is_warning: false, text }) => return tracing::info!("rank {rank}: {text}"),
                Ok(Report::Stage(stage)) => {
                    *last_stage.lock() = Instant::now();
                    return progress.pass_on(LoadStage::OfRank { rank, stage });
                }
                Ok(Report::Audited(finding)) => {
                    let named = |text| format!("{rank_name}: {text}");
                    let of_rank = |damage: Damage| Damage { finding: named(damage.finding), ..damage };
                    return drop(findings.send(finding.map(|damage| damage.map(of_rank)).map_err(named)));
                }
                Ok(Report::Answer(answer)) => Ok((rank, answer)),
                Ok(Report::Failed(fault)) => Err(fault.into_error(&rank_name, is_remote)),
                Err(error) => Err(lost(format!("{rank_name} {}", link::describe(&error, timeout)))),
            };
            // Nobody listens once the group is being ended.
            let _ = outcomes.send(outcome.inspect_err(|error| _ = health.record(error)));
        };
        let (link, reader) = Link::start(socket, timeout, deliver)?;
        self.copies.links.lock().push(link.clone());
        self.ranks.push(Rank { name, link, reader, process });
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.ranks.len()
    }

    pub fn names(&self) -> Vec<&str> {
        self.ranks.iter().map(|rank| rank.name.as_str()).collect()
    }

    /// A rank that cannot be written to shows as lost in the next wait, which has the cause in better words.
    pub fn send(&self, ranks: std::ops::Range<usize>, order: &Order) -> Result<(), LoadError> {
        let frame = Frame::of(order)
            .map_err(|error| DeviceError::Failed(format!("cannot instruct a rank: {error}")))?;
        // A worker's rank has the longest way to go, so it gets the order first.
        self.ranks[ranks].iter().rev().for_each(|rank| _ = rank.link.send(&frame));
        Ok(())
    }

    /// Waits for one answer from each of the first `count` ranks, for at most `limit`. Without one, it waits for as
    /// long as their load moves.
    pub fn answers(&self, count: usize, limit: Option<Duration>) -> Result<Vec<Answer>, LoadError> {
        let start = Instant::now();
        let mut answers: Vec<Option<Answer>> = (0..count).map(|_| None).collect();
        while answers.iter().any(Option::is_none) {
            match self.outcomes.recv_timeout(POLL) {
                Ok(outcome) => {
                    let (rank, answer) = outcome?;
                    *answers.get_mut(rank).ok_or_else(out_of_turn)? = Some(answer);
                }
                Err(RecvTimeoutError::Disconnected) => return Err(lost("every rank has ended".into())),
                Err(RecvTimeoutError::Timeout) if self.progress.is_cancelled() => {
                    return Err(PackError::Cancelled.into());
                }
                Err(RecvTimeoutError::Timeout) => {
                    let Some(problem) = self.overdue(start, limit) else { continue };
                    let silent = self.ranks.iter().zip(&answers).filter(|(_, answer)| answer.is_none());
                    let names: Vec<&str> = silent.map(|(rank, _)| rank.name.as_str()).collect();
                    return Err(lost(format!("{} {problem}", names.join(" or "))));
                }
            }
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// Why a wait that began at `start` has to end now, in words that follow the silent ranks' names.
    fn overdue(&self, start: Instant, limit: Option<Duration>) -> Option<String> {
        if let Some(limit) = limit {
            return (start.elapsed() >= limit).then(|| {
                format!(
                    "has given no answer in {limit:?}, so a GPU or the link between the ranks is taken to hang; if it \
                     is only slow, raise parallel.timeout"
                )
            });
        }
        let limit = self.longest_stall;
        // Tuning reports no stage while it lasts.
        let stall = start.max(*self.last_stage.lock()).elapsed().saturating_sub(self.tuning_limit);
        (!limit.is_zero() && stall >= limit).then(|| {
            format!(
                "has shown no progress in {limit:?}, so its disk or its GPU is taken to hang; if it is only slow, raise \
                 service.longest_step"
            )
        })
    }

    /// Sends every rank `order`, and waits for their answers.
    pub fn ask(&self, order: &Order, limit: Option<Duration>) -> Result<Vec<Answer>, LoadError> {
        self.send(0..self.len(), order)?;
        self.answers(self.len(), limit)
    }
}

pub fn out_of_turn() -> LoadError {
    DeviceError::Internal("a rank has answered out of turn".into()).into()
}

/// Takes what `$pattern` binds from each of `$answers`, or returns an error if one is of another kind.
macro_rules! expect_each {
    ($answers:expr, $pattern:pat => $value:expr) => {
        $answers
            .into_iter()
            .map(|answer| if let $pattern = answer { Some($value) } else { None })
            .collect::<Option<Vec<_>>>()
            .ok_or_else($crate::group::ranks::out_of_turn)?
    };
}
pub(super) use expect_each;

impl Drop for Ranks {
    fn drop(&mut self) {
        for rank in &mut self.ranks {
            // A rank ends its process when its link closes. One that has been stopped would not.
            rank.link.close();
            rank.process.iter_mut().for_each(|process| _ = process.kill());
        }
        let mut processes = Vec::new();
        for Rank { reader, process, .. } in self.ranks.drain(..) {
            // A worker closes its end once the rank's process is gone. A silent link ends after the timeout.
            let _ = reader.join();
            processes.extend(process);
        }
        reap(processes, self.timeout);
    }
}

/// Waits for killed `processes` for at most `limit`, since not even SIGKILL ends one that hangs in a driver.
fn reap(processes: Vec<Child>, limit: Duration) {
    let (is_reaping, reaped) = channel::<()>();
    thread::spawn(move || {
        processes.into_iter().for_each(|mut process| _ = process.wait());
        drop(is_reaping);
    });
    if reaped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
        tracing::warn!(
            "a rank is still there {limit:?} after it was killed, so a disk or the GPU's driver hangs; if its memory \
             does not come back, restart the machine"
        );
    }
}

/// A stream for each GPU that each worker offers.
fn connect_to_workers<'a>(
    options: &'a Options,
    checkpoint: Option<&Path>,
) -> Result<Vec<(&'a str, TcpStream)>, LoadError> {
    let mut streams = Vec::new();
    for address in &options.parallel.workers {
        let secret = Secret::read(&options.parallel.secret_file).map_err(PlanError::Setting)?;
        let mut request = Request { checkpoint: checkpoint.map(Path::to_owned), taken_gpus: 0 };
        let mut offered_gpus = 1;
        while request.taken_gpus < offered_gpus {
            let stream = connect(address).map_err(|error| {
                lost(format!("cannot reach the worker {address}: {error}; start `gptoss worker` there, and open its port"))
            })?;
            offered_gpus =
                handshake::ask(Greeting::on(&stream), &secret, &request).map_err(|error| match error {
                    HandshakeError::Refused(reason) => {
                        lost(format!("the worker {address} refuses: {reason}"))
                    }
                    HandshakeError::Link(error) => lost(format!(
                        "the worker {address} {}; check that this is the port of `gptoss worker`",
                        link::describe(&error, TIME_TO_GREET)
                    )),
                })?;
            streams.push((address.as_str(), stream));
            request.taken_gpus += 1;
        }
    }
    Ok(streams)
}

fn connect(address: &str) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for resolved in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_: io::Error| TcpStream::connect_timeout(&resolved, TIME_TO_GREET));
    }
    let stream = outcome?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_that_does_not_end_is_waited_for_only_up_to_the_limit() {
        let mut process = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        // The process runs for as long as this is open.
        let _input = process.stdin.take();
        let entry = format!("/proc/{}", process.id());
        reap(vec![process], Duration::from_millis(10));
        assert!(Path::new(&entry).exists());
    }
}
