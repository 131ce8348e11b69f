//! How a leader and a worker prove to each other that they hold one secret, and agree on one rank.
//!
//! Each sends a random challenge, and answers the other's with an HMAC of both. The secret never crosses the link, and
//! no recorded answer is of use again. These frames stay the same in every version, so that a difference can be named.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Secret;
use super::link::{self, Frame};
use super::messages::PROTOCOL;

/// How long a worker has to accept a connection, and both sides for the whole handshake.
pub const TIME_TO_GREET: Duration = Duration::from_secs(5);
/// A stranger can make a worker allocate no more than this.
const MAX_FRAME_BYTES: usize = 16 << 10;
const OTHER_SECRET: &str = "the two machines hold different secrets; give what `gptoss worker secret` prints on the \
    leader to `gptoss worker secret --stdin` on the worker";

type Challenge = [u8; 32];
type Proof = [u8; 32];

/// What a leader asks of a worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The checkpoint's folder on the leader, or `None` for random weights.
    pub checkpoint: Option<PathBuf>,
    /// How many of the worker's GPUs go to earlier ranks.
    pub taken_gpus: usize,
}

#[derive(Serialize, Deserialize)]
struct Petition {
    proof: Proof,
    version: String,
    /// A `Request`, which only the same version can read.
    request: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Welcome {
    proof: Proof,
    gpus: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Link(#[from] io::Error),
}

/// A connection during its handshake. One deadline holds for all reads, so no stranger can keep it by sending slowly.
pub struct Greeting<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> Greeting<'a> {
    pub fn on(stream: &'a TcpStream) -> Self {
        Self { stream, deadline: Instant::now() + TIME_TO_GREET }
    }
}

impl Read for Greeting<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let time_left = self.deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        self.stream.set_read_timeout(Some(time_left))?;
        self.stream.read(buffer)
    }
}

/// A side's few frames fit the socket's buffer, so a write never waits.
impl Write for Greeting<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

fn own_version() -> String {
    format!("gptoss {} (protocol {PROTOCOL})", env!("CARGO_PKG_VERSION"))
}

