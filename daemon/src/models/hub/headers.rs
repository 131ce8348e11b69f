//! Fetches only the start of a file of weights, which says all that the loader checks before it packs.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, anyhow};
use gptoss_engine::convert::gguf;

use super::retry::{Backoff, Failure};
use super::{Hub, Listing, RemoteFile};
use crate::http_client::root_cause;

/// It holds the header of any published shard.
const FIRST_BYTES: u64 = 256 << 10;
/// The most that safetensors allows.
const MAX_HEADER_BYTES: u64 = 100_000_000;

impl Hub {
    /// Writes a sparse file into `folder` that has the size and the header of `remote`, and no weights.
    pub fn fetch_header(&self, listing: &Listing, remote: &RemoteFile, folder: &Path) -> anyhow::Result<()> {
        let is_gguf = remote.name.ends_with(".gguf");
        let mut start =
            self.fetch_start(listing, remote, if is_gguf { gguf::MAX_HEADER_BYTES } else { FIRST_BYTES })?;
        if !is_gguf && let Some(&length) = start.first_chunk() {
            let header_bytes = u64::from_le_bytes(length).saturating_add(length.len() as u64);
            if (FIRST_BYTES + 1..=MAX_HEADER_BYTES).contains(&header_bytes) {
                start = self.fetch_start(listing, remote, header_bytes)?;
            }
        }
        let path = folder.join(&remote.name);
        let written = File::create(&path)
            .and_then(|mut file| file.write_all(&start).and_then(|()| file.set_len(remote.size)));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// The first `bytes` of the file, or all of a shorter one.
    fn fetch_start(&self, listing: &Listing, remote: &RemoteFile, bytes: u64) -> anyhow::Result<Vec<u8>> {
        let bytes = bytes.min(remote.size);
        let Some(last_byte) = bytes.checked_sub(1) else { return Ok(Vec::new()) };
        let url = self.url(&listing.path_of(remote));
        let attempt = || {
            let broke_off =
                |cause: &str| Failure::transient(anyhow!("the header of {} broke off: {cause}", remote.name));
            let mut start = vec![0; bytes as usize];
            let mut response = self.get(&url, Some(&format!("0-{last_byte}")))?;
            response.read_exact(&mut start).map_err(|error| broke_off(&root_cause(&error)))?;
            Ok(start)
        };
        Backoff::LONG.retry(attempt)
    }
}
