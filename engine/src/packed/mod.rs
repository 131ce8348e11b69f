//! The kernel-ready weights: written once from the checkpoint into the cache folder, and mapped from then on.
//!
//! A file is its sections, then a trailer that names the format, the state of the checkpoint and the file's own
//! date, and ends with the digests of the sections. It gets its name only when it is whole and on disk, and is written
//! again whenever the trailer does not match. Each rank of a split model has files of its own, with only its share.

mod audit;
mod balance;
mod contents;
mod convert;
mod cut;
mod other_dense;
mod pages;
mod seal;

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

pub use audit::{Auditable, yield_to_all_other_work};
pub(crate) use contents::{Contents, Layout, Section, view};
use convert::{ConvertError, convert};
use gptoss_kernels::layout::balance::column_scales;
use gptoss_kernels::{Bytes, Shape, Share, WeightDtype, Weights};
pub use other_dense::bytes_beyond;
pub use pages::Pages;
pub use seal::{Damage, Seal};
use sha2::{Digest, Sha256};

use crate::checkpoint::{Checkpoint, CheckpointError, Origin, Role};
use crate::files;
use crate::progress::{LoadStage, Progress};
use crate::units::Size;

/// Changes with the layout of a matrix or a file, or with how weights are rounded.
pub(crate) const FORMAT: &str = "gptoss packed 4\n";
/// The verdicts that are measured on the kernel-ready weights, and kept beside them.
pub(crate) const DENSE_VERDICT: &str = "dense.json";
pub(crate) const KNOWN_ANSWERS_VERDICT: &str = "known-answers.json";

#[derive(Debug, thiserror::Error)]
pub enum PackError {
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error("the kernel-ready weights need {needed} in {}, which has {free} free; make room, or set cache.folder", folder.display())]
    NoRoom { folder: PathBuf, needed: Size, free: Size },
    #[error("cannot keep the kernel-ready weights in {}: {error}; set cache.folder to a writable folder with room", folder.display())]
    Storage { folder: PathBuf, error: io::Error },
    #[error("cannot pack weights in memory: {0}")]
    Memory(io::Error),
    #[error("the load was cancelled")]
    Cancelled,
}

/// At most the disk space that the kernel-ready files of a checkpoint of this size take, with one `model.dense`.
pub fn estimate(checkpoint_bytes: u64) -> u64 {
    checkpoint_bytes
}

pub fn bytes(shape: &Shape, dense: WeightDtype, share: Share) -> u64 {
    Contents::of(shape, dense, share).iter().map(|contents| contents.bytes() as u64).sum()
}

/// Those of `bytes` that `checkpoint` does not share with a base.
pub fn own_bytes(checkpoint: &Checkpoint, dense: WeightDtype) -> u64 {
    let [experts, others] = Contents::of(checkpoint.shape(), dense, Share::WHOLE);
    let has_own_experts = checkpoint.origin_of_experts().folder == checkpoint.folder();
    (others.bytes() + if has_own_experts { experts.bytes() } else { 0 }) as u64
}

/// Those of `bytes` that are read at every step: all but the embedding, in which the host looks rows up.
pub fn bytes_before_embedding(shape: &Shape, dense: WeightDtype, share: Share) -> u64 {
    Contents::of(shape, dense, share).iter().map(|contents| contents.bytes_before_embedding() as u64).sum()
}

/// Where everything derived from the checkpoint in `checkpoint_folder`, a canonical path, is kept.
pub fn folder(cache_folder: &Path, checkpoint_folder: &Path) -> PathBuf {
    let digest = format!("{:x}", Sha256::digest(checkpoint_folder.as_os_str().as_bytes()));
    let name = checkpoint_folder.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().take(40).collect();
    cache_folder.join("packed").join(format!("{name}-{}", &digest[..16]))
}

/// The files of the experts that have been packed, whole or in shares. An adapter that leaves them alone has its base's.
pub fn files_of_experts(cache_folder: &Path, checkpoint: &Checkpoint) -> Vec<PathBuf> {
    let entries =
        fs::read_dir(folder(cache_folder, checkpoint.origin_of_experts().folder)).into_iter().flatten();
    let is_of_experts =
        |entry: &fs::DirEntry| entry.file_name().as_bytes().starts_with(contents::EXPERTS.as_bytes());
    entries.flatten().filter(is_of_experts).map(|entry| entry.path()).collect()
}

/// The weights, and the files that they are views of.
pub struct Packed {
    pub weights: Weights,
    pub pages: Pages,
    pub seals: Vec<Seal>,
    share: Share,
    sections: Vec<(Section, Bytes)>,
}

impl Packed {
    /// For weights that are in no file, and whose columns are not scaled.
    pub(crate) fn in_memory(weights: Weights, share: Share) -> Self {
        Self { weights, pages: Pages::default(), seals: Vec::new(), share, sections: Vec::new() }
    }

