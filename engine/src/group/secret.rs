//! The secret that a leader and its workers share, and the proofs that are made from it.

use std::io::ErrorKind;
use std::path::Path;
use std::{fs, io};

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::files::write_atomically;

/// Whoever records a handshake can try guesses against it at leisure.
const MIN_BYTES: usize = 24;

pub struct Secret(String);

impl Secret {
    /// White space around it and a byte order mark do not count. An error names the cure.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.len() < MIN_BYTES || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!("a secret is one word of at least {MIN_BYTES} ASCII characters"));
        }
        Ok(Self(text.to_owned()))
    }

    pub fn read(path: &Path) -> Result<Self, String> {
        let shown = path.display();
        let text = fs::read(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => format!(
                "there is no secret in {shown}; run `gptoss worker secret` on the leader, and give what it prints to \
                 `gptoss worker secret --stdin` on each worker"
            ),
            _ => format!("cannot read the secret in {shown}: {error}; for the service, use sudo"),
        })?;
        Self::parse(&String::from_utf8_lossy(&text)).map_err(|rule| {
            format!("{shown} holds no secret, since {rule}; replace it with `gptoss worker secret --stdin`")
        })
    }

    /// Only its owner may read the file.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        write_atomically(path, format!("{}\n", self.0).as_bytes(), 0o600)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(self.0.as_bytes()).expect("HMAC takes a key of any length");
        parts.iter().fold(mac, |mac, part| mac.chain_update(part))
    }

    pub(super) fn prove(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.mac(parts).finalize().into_bytes().into()
    }

    /// Takes the same time wherever the proof is wrong.
    pub(super) fn accepts(&self, parts: &[&[u8]], proof: &[u8; 32]) -> bool {
        self.mac(parts).verify_slice(proof).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_reads_the_same_however_it_was_saved_and_a_weak_one_is_refused() {
        let word = "0123456789abcdef01234567";
        for saved in [format!("{word}\n"), format!("\u{feff}{word}\r\n"), format!("  {word} \n\n")] {
            assert_eq!(Secret::parse(&saved).unwrap().as_str(), word);
        }
        for saved in ["", "\n", &word[1..], &format!("{word}\n{word}")] {
            assert!(Secret::parse(saved).is_err(), "{saved:?}");
        }
    }
}
