//! Secrets, as the value of a setting or as the contents of a file that a setting names.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::value::{Context, Invalid, Value};

/// Servers take no longer header than this.
const MAX_FILE_BYTES: u64 = 8 << 10;

/// A value that neither the log nor an error shows. It is written `none` when there is none.
#[derive(Clone, PartialEq)]
pub struct Secret(pub Option<String>);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret")
    }
}

impl Value for Secret {
    const MAY_HOLD_SECRET: bool = true;
    const IS_SECRET: bool = true;

    fn summary() -> String {
        "`none`, text".into()
    }

    fn expected() -> String {
        "none, or the secret as one word".into()
    }

    fn parse(text: &str, _: &Context) -> Result<Self, Invalid> {
        Ok(Self((!text.eq_ignore_ascii_case("none")).then(|| text.to_owned())))
    }
}

/// Reads a file that holds one key. An error completes a sentence about the file, and never quotes from it.
pub fn read_secret_file(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| {
        let user = rustix::process::geteuid().as_raw();
        format!("cannot be read: {error}; let the daemon's user read it (uid {user})")
    })?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let key = text.trim();
    let is_one_word = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_one_word || bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("must hold the key and nothing else".into());
    }
    Ok(key.to_owned())
}
