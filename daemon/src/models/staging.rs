//! Where a pull or an import gathers a model's files, and how it puts them in place.
//!
//! Files gather in `.partial/NAME` inside the models folder, where nothing looks for models. One rename then
//! publishes the checked whole. So the process may be killed at any moment without leaving half a model.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use crate::settings::HubModel;

pub const PARTIAL: &str = ".partial";
/// This file marks a folder in [`PARTIAL`] as an installed model that was damaged, and moved there to be mended.
pub const MENDING: &str = ".mending";
/// An import stages in this folder, inside the model's partial folder. It may hold hard links to the originals,
/// which a pull must never write to.
pub const IMPORTED: &str = "imported";
/// A pull checks the headers of a repository's files in this folder, beside `IMPORTED`, before it fetches any weights.
pub const HEADERS: &str = "headers";
/// A pull puts what it converts into this folder, beside the files that it has fetched.
pub const CONVERTED: &str = "converted";

/// Removes `target` if it is an empty folder, and says whether its name is then free.
pub fn make_way(target: &Path) -> bool {
    fs::remove_dir(target).is_ok() || target.symlink_metadata().is_err()
}

/// Waits for any other pull of the model. The system frees the lock however its holder ends.
pub fn lock(models_folder: &Path, model: &HubModel) -> io::Result<File> {
    if let Some(lock) = try_lock(models_folder, &model.folder_name())? {
        return Ok(lock);
    }
    tracing::info!("waiting for another pull of {model}");
    let file = lock_file(models_folder, &model.folder_name())?;
    file.lock().map(|()| file)
}

/// Returns `None` if another process holds the lock.
pub fn try_lock(models_folder: &Path, name: &str) -> io::Result<Option<File>> {
    let file = lock_file(models_folder, name)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn lock_file(models_folder: &Path, name: &str) -> io::Result<File> {
    let partial = models_folder.join(PARTIAL);
    fs::create_dir_all(&partial)?;
    // No model's folder starts with a dot.
    let path = partial.join(format!(".{name}.lock"));
    // Locking needs no right to write, which the service lacks if a pull by root was killed. So the file is
    // opened for reading if it exists, and opened again if another process has just created it.
    File::open(&path)
        .or_else(|_| File::create_new(&path))
        .or_else(|error| File::open(&path).map_err(|_| error))
}

/// The files reach the disk before their new name does, so that a power cut cannot leave it on half of them.
pub fn publish(whole: &Path, target: &Path) -> io::Result<()> {
    for entry in fs::read_dir(whole)? {
        File::open(entry?.path())?.sync_all()?;
    }
    File::open(whole)?.sync_all()?;
    fs::rename(whole, target)?;
    File::open(target.join(".."))?.sync_all()
}
