//! Notices when a file of weights that is in use is no longer what was packed: by its date at every step, and by
//! its digests when they are checked.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::num::NonZero;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use gptoss_kernels::DeviceError;
use rustix::fs::{Advice, fadvise};
use serde::{Deserialize, Serialize};

use super::convert::WINDOW_BYTES;
use crate::checkpoint::stamp;

/// The state of a file when it was mapped. Clones are of the same open file.
#[derive(Clone)]
pub struct Seal(Arc<Sealed>);

struct Sealed {
    file: File,
    path: PathBuf,
    state: FileState,
    /// The size of the file without its trailer.
    bytes: usize,
    /// The CRC-32 of each window, as it was in memory when it was packed.
    digests: Vec<u32>,
    is_in_doubt: AtomicBool,
}

#[derive(Debug, PartialEq)]
struct FileState {
    bytes: u64,
    modified: SystemTime,
}

fn state(file: &File) -> io::Result<FileState> {
    let status = file.metadata()?;
    Ok(FileState { bytes: status.len(), modified: status.modified()? })
}

/// A kernel-ready file does not hold what was packed.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{finding}")]
pub struct Damage {
    /// No two ranks of a split model have the same, since its name holds the rank.
    pub path: PathBuf,
    /// The damage in words.
    pub finding: String,
}

impl Damage {
    fn in_window(path: &Path, offset: usize, cause: impl Display) -> Self {
        let mebibytes = WINDOW_BYTES >> 20;
        let finding =
            format!("{} is damaged in the {mebibytes} MiB from byte {offset}: {cause}", path.display());
        Self { path: path.to_owned(), finding }
    }
}

impl Seal {
    pub(super) fn new(file: File, path: PathBuf, bytes: usize, digests: Vec<u32>) -> io::Result<Self> {
        let state = state(&file)?;
        Ok(Self(Arc::new(Sealed { file, path, state, bytes, digests, is_in_doubt: AtomicBool::new(false) })))
    }

    pub(super) fn file(&self) -> &File {
        &self.0.file
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Tells this file from any other, and from an earlier one in its place.
    pub fn fingerprint(&self) -> String {
        format!("{:?} {:?}", self.path(), stamp(self.file()).ok())
    }

    /// A write moves the date before it changes a byte, so whatever was computed before this passes is right.
    /// Removing or replacing the file is harmless: its mapping keeps the old bytes.
    pub fn check(&self) -> Result<(), DeviceError> {
        if state(self.file()).is_ok_and(|now| now == self.0.state) {
            return Ok(());
        }
        Err(DeviceError::Failed(format!(
            "another program changed {} while it was in use; the next start writes it again",
            self.path().display()
        )))
    }

    /// Notes that the model has computed something that sound weights would not give.
    pub(crate) fn raise_doubt(&self) {
        self.0.is_in_doubt.store(true, Ordering::Relaxed);
    }

    /// Whether doubt was raised since the last call.
    pub fn take_doubt(&self) -> bool {
        self.0.is_in_doubt.swap(false, Ordering::Relaxed)
    }

    /// Reads the file and compares it with its digests, for as long as `should_go_on` says so.
    pub fn verify(&self, should_go_on: impl Fn() -> bool) -> Result<(), Damage> {
        let Sealed { file, path, bytes, digests, .. } = &*self.0;
        let mut buffer = vec![0; 1 << 20];
        for (offset, &digest) in (0..).step_by(WINDOW_BYTES).zip(digests).take_while(|_| should_go_on()) {
            let end = (offset + WINDOW_BYTES).min(*bytes);
            let mut hasher = crc32fast::Hasher::new();
            for start in (offset..end).step_by(buffer.len()) {
                let length = buffer.len().min(end - start);
                let piece = &mut buffer[..length];
                file.read_exact_at(piece, start as u64)
                    .map_err(|error| Damage::in_window(path, offset, error))?;
                hasher.update(piece);
            }
            // Weights that were copied to a GPU must not come back into memory. Pages that are mapped stay.
            let _ = fadvise(file, offset as u64, NonZero::new((end - offset) as u64), Advice::DontNeed);
            if hasher.finalize() != digest {
                return Err(Damage::in_window(path, offset, "they differ from their digest"));
            }
        }
        Ok(())
    }

    /// Removes the file, so that the next load packs it again. One that has taken its place already stays.
    pub(super) fn remove_file(&self) -> io::Result<()> {
        let own = self.file().metadata()?;
        match self.path().metadata() {
            Ok(named) if (named.dev(), named.ino()) == (own.dev(), own.ino()) => fs::remove_file(self.path()),
            _ => Ok(()),
        }
    }
}
