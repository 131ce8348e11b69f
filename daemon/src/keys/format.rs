//! The TOML format of the file of hashes and the file of secrets.
//!
//! Format 1 has only the table `keys`. Format 2 adds `ids` and `caps`. A file that needs neither is written in
//! format 1, so that it can still be copied to a machine with an older release.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{anyhow, ensure};
use gptoss_engine::files::write_atomically;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Caps;

const LATEST_VERSION: u32 = 2;

/// Every table goes by the key's name.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tables {
    version: u32,
    /// The hash in one file, and the secret in the other.
    #[serde(default)]
    pub keys: BTreeMap<String, String>,
    /// The ids of the keys that were rotated. The id of any other key is its hash.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ids: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub caps: BTreeMap<String, Caps>,
}

/// Returns `None` if there is no file.
pub fn read(path: &Path) -> anyhow::Result<Option<Tables>> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }

    let text = match fs::read_to_string(path) {
        Ok(text) => text,
        // A link that leads nowhere is a fault, and must not open the server.
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
        Err(error) => return Err(failed("read", path, &error)),
    };
    let tables = parse::<Tables>(path, &text);
    let version = match &tables {
        Ok(tables) => tables.version,
        // A later format has tables that this one lacks, which is no damage.
        Err(_) => parse::<Header>(path, &text)?.version,
    };
    let is_known = (1..=LATEST_VERSION).contains(&version);
    ensure!(is_known, "{} is in format {version}; use the gptoss that wrote it", path.display());
    tables.map(Some)
}

fn parse<T: DeserializeOwned>(path: &Path, text: &str) -> anyhow::Result<T> {
    toml::from_str(text).map_err(|error| {
        // The parser's own message would quote the line, and so perhaps a key.
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or("");
        let line = before.matches('\n').count() + 1;
        anyhow!("{}:{line} is damaged; mend it, or delete the file and add the keys again", path.display())
    })
}

pub fn write(path: &Path, mut tables: Tables, mode: u32) -> anyhow::Result<()> {
    tables.version = if tables.ids.is_empty() && tables.caps.is_empty() { 1 } else { LATEST_VERSION };
    let text = format!("# Written by `gptoss key`.\n{}", toml::to_string(&tables)?);
    // If the path is a link, the file that it leads to is replaced and the link stays.
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    write_atomically(&path, text.as_bytes(), mode).map_err(|error| failed("write", &path, &error))
}

pub fn failed(verb: &str, path: &Path, error: &std::io::Error) -> anyhow::Error {
    let cure = match error.kind() {
        ErrorKind::PermissionDenied => {
            let user = rustix::process::geteuid().as_raw();
            format!("check that its owner and mode, and its folder's, let uid {user} {verb} it, or use sudo")
        }
        _ => "check it, or set server.keys to another file".into(),
    };
    anyhow!("cannot {verb} {}: {error}; {cure}", path.display())
}
