//! The secret that a leader and its workers share, and the proofs that are made from it.

use std::path::Path;
use std::{fs, io};

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::files::{read_secret_file, write_atomically};

/// Whoever records a handshake can try guesses against it at leisure.
const MIN_BYTES: usize = 24;

pub struct Secret(String);

impl Secret {
    /// An error gives the rule that `word` breaks.
    pub fn parse(word: &str) -> Result<Self, String> {
        if word.len() < MIN_BYTES || !word.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!("a secret is one word of at least {MIN_BYTES} ASCII characters"));
        }
        Ok(Self(word.to_owned()))
    }

    /// An error names the cause and the cure.
    pub fn read(path: &Path) -> Result<Self, String> {
        let shown = path.display();
        let cure = "give what `gptoss worker secret` prints on the leader to `gptoss worker secret --stdin` on each worker";
        if path.try_exists().is_ok_and(|exists| !exists) {
            return Err(format!("there is no secret in {shown}; {cure}"));
        }
        let word = read_secret_file(path).map_err(|problem| format!("{shown} {problem}"))?;
        Self::parse(&word)
            .map_err(|rule| format!("{shown} is too short, since {rule}; remove it, and {cure}"))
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
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |saved: &str| fs::write(file.path(), saved).map(|()| Secret::read(file.path())).unwrap();
        for saved in [format!("{word}\n"), format!("\u{feff}{word}\r\n"), format!("  {word} \n\n")] {
            assert_eq!(read(&saved).unwrap().as_str(), word);
        }
        for saved in ["", "\n", &word[1..], &format!("{word}\n{word}")] {
            assert!(read(saved).is_err(), "{saved:?}");
        }
    }
}
