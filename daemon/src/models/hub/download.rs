//! Fetches files, several at once. Each is resumed where it stopped, tried again when it breaks, and checked
//! against its hash.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, anyhow, bail};
use gptoss_engine::parallel;
use reqwest::{StatusCode, header};
use sha2::digest::DynDigest;
use url::Url;

use super::listing::Hash;
use super::retry::{Backoff, Failure};
use super::{Hub, Listing, RemoteFile, header_text};
use crate::http_client::root_cause;
use crate::models::progress::Progress;

const BUFFER_BYTES: usize = 1 << 20;
/// One connection to the hub's storage rarely fills a fast line.
const FILES_AT_ONCE: usize = 4;

/// A file on disk and the hash of its bytes so far.
struct Partial<'a> {
    remote: &'a RemoteFile,
    path: &'a Path,
    file: File,
    length: u64,
    digest: Box<dyn DynDigest>,
    /// Another file has failed for good, so this one is left for the next pull.
    is_abandoned: &'a AtomicBool,
}

fn new_digest(remote: &RemoteFile) -> Box<dyn DynDigest> {
    match remote.hash {
        Hash::Sha256(_) => Box::new(sha2::Sha256::default()),
        Hash::GitBlob(_) => {
            let mut digest = Box::new(sha1::Sha1::default());
            digest.update(format!("blob {}\0", remote.size).as_bytes());
            digest
        }
    }
}

impl<'a> Partial<'a> {
    /// Hashes what an earlier pull left, so that nothing on disk is taken on trust.
    fn open(
        remote: &'a RemoteFile,
        path: &'a Path,
        is_abandoned: &'a AtomicBool,
        progress: &Progress,
    ) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        if file.metadata()?.len() > remote.size {
            file.set_len(0)?;
        }
        let mut partial = Self { remote, path, file, length: 0, digest: new_digest(remote), is_abandoned };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = partial.file.read(&mut buffer)? {
            partial.hash(&buffer[..count], progress);
        }
        Ok(partial)
    }

    fn hash(&mut self, bytes: &[u8], progress: &Progress) {
        self.digest.update(bytes);
        self.length += bytes.len() as u64;
        progress.advance(bytes.len() as u64);
    }

    fn append(&mut self, bytes: &[u8], progress: &Progress) -> anyhow::Result<()> {
        self.file.write_all(bytes).with_context(|| cannot_write(self.path))?;
        self.hash(bytes, progress);
        Ok(())
    }

    fn clear(&mut self, progress: &Progress) -> anyhow::Result<()> {
        self.file.set_len(0).and_then(|()| self.file.rewind()).with_context(|| cannot_write(self.path))?;
        progress.go_back(self.length);
        self.length = 0;
        self.digest = new_digest(self.remote);
        Ok(())
    }

    fn wants_more(&self) -> bool {
        self.length < self.remote.size && !self.is_abandoned.load(Ordering::Relaxed)
    }

    fn has_its_hash(&self) -> bool {
        let (Hash::Sha256(expected) | Hash::GitBlob(expected)) = &self.remote.hash;
        let found: String =
            self.digest.box_clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        found == *expected
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {} (once that is cured, another pull goes on from here)", path.display())
}

impl Hub {
    /// On success the files are in `folder`, whole, verified and on the disk.
    pub fn download(
        &self,
        listing: &Listing,
        files: &[RemoteFile],
        folder: &Path,
        progress: &Progress,
    ) -> anyhow::Result<()> {
        let has_failed = AtomicBool::new(false);
        parallel::on_threads(FILES_AT_ONCE, files.len(), |index, _: &mut ()| {
            let outcome = self.download_file(listing, &files[index], folder, &has_failed, progress);
            outcome.inspect_err(|_| has_failed.store(true, Ordering::Relaxed))
        })
    }

    fn download_file(
        &self,
        listing: &Listing,
        remote: &RemoteFile,
        folder: &Path,
        is_abandoned: &AtomicBool,
        progress: &Progress,
    ) -> anyhow::Result<()> {
        let url = self.url(&listing.path_of(remote));
        let path = folder.join(&remote.name);
        let mut partial =
            Partial::open(remote, &path, is_abandoned, progress).with_context(|| cannot_write(&path))?;
        progress.start_file(&remote.name);
        for is_last_try in [false, true] {
            self.fetch_all(&url, &mut partial, progress)?;
            // The error of the file that failed is the pull's.
            if is_abandoned.load(Ordering::Relaxed) {
                return Ok(());
            }
            if partial.has_its_hash() {
                return partial.file.sync_all().with_context(|| cannot_write(&path));
            }
            partial.clear(progress)?;
            if !is_last_try {
                progress.warn(&format!("{} has the wrong hash; fetching it from the start", remote.name));
            }
        }
        bail!(
            "{} came with the wrong hash again and was discarded; check HF_ENDPOINT and any proxy, then pull again",
            remote.name
        )
    }

    /// Fetches what `partial` lacks. It gives up only after many failures in a row that brought no new byte.
    fn fetch_all(&self, url: &Url, partial: &mut Partial, progress: &Progress) -> anyhow::Result<()> {
        let mut backoff = Backoff::LONG;
        let mut furthest = partial.length;
        while partial.wants_more() {
            let Err(failure) = self.fetch_rest(url, partial, progress) else { break };
            if partial.length > furthest {
                furthest = partial.length;
                backoff = Backoff::LONG;
            }
            backoff.wait_to_retry(failure, |message| progress.warn(message))?;
        }
        Ok(())
    }

    /// Makes one range request for the rest of the file.
    fn fetch_rest(&self, url: &Url, partial: &mut Partial, progress: &Progress) -> Result<(), Failure> {
        let RemoteFile { name, size, .. } = partial.remote;
        let rest = (partial.length > 0).then(|| format!("{}-", partial.length));
        let response = self.get(url, rest.as_deref())?;
        let range = header_text(&response, header::CONTENT_RANGE).unwrap_or_default();
        if response.status() != StatusCode::PARTIAL_CONTENT {
            // The server sends the whole file, whether or not a range was asked for.
            partial.clear(progress)?;
        } else if !range.starts_with(&format!("bytes {}-", partial.length)) {
            partial.clear(progress)?;
            return Err(Failure::transient(anyhow!(
                "the server sent another part of {name} than was asked for"
            )));
        }

        let broke_off = |offset: u64, cause: &str| {
            Failure::transient(anyhow!("{name} broke off at byte {offset} of {size}: {cause}"))
        };
        let mut body = response.take(size - partial.length);
        let mut buffer = vec![0; BUFFER_BYTES];
        while partial.wants_more() {
            match body.read(&mut buffer) {
                Ok(0) => return Err(broke_off(partial.length, "the server sent no more")),
                Ok(count) => partial.append(&buffer[..count], progress)?,
                Err(error) => return Err(broke_off(partial.length, &root_cause(&error))),
            }
        }
        Ok(())
    }
}