    pub fn dense(&self) -> WeightDtype {
        self.weights.layers[0].output.matrix.dtype()
    }

    /// What each column of the LM head was multiplied by, and the final norm's weight for it divided by.
    pub fn lm_head_scales(&self) -> Vec<f32> {
        let hidden = self.weights.shape.hidden;
        let wanted = (Role::FinalNorm, Layout::Exponents(hidden));
        let found = self.sections.iter().find(|(section, _)| (section.role, section.layout) == wanted);
        found.map_or_else(|| vec![1.0; hidden], |(_, exponents)| column_scales(exponents))
    }
}

/// Frees the disk space of the dense weights in one dtype. Whoever has them mapped keeps them.
pub(crate) fn remove_dense(checkpoint: &Checkpoint, dense: WeightDtype, share: Share, cache_folder: &Path) {
    let [_, contents] = Contents::of(checkpoint.shape(), dense, share);
    let path = folder(cache_folder, checkpoint.folder()).join(contents.file_name);
    if let Err(error) = fs::remove_file(&path) {
        tracing::warn!("cannot remove {path:?}, which is no longer used: {error}");
    }
}

fn pack_error(
    checkpoint: &Checkpoint,
    error: ConvertError,
    of_write: impl Fn(io::Error) -> PackError,
) -> PackError {
    match error {
        // What a change leaves may look like damage.
        ConvertError::Checkpoint(error) => checkpoint.check_unchanged().err().unwrap_or(error).into(),
        ConvertError::Write(error) => of_write(error),
        ConvertError::Cancelled => PackError::Cancelled,
    }
}

/// Maps the weights, packing first whatever is missing or stale.
pub fn open(
    checkpoint: &Checkpoint,
    dense: WeightDtype,
    share: Share,
    cache_folder: &Path,
    progress: &Progress,
) -> Result<Packed, PackError> {
    let files = files_of(checkpoint, dense, share, cache_folder);
    if files.iter().any(|file| file.current().is_none()) {
        pack(checkpoint, &files, progress)?;
    }
    if progress.is_cancelled() {
        return Err(PackError::Cancelled);
    }
    let mut mapped = Vec::new();
    let mut pages = Pages::default();
    let mut seals = Vec::new();
    for file in &files {
        let failure = |error| file.failure(error);
        let seal =
            file.current().ok_or_else(|| failure(io::Error::other("they changed while they were opened")))?;
        let handle = seal.file().try_clone().map_err(failure)?;
        let bytes = pages.map(handle, file.contents.bytes_before_embedding()).map_err(failure)?;
        seals.push(seal);
        for section in &file.contents.sections {
            mapped.push((section.clone(), bytes.slice(section.range.clone())));
        }
    }
    let weights = view(&share.shape(checkpoint.shape()), mapped.clone());
    Ok(Packed { weights, pages, seals, share, sections: mapped })
}

/// The seals of those files that [`open`] would use as they are.
pub fn current(checkpoint: &Checkpoint, dense: WeightDtype, share: Share, cache_folder: &Path) -> Vec<Seal> {
    files_of(checkpoint, dense, share, cache_folder).iter().filter_map(PackedFile::current).collect()
}

/// The bytes that [`open`] would have to write.
pub fn bytes_to_pack(checkpoint: &Checkpoint, dense: WeightDtype, share: Share, cache_folder: &Path) -> u64 {
    let files = files_of(checkpoint, dense, share, cache_folder);
    files.iter().filter(|file| file.current().is_none()).map(|file| file.contents.bytes() as u64).sum()
}

/// Checks the files of one model against their digests, for as long as `should_go_on` says so. A damaged file is
/// removed, so that the next load packs it again.
pub fn verify(seals: &[Seal], should_go_on: impl Fn() -> bool) -> Result<(), Damage> {
    let mut outcome = Ok(());
    for seal in seals {
        let Err(damage) = seal.verify(&should_go_on) else { continue };
        if let Err(error) = seal.remove_file() {
            tracing::warn!("cannot remove {:?}, which is damaged: {error}", seal.path());
        }
        outcome = outcome.and(Err(damage));
    }
    if outcome.is_err() {
        seals.iter().filter_map(|seal| seal.path().parent()).for_each(forget_verdicts);
    }
    outcome
}

/// Removes the verdicts in `folder`, which may have been measured on damaged weights. Most often it has none.
pub(crate) fn forget_verdicts(folder: &Path) {
    for name in [DENSE_VERDICT, KNOWN_ANSWERS_VERDICT] {
        let _ = fs::remove_file(folder.join(name));
    }
}

