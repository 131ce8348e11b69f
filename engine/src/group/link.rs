//! A stream of messages between the leader and one rank, which notices when the other side is gone.
//!
//! A frame is its length in four bytes, and then a message in postcard's format. An empty frame is a heartbeat.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

const HEARTBEAT: Duration = Duration::from_millis(250);
const LENGTH_BYTES: usize = size_of::<u32>();
/// Far more than the largest message, which has the logits of 32 tokens.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// A message as it is sent, so that one encoding serves every rank.
pub struct Frame(Vec<u8>);

impl Frame {
    pub fn of(message: &impl Serialize) -> io::Result<Self> {
        let mut bytes = postcard::to_extend(message, vec![0; LENGTH_BYTES]).map_err(io::Error::other)?;
        let length = (bytes.len() - LENGTH_BYTES) as u32;
        bytes[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        Ok(Self(bytes))
    }

    pub fn write_to(&self, mut stream: impl Write) -> io::Result<()> {
        stream.write_all(&self.0)
    }
}

/// Reads one frame of at most `max_bytes`, and nothing beyond it. A heartbeat gives `None`.
pub fn read<Message: DeserializeOwned>(
    mut stream: impl Read,
    max_bytes: usize,
) -> io::Result<Option<Message>> {
    let mut length = [0; LENGTH_BYTES];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length == 0 {
        return Ok(None);
    }
    if length > max_bytes {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(|_| ErrorKind::InvalidData.into()).map(Some)
}

/// Says what an error of a link means, in words that follow the other side's name.
pub fn describe(error: &io::Error, timeout: Duration) -> String {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => format!("has been silent for {timeout:?}"),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => "has ended".into(),
        ErrorKind::InvalidData => "does not speak this protocol".into(),
        _ => format!("is cut off: {error}"),
    }
}

/// The sending half. Clones send on the same link.
#[derive(Clone)]
pub struct Link {
    socket: Arc<Socket>,
    /// Keeps the frames of two threads apart.
    turn: Arc<Mutex<()>>,
}

impl Link {
    /// Starts the heartbeat, and a thread that hands `deliver` each message. The last thing that it hands over is the
    /// error that ended the link, and `timeout` without any frame is one.
    pub fn start<Message: DeserializeOwned>(
        socket: Socket,
        timeout: Duration,
        mut deliver: impl FnMut(io::Result<Message>) + Send + 'static,
    ) -> io::Result<(Self, JoinHandle<()>)> {
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let link = Self { socket: Arc::new(socket), turn: Arc::default() };
        let beating = link.clone();
        thread::Builder::new().name("heartbeat".into()).spawn(move || {
            while beating.send(&Frame(vec![0; LENGTH_BYTES])).is_ok() {
                thread::sleep(HEARTBEAT);
            }
        })?;
        let socket = link.socket.clone();
        let reader = thread::Builder::new().name("link".into()).spawn(move || {
            let mut stream = BufReader::new(&*socket);
            loop {
                match read(&mut stream, MAX_MESSAGE_BYTES) {
                    Ok(Some(message)) => deliver(Ok(message)),
                    Ok(None) => {}
                    Err(error) => return deliver(Err(error)),
                }
            }
        })?;
        Ok((link, reader))
    }

    pub fn send(&self, frame: &Frame) -> io::Result<()> {
        let _turn = self.turn.lock();
        // After part of a frame, nothing more could be understood.
        frame.write_to(&*self.socket).inspect_err(|_| self.close())
    }

    /// Tells the other side that nothing more will come, and stops the heartbeat.
    pub fn close(&self) {
        // This fails only if the link has ended already.
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc::{Receiver, channel};

    use super::*;

    fn start(stream: UnixStream, timeout: Duration) -> (Link, Receiver<io::Result<String>>) {
        let (sender, received) = channel();
        (Link::start(stream.into(), timeout, move |message| drop(sender.send(message))).unwrap().0, received)
    }

    #[test]
    fn messages_arrive_whole_and_in_order_and_then_the_end() {
        let (left, right) = UnixStream::pair().unwrap();
        let (link, _) = start(left, Duration::from_secs(600));
        let (_, received) = start(right, Duration::from_secs(600));
        let messages = [String::new(), "x".repeat(3 << 20), "last".into()];
        messages.iter().for_each(|message| link.send(&Frame::of(message).unwrap()).unwrap());
        link.close();
        assert!(received.iter().take(3).map(Result::unwrap).eq(messages));
        assert_eq!(describe(&received.recv().unwrap().unwrap_err(), Duration::ZERO), "has ended");
    }

    #[test]
    fn a_side_without_a_heartbeat_is_silent() {
        let timeout = Duration::from_millis(20);
        let (left, _right) = UnixStream::pair().unwrap();
        let (_, received) = start(left, timeout);
        assert_eq!(describe(&received.recv().unwrap().unwrap_err(), timeout), "has been silent for 20ms");
    }
}
