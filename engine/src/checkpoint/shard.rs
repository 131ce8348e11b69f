//! One memory-mapped safetensors file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use memmap2::{Advice, Mmap, UncheckedAdvice};
use rustix::io::Errno;
use safetensors::tensor::Metadata;
use safetensors::{SafeTensorError, SafeTensors};

use super::CheckpointError;

pub struct Shard {
    pub path: PathBuf,
    file: File,
    map: Mmap,
    pub header: Metadata,
    data_start: usize,
    /// Taken before anything was read.
    pub stamp: Stamp,
}

/// Size, and the times of the last write and the last change: any rewrite of the file moves one.
pub type Stamp = [i64; 5];

pub fn stamp(file: &File) -> std::io::Result<Stamp> {
    let status = file.metadata()?;
    Ok([status.size() as i64, status.mtime(), status.mtime_nsec(), status.ctime(), status.ctime_nsec()])
}

/// Fails if `file`, which is at `path`, has changed since it had the stamp `before`.
pub fn check_stamp(file: &File, before: Stamp, path: &Path) -> Result<(), CheckpointError> {
    if stamp(file).is_ok_and(|now| now == before) { Ok(()) } else { Err(CheckpointError::changed(path)) }
}

/// Maps a whole file for reading.
pub fn map(file: &File) -> std::io::Result<Mmap> {
    // SAFETY: the mapping is read-only, and its bytes are only ever read as numbers, for which every pattern
    // is valid. We replace files by renaming and never rewrite them; a stranger who cuts one short ends the
    // process with SIGBUS.
    unsafe { Mmap::map(file) }
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self, CheckpointError> {
        let unreadable = |error| CheckpointError::unreadable(path, &error);
        let file = File::open(path).map_err(unreadable)?;
        let stamp = stamp(&file).map_err(unreadable)?;
        let map = map(&file).map_err(unreadable)?;
        let (header_bytes, header) = SafeTensors::read_metadata(&map)
            .map_err(|error| CheckpointError::new(path, diagnose(&map, &error)))?;
        Ok(Self { path: path.to_owned(), file, map, header, data_start: 8 + header_bytes, stamp })
    }

    /// `range` counts from the start of the data, as the header's offsets do.
    pub fn data(&self, range: Range<usize>) -> &[u8] {
        &self.map[self.data_start..][range]
    }

    /// Reads `range` in. Where the file has been cut this fails, whereas touching the bytes would end the process.
    pub fn fetch(&self, range: Range<usize>) -> Result<(), CheckpointError> {
        match self.map.advise_range(Advice::PopulateRead, self.data_start + range.start, range.len()) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::FAULT) => {
                Err(CheckpointError::changed(&self.path))
            }
            // Before Linux 5.14 there is no such call, and the bytes come when they are touched.
            _ => Ok(()),
        }
    }

    pub fn check_unchanged(&self) -> Result<(), CheckpointError> {
        check_stamp(&self.file, self.stamp, &self.path)
    }

    /// Lets go of the memory behind `range`, so that weights are not resident twice. Both calls are hints.
    pub fn release(&self, range: Range<usize>) {
        let start = self.data_start + range.start;
        // SAFETY: in a read-only file mapping the pages come back with the same bytes when next touched.
        let _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, range.len()) };
        let len = std::num::NonZero::new(range.len() as u64);
        let _ = rustix::fs::fadvise(&self.file, start as u64, len, rustix::fs::Advice::DontNeed);
    }
}

fn diagnose(bytes: &[u8], error: &SafeTensorError) -> String {
    if bytes.starts_with(b"version https://git-lfs") {
        return "it is a Git LFS pointer, not the weights; run `git lfs pull` there, or use `gptoss pull`"
            .into();
    }
    let cause = match error {
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => {
            format!(
                "its {} bytes are not the size that its header gives, as after a cut download",
                bytes.len()
            )
        }
        error => format!("it has no valid safetensors header ({error})"),
    };
    format!("{cause}; delete it and fetch it again")
}