/// One kernel-ready file, which need not exist.
struct PackedFile {
    contents: Contents,
    folder: PathBuf,
    /// Of the weights that it is packed from.
    fingerprint: [u8; 32],
}

fn files_of(
    checkpoint: &Checkpoint,
    dense: WeightDtype,
    share: Share,
    cache_folder: &Path,
) -> [PackedFile; 2] {
    let file = |contents, origin: Origin| PackedFile {
        contents,
        folder: folder(cache_folder, origin.folder),
        fingerprint: origin.fingerprint,
    };
    let [experts, others] = Contents::of(checkpoint.shape(), dense, share);
    [file(experts, checkpoint.origin_of_experts()), file(others, checkpoint.origin())]
}

fn pack(checkpoint: &Checkpoint, files: &[PackedFile; 2], progress: &Progress) -> Result<(), PackError> {
    // Every process locks a base's folder before an adapter's, so no two wait for each other.
    let mut locks = Vec::new();
    for of_folder in files.chunk_by(|left, right| left.folder == right.folder) {
        locks.push(lock(&of_folder[0].folder, progress).map_err(|error| of_folder[0].failure(error))?);
    }
    let stale: Vec<&PackedFile> = files.iter().filter(|file| file.current().is_none()).collect();
    let Some(last) = stale.last() else { return Ok(()) };
    // They are of no use now, and their space may be needed. Most often they do not exist.
    for file in &stale {
        let _ = fs::remove_file(file.partial_path());
        let _ = fs::remove_file(file.path());
    }

    let needed = Size(stale.iter().map(|file| file.contents.bytes() as u64).sum());
    let disk = rustix::fs::statvfs(&last.folder).map_err(|error| last.failure(error.into()))?;
    let free = Size(disk.f_bavail.saturating_mul(disk.f_frsize));
    if free < needed {
        return Err(PackError::NoRoom { folder: last.folder.clone(), needed, free });
    }
    progress.report(LoadStage::StartingToPack { size: needed, folder: last.folder.clone() });
    let start = Instant::now();
    for file in stale {
        file.write(checkpoint, progress)?;
    }
    tracing::info!("packed in {:.1} s", start.elapsed().as_secs_f64());
    Ok(())
}

/// Keeps two processes from packing into one folder at once.
fn lock(folder: &Path, progress: &Progress) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let lock = File::open(folder)?;
    if lock.try_lock().is_err() {
        progress.report(LoadStage::WaitingToPack { folder: folder.to_owned() });
        lock.lock()?;
    }
    Ok(lock)
}

impl PackedFile {
    fn path(&self) -> PathBuf {
        self.folder.join(&self.contents.file_name)
    }

    fn partial_path(&self) -> PathBuf {
        self.folder.join("partial")
    }

    fn failure(&self, error: io::Error) -> PackError {
        PackError::Storage { folder: self.folder.clone(), error }
    }

    /// The trailer up to its digests.
    fn label(&self, modified: i64) -> Vec<u8> {
        [FORMAT.as_bytes(), &self.fingerprint, &modified.to_le_bytes()].concat()
    }

    /// The file, if it is whole, as we wrote it, and of its weights as they are now.
    fn current(&self) -> Option<Seal> {
        let file = File::open(self.path()).ok()?;
        let label = self.label(file.metadata().ok()?.mtime());
        let mut trailer = vec![0; label.len() + size_of::<u32>() * self.contents.windows()];
        file.read_exact_at(&mut trailer, self.contents.bytes() as u64).ok()?;
        let digests = trailer.strip_prefix(&label[..])?.as_chunks().0;
        let digests = digests.iter().map(|&digest| u32::from_le_bytes(digest)).collect();
        Seal::new(file, self.path(), self.contents.bytes(), digests).ok()
    }

    fn write(&self, checkpoint: &Checkpoint, progress: &Progress) -> Result<(), PackError> {
        let contents = &self.contents;
        let partial = files::create_partial(&self.partial_path()).map_err(|error| self.failure(error))?;
        let file = partial.as_file();
        let digests = balance::measure(checkpoint, contents, progress)
            .and_then(|exponents| convert(checkpoint, contents, &exponents, file, progress))
            .map_err(|error| pack_error(checkpoint, error, |error| self.failure(error)))?;
        checkpoint.check_unchanged()?;
        // In the past, so that any later write moves it, and even, since some file systems keep no finer dates.
        let modified = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(2) & !1;
        let mut trailer = self.label(modified as i64);
        trailer.extend(digests.into_iter().flat_map(u32::to_le_bytes));
        file.write_all_at(&trailer, contents.bytes() as u64)
            .and_then(|()| file.set_modified(UNIX_EPOCH + Duration::from_secs(modified)))
            .map_err(|error| self.failure(error))?;
        files::publish(partial, &self.path()).map_err(|error| self.failure(error))
    }
}
