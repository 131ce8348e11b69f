//! The prefix cache on disk, which outlasts an unload and a restart. See docs/internals/disk-cache.md.
//!
//! A [`DiskCache`] belongs to the daemon, so that it can erase pages while no model is loaded. An engine reaches it
//! through a [`ModelPages`], whose threads do all the waiting for the disk.

mod folder;
mod index;
mod model_pages;
mod names;
mod page_file;
mod reading;
mod source;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use folder::Folder;
use index::{Entry, Index};
pub(crate) use model_pages::{ModelPages, PendingWrite};
pub use names::Fingerprint;
use names::{PageId, Tag};
use parking_lot::{Mutex, RwLock};
pub(crate) use reading::{ReadPage, Reading};
use source::Sources;
pub(crate) use source::{Label, Source};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskOptions {
    /// One daemon's own.
    pub folder: PathBuf,
    /// The most bytes that are kept. Zero turns the cache off, and erases it.
    pub size: u64,
    /// A page is erased once no request has used it for this long.
    pub age: Duration,
    /// The most bytes that are written on one day, in UTC.
    pub daily_writes: u64,
    /// Whether requests with `store: false` are written too.
    pub keeps_unstored: bool,
}

/// Which pages to erase.
#[derive(Clone, Copy)]
pub enum Erasure<'a> {
    Everything,
    /// Those that were written for the response with this id.
    Response(&'a str),
    /// Those of every API key whose id is not among these.
    KeysExcept(&'a [&'a str]),
}

/// Clones are handles to the same cache. The default is off until it is configured.
#[derive(Clone, Default)]
pub struct DiskCache(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// The engine's thread takes this lock, so nobody holds it while waiting for the disk.
    state: Mutex<State>,
    /// Each write holds this shared, from its choice of room until its file is in the index or gone again. Whoever
    /// opens the folder or erases from it holds it alone, and so misses no file.
    files: RwLock<()>,
}

#[derive(Default)]
struct State {
    options: Option<DiskOptions>,
    /// The folder that the options name has yet to be opened.
    is_stale: bool,
    /// The last attempt at that failed, and was logged.
    is_shut_out: bool,
    /// An erasure could not reach the folder, so all its pages go once it can be opened.
    owes_erasure: bool,
    /// `None` while the cache is off.
    folder: Option<Arc<Folder>>,
    index: Index,
    sources: Sources,
}

impl DiskCache {
    /// Does not block. A new folder or size takes effect at the next call that may block.
    pub fn configure(&self, options: DiskOptions) {
        let mut state = self.0.state.lock();
        state.is_stale |= state.options.as_ref() != Some(&options);
        if !options.keeps_unstored {
            state.sources.erase_where(|source| source.declines_storage);
        }
        state.options = Some(options);
    }

    /// The size of all pages on disk, as the index counts it.
    #[cfg(test)]
    pub(crate) fn bytes(&self) -> u64 {
        self.0.state.lock().index.bytes()
    }

    /// Whether any page, on disk or still to be written, is from a request with an API key.
    pub fn has_keys(&self) -> bool {
        self.has_key(|key| key != Tag::NONE)
    }

    fn has_key(&self, is_sought: impl Fn(Tag) -> bool) -> bool {
        let state = self.0.state.lock();
        state.index.keys().chain(state.sources.keys()).any(is_sought)
    }

    /// Erases the pages that are too old or too many. It blocks, and is meant to be called every few seconds.
    pub fn tidy(&self) {
        self.notice_deletion();
        self.open();
        let mut state = self.0.state.lock();
        let (Some(folder), Some(options)) = (state.folder.clone(), state.options.clone()) else { return };
        let mut removed = state.index.take_unused_since(SystemTime::now() - options.age);
        while state.index.bytes() > options.size {
            removed.extend(state.index.take_next_to_evict());
        }
        drop(state);
        folder.remove(&removed);
    }

    /// Erases pages from the disk, and keeps their copies in memory from being written. It blocks until they are gone.
    pub fn erase(&self, erasure: Erasure<'_>) {
        self.open();
        // Revocations need no such debt, since they are looked for again and again.
        if !matches!(erasure, Erasure::KeysExcept(_)) {
            let mut state = self.0.state.lock();
            state.owes_erasure |= state.is_shut_out;
        }
        match erasure {
            Erasure::Everything => self.erase_where(|_, _| true),
            Erasure::Response(id) => {
                let erased = Tag::of(Some(id));
                self.erase_where(|_, response| response == erased);
            }
            Erasure::KeysExcept(ids) => {
                let kept: Vec<Tag> = ids.iter().map(|&id| Tag::of(Some(id))).collect();
                let is_revoked = |key| key != Tag::NONE && !kept.contains(&key);
                // Mostly no key is revoked, and then this neither holds up the writes nor visits each page.
                if self.has_key(is_revoked) {
                    self.erase_where(|key, _| is_revoked(key));
                }
            }
        }
    }