fn challenge() -> io::Result<Challenge> {
    let mut bytes = Challenge::default();
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

fn send(stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    Frame::of(message)?.write_to(stream)
}

fn receive<Message: DeserializeOwned>(stream: impl Read) -> io::Result<Message> {
    link::read(stream, MAX_FRAME_BYTES)?.ok_or(ErrorKind::InvalidData.into())
}

/// The leader's side. Gives the number of GPUs that the worker offers, and the stream then leads to the new rank.
pub fn ask(stream: impl Read + Write, secret: &Secret, request: &Request) -> Result<usize, HandshakeError> {
    ask_as(own_version(), stream, secret, request)
}

fn ask_as(
    version: String,
    mut stream: impl Read + Write,
    secret: &Secret,
    request: &Request,
) -> Result<usize, HandshakeError> {
    let leaders = challenge()?;
    send(&mut stream, &leaders)?;
    let workers: Challenge = receive(&mut stream)?;
    let request = postcard::to_stdvec(request).map_err(io::Error::other)?;
    let proof = secret.prove(&[b"leader", &leaders, &workers, version.as_bytes(), &request]);
    send(&mut stream, &Petition { proof, version, request })?;

    let answer: Result<Welcome, String> = receive(&mut stream)?;
    // Anyone may have written a refusal, so it must stay one line of plain text.
    let welcome = answer.map_err(|reason| HandshakeError::Refused(reason.replace(char::is_control, " ")))?;
    if !secret.accepts(&[b"worker", &leaders, &workers], &welcome.proof) {
        return Err(HandshakeError::Refused(OTHER_SECRET.into()));
    }
    Ok(welcome.gpus)
}

/// The worker's side. `admit` sees only the request of a leader that holds the secret and has this version, and may
/// refuse it with a reason. Nothing past the handshake is read from the stream.
pub fn answer<Admitted>(
    mut stream: impl Read + Write,
    secret: &Secret,
    gpus: usize,
    admit: impl FnOnce(Request) -> Result<Admitted, String>,
) -> Result<Admitted, HandshakeError> {
    let leaders: Challenge = receive(&mut stream)?;
    let workers = challenge()?;
    send(&mut stream, &workers)?;
    let Petition { proof, version, request } = receive(&mut stream)?;

    let outcome = if !secret.accepts(&[b"leader", &leaders, &workers, version.as_bytes(), &request], &proof) {
        Err(OTHER_SECRET.to_owned())
    } else if version != own_version() {
        Err(format!(
            "the leader runs {version} and the worker {}; install one package on both",
            own_version()
        ))
    } else {
        admit(postcard::from_bytes(&request).map_err(io::Error::other)?)
    };
    let welcome = |_| Welcome { proof: secret.prove(&[b"worker", &leaders, &workers]), gpus };
    send(&mut stream, &outcome.as_ref().map(welcome))?;
    outcome.map_err(HandshakeError::Refused)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::thread;

    use super::*;

    const REQUEST: Request = Request { checkpoint: None, taken_gpus: 1 };

    fn secret(digit: &str) -> Secret {
        Secret::parse(&digit.repeat(24)).unwrap()
    }

    /// Gives the leader's outcome, and the request if the worker got to see it.
    fn shake(version: &str, leaders_secret: &str) -> (Result<usize, String>, Option<Request>) {
        let (leader, worker) = UnixStream::pair().unwrap();
        let worker = thread::spawn(move || answer(worker, &secret("1"), 4, Ok).ok());
        let outcome = ask_as(version.into(), leader, &secret(leaders_secret), &REQUEST);
        (outcome.map_err(|error| error.to_string()), worker.join().unwrap())
    }

    #[test]
    fn a_worker_admits_only_its_own_secret_and_version_and_names_the_other() {
        assert_eq!(shake(&own_version(), "1"), (Ok(4), Some(REQUEST)));
        assert_eq!(shake(&own_version(), "2"), (Err(OTHER_SECRET.into()), None));
        let (outcome, seen) = shake("gptoss 9.9.9", "1");
        let reason = outcome.unwrap_err();
        assert!(
            seen.is_none() && reason.contains("gptoss 9.9.9") && reason.contains(&own_version()),
            "{reason}"
        );
    }

    #[test]
    fn after_the_deadline_not_even_bytes_that_have_come_are_read() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stranger = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (stream, _) = listener.accept().unwrap();
        send(&mut stranger, &[7u8; 32]).unwrap();
        let late = Greeting { stream: &stream, deadline: Instant::now() - Duration::from_millis(1) };
        assert_eq!(receive::<Challenge>(late).unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(receive::<Challenge>(Greeting::on(&stream)).unwrap(), [7; 32]);
    }

    #[test]
    fn a_recorded_petition_is_of_no_use_again() {
        let (mut leader, worker) = UnixStream::pair().unwrap();
        let worker = thread::spawn(move || answer(worker, &secret("1"), 1, Ok).is_ok());
        let [leaders, earlier_workers] = [[7; 32], [8; 32]];
        let request = postcard::to_stdvec(&REQUEST).unwrap();
        let proof =
            secret("1").prove(&[b"leader", &leaders, &earlier_workers, own_version().as_bytes(), &request]);
        send(&mut leader, &leaders).unwrap();
        send(&mut leader, &Petition { proof, version: own_version(), request }).unwrap();
        assert!(!worker.join().unwrap());
    }

    #[test]
    fn a_leader_refuses_a_worker_that_only_echoes_its_proof() {
        let (leader, mut worker) = UnixStream::pair().unwrap();
        thread::spawn(move || {
            let leaders: Challenge = receive(&mut worker).unwrap();
            send(&mut worker, &leaders).unwrap();
            let Petition { proof, .. } = receive(&mut worker).unwrap();
            send(&mut worker, &Ok::<_, String>(Welcome { proof, gpus: 1 })).unwrap();
        });
        assert_eq!(ask(leader, &secret("1"), &REQUEST).unwrap_err().to_string(), OTHER_SECRET);
    }
}
