//! What a worker reads from anyone who can reach its port.

use std::io::{self, Read, Write};

use gptoss_engine::group::Secret;
use gptoss_engine::group::handshake::{self, HandshakeError, Request};

/// Gives `input`, and keeps what it is sent.
struct Peer<'a> {
    input: &'a [u8],
    output: Vec<u8>,
}

impl Read for Peer<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer)
    }
}

impl Write for Peer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn secret() -> Secret {
    Secret::parse(&"1".repeat(24)).unwrap()
}

/// The worker's challenge is new each time, so no fixed input may be admitted. One is taken if it is read to its proof.
pub fn greeting(input: &[u8]) -> bool {
    let outcome = handshake::answer(Peer { input, output: Vec::new() }, &secret(), 1, Ok);
    matches!(outcome.expect_err("a stranger was admitted"), HandshakeError::Refused(_))
}

/// What a leader with the right secret once sent.
pub fn greetings() -> Vec<Vec<u8>> {
    let challenge = [&32u32.to_le_bytes()[..], &[7; 32]].concat();
    let mut worker = Peer { input: &challenge, output: Vec::new() };
    let request = Request { checkpoint: Some("/models/gpt-oss-120b".into()), taken_gpus: 0 };
    handshake::ask(&mut worker, &secret(), &request).expect_err("the worker never answers");
    vec![worker.output]
}
