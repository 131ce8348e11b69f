//! Small files: writing one so that a reader, or a start after a crash, finds either all of it or what was there before,
//! and reading one that holds a secret.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// Servers take no longer header than this.
const MAX_SECRET_BYTES: u64 = 8 << 10;

/// Reads a file that holds one key. An error completes a sentence about the file, and never quotes from it.
pub fn read_secret_file(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SECRET_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| {
        let user = rustix::process::geteuid().as_raw();
        format!("cannot be read: {error}; let the daemon's user read it (uid {user})")
    })?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let key = text.trim();
    let is_one_word = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_one_word || bytes.len() as u64 > MAX_SECRET_BYTES {
        return Err("must hold the key and nothing else".into());
    }
    Ok(key.to_owned())
}

/// Replaces the file at `path` with `bytes`, and gives it the permissions `mode`. Its folder must exist.
///
/// Only the owner can read the bytes until they are whole, and they are on disk when this returns.
pub fn write_atomically(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let mut partial = NamedTempFile::new_in(folder_of(path))?;
    partial.write_all(bytes)?;
    partial.as_file().set_permissions(Permissions::from_mode(mode))?;
    publish(partial, path)
}

/// Starts a file that is too large to write in one call. Dropping it removes it.
///
/// Unlike a random name, the fixed `path` lets the next attempt reclaim what a killed process left.
pub(crate) fn create_partial(path: &Path) -> io::Result<NamedTempFile> {
    let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
    tempfile::Builder::new().prefix(name).rand_bytes(0).make_in(folder_of(path), |path| File::create(path))
}

/// Gives a finished file its name. The file is synced first and its folder after, so the name never leads to
/// part of the file.
pub(crate) fn publish(partial: NamedTempFile, path: &Path) -> io::Result<()> {
    partial.as_file().sync_all()?;
    partial.persist(path)?;
    File::open(folder_of(path))?.sync_all()
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_is_replaced_whole_with_its_mode_and_nothing_is_left_beside_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_atomically(&path, b"the first and longer text", 0o644).unwrap();
        write_atomically(&path, b"second", 0o640).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"second");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