    /// `is_erased` gets the tags of a key and a response.
    fn erase_where(&self, is_erased: impl Fn(Tag, Tag) -> bool) {
        self.0.state.lock().sources.erase_where(|source| is_erased(source.key, source.response));
        let _no_writes = self.0.files.write();
        let mut state = self.0.state.lock();
        let removed = state.index.take_where(|entry| is_erased(entry.key, entry.response));
        let Some(folder) = state.folder.clone() else { return };
        drop(state);
        folder.remove(&removed);
    }

    /// Starts afresh if the owner has deleted the folder.
    fn notice_deletion(&self) {
        let folder = self.0.state.lock().folder.clone();
        if folder.is_some_and(|folder| folder.is_deleted()) {
            let _no_writes = self.0.files.write();
            self.close();
            self.0.state.lock().is_stale = true;
        }
    }

    /// Brings the folder and the index in line with the options. After a failure the next call tries again, since the
    /// daemon that has the folder may only be finishing its stop.
    fn open(&self) {
        if !self.0.state.lock().is_stale {
            return;
        }
        let _no_writes = self.0.files.write();
        let state = self.0.state.lock();
        let Some(options) = state.options.clone().filter(|_| state.is_stale) else { return };
        let is_in_place = state.folder.as_ref().is_some_and(|folder| folder.path() == options.folder);
        drop(state);

        let mut outcome = Ok(());
        if !is_in_place {
            self.close();
            outcome = self.open_folder(&options);
        }
        if options.size == 0 {
            self.close();
        }
        let mut state = self.0.state.lock();
        if let (Err(error), false) = (&outcome, state.is_shut_out) {
            tracing::warn!(
                "the prefix cache is not kept on disk while {:?} cannot be used: {error}",
                options.folder
            );
        }
        state.is_shut_out = outcome.is_err();
        state.is_stale = outcome.is_err() || state.options != Some(options);
    }

    fn open_folder(&self, options: &DiskOptions) -> io::Result<()> {
        if options.size == 0 && !options.folder.exists() {
            return Ok(());
        }
        let folder = Folder::open(&options.folder)?;
        let mut unwanted = folder.list()?;
        let mut index = Index::default();
        if !std::mem::take(&mut self.0.state.lock().owes_erasure) {
            unwanted = unwanted.into_iter().filter_map(|entry| index.insert(entry)).collect();
        }
        folder.remove(&unwanted);
        let mut state = self.0.state.lock();
        state.folder = Some(Arc::new(folder));
        state.index = index;
        Ok(())
    }

    /// Leaves the folder empty, since no later erasure would reach it.
    fn close(&self) {
        let mut state = self.0.state.lock();
        let Some(folder) = state.folder.take() else { return };
        let removed = state.index.take_where(|_| true);
        drop(state);
        folder.remove(&removed);
    }

    /// Writes a page, and evicts what it must for that. Returns false if a limit leaves no room for it. Blocks.
    fn write(&self, entry: Entry, source: &Source, contents: &[u8]) -> io::Result<bool> {
        let _writing = self.0.files.read();
        let state = self.0.state.lock();
        let (Some(folder), Some(options)) = (state.folder.clone(), state.options.clone()) else {
            return Ok(false);
        };
        drop(state);
        if source.is_erased() || entry.used < SystemTime::now() - options.age {
            return Ok(false);
        }
        if !folder.has_allowance(entry.bytes, options.daily_writes) {
            return Err(io::Error::other("today's cache.disk_writes is used up"));
        }

        let spare = folder.spare_bytes()?;
        let mut state = self.0.state.lock();
        let limit = options.size.min(state.index.bytes().saturating_add_signed(spare));
        let mut evicted = Vec::new();
        let has_room = state.index.reserve(&entry, limit, &mut evicted);
        drop(state);
        folder.remove(&evicted);
        if !has_room {
            return Ok(false);
        }

        let written = folder.write(&entry, contents);
        let mut state = self.0.state.lock();
        state.index.end_reservation(&entry);
        written?;
        let stale = if source.is_erased() { Some(entry) } else { state.index.insert(entry) };
        drop(state);
        // A file of the same name has been replaced, and must stay.
        if let Some(stale) = stale.filter(|stale| source.is_erased() || stale.path() != entry.path()) {
            folder.remove(&[stale]);
        }
        Ok(true)
    }

    /// The contents of a page, or `None` if it is gone or damaged. Blocks.
    fn read(&self, id: PageId) -> Option<Vec<u8>> {
        let state = self.0.state.lock();
        let folder = state.folder.clone()?;
        let entry = *state.index.get(id)?;
        drop(state);
        let read = folder.read(&entry);
        read.inspect_err(|error| tracing::warn!("a page of the prefix cache on disk is lost: {error}")).ok()
    }
}
