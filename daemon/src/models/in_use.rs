//! Keeps `gptoss rm` from a model that any daemon has loaded, or will load at its next request.
//!
//! A daemon holds shared locks on what it uses, and a removal needs exclusive ones. That works without a bus and
//! between users, and the system frees the locks however a daemon ends.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use gptoss_engine::checkpoint::Checkpoint;

/// The locks are held until this is dropped.
#[derive(Default)]
pub struct InUse(Vec<File>);

impl InUse {
    /// A lock that cannot be had is no reason not to serve, so that is only logged.
    pub fn add(&mut self, path: &Path) {
        match File::open(path).and_then(|file| Ok(file.try_lock_shared().map(|()| file)?)) {
            Ok(file) => self.0.push(file),
            Err(error) => {
                tracing::warn!("cannot lock {}, so `gptoss rm` may remove it: {error}", path.display())
            }
        }
    }

    /// As [`Self::add`], but it outwaits a removal that has begun, after which `path` may be gone.
    pub(super) fn after_any_removal(path: &Path) -> Self {
        let mut in_use = Self::default();
        if let Ok(file) = File::open(path)
            && matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
        {
            tracing::info!("waiting for a removal of {}", path.display());
            in_use.0.extend(file.lock_shared().map(|()| file));
        }
        in_use.add(path);
        in_use
    }

    /// An adapter needs its base too.
    pub fn add_checkpoint(&mut self, checkpoint: &Checkpoint) {
        self.add(checkpoint.folder());
        checkpoint.base_folder().into_iter().for_each(|base| self.add(base));
    }

    /// Locks the files and not their folder, whose lock is for packing.
    pub fn add_kernel_ready_copy(&mut self, folder: &Path) {
        files_in(folder).iter().for_each(|file| self.add(file));
    }

    /// Keeps daemons from a checkpoint and its kernel-ready copy. Returns `None` if one has either in use.
    pub(super) fn exclude(checkpoint: &Path, kernel_ready_copy: Option<&Path>) -> Option<Self> {
        let mut paths = vec![checkpoint.to_owned(), checkpoint.join("original")];
        paths.extend(kernel_ready_copy.into_iter().flat_map(files_in));
        let mut locks = Vec::new();
        for file in paths.iter().filter_map(|path| File::open(path).ok()) {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return None,
                // On a file system without locks, no daemon holds one either.
                Ok(()) | Err(TryLockError::Error(_)) => locks.push(file),
            }
        }
        Some(Self(locks))
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
