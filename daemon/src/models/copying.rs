//! Links or copies the files that an import keeps as they are.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use gptoss_engine::checkpoint::{adapter, is_shard};
use gptoss_engine::units::Size;

use super::ModelStore;
use super::contents;
use super::hub::RemoteFile;
use super::progress::Progress;

/// A copy reports its progress after each piece of this size.
const PIECE_BYTES: u64 = 64 << 20;

/// One file of weights.
struct Source {
    name: String,
    /// Its path, with every link followed.
    path: PathBuf,
    metadata: Metadata,
}

impl Source {
    fn find(folder: &Path, name: String) -> anyhow::Result<Self> {
        ensure!(RemoteFile::is_plain_name(&name), "its index names {name:?}, which is outside its folder");
        let unreadable = || format!("cannot read {}", folder.join(&name).display());
        let path = folder.join(&name).canonicalize().with_context(unreadable)?;
        Ok(Self { metadata: path.metadata().with_context(unreadable)?, path, name })
    }

    /// A hard link is the same file, so nobody but its new keeper may be able to change it, and the service
    /// must be able to read it as it is.
    fn may_be_linked(&self) -> bool {
        let is_own = self.metadata.uid() == rustix::process::geteuid().as_raw();
        let others_can_write = self.metadata.mode() & 0o022 != 0;
        let all_can_read = self.metadata.mode() & 0o004 != 0;
        // An adapter is small, and its next round of training may be saved over it.
        let is_adapter = self.name == adapter::WEIGHTS;
        is_own && all_can_read && !others_can_write && !is_adapter
    }
}

/// Copies the JSON file `name` from the first of `folders` that has it, if any has. It is never linked, since people
/// edit these files.
pub fn copy_json(name: &str, folders: &[&Path], staging: &Path) -> anyhow::Result<()> {
    let Some(path) = folders.iter().map(|folder| folder.join(name)).find(|path| path.exists()) else {
        return Ok(());
    };
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    // Root follows the links in someone else's folder, and anyone can read the copies. Insisting on a JSON
    // object keeps a link from leaking another kind of file.
    contents::parse_json::<serde_json::Map<_, _>>(&text)
        .with_context(|| format!("{} is damaged; fetch it again", path.display()))?;
    fs::write(staging.join(name), text).with_context(|| format!("cannot write to {}", staging.display()))
}

/// The shards of the checkpoint in `folder`, which are the same as a pull fetches.
pub fn shard_names(folder: &Path) -> io::Result<Vec<String>> {
    if let Ok(shards) = contents::indexed_shards(folder) {
        return Ok(shards.into_iter().collect());
    }
    let names = contents::file_names(folder)?.into_iter();
    Ok(names.filter(|name| is_shard(name)).collect())
}

impl ModelStore {
    /// Puts the files `names` of `folder` into `staging`. `copy_bytes` gives the size of their kernel-ready copy from
    /// their own.
    pub(super) fn link_or_copy(
        &self,
        folder: &Path,
        names: Vec<String>,
        staging: &Path,
        copy_bytes: impl FnOnce(u64) -> u64,
    ) -> anyhow::Result<()> {
        let mut linked_bytes = 0;
        let mut to_copy = Vec::new();
        for name in names {
            let source = Source::find(folder, name)?;
            // Across disks linking fails.
            if source.may_be_linked() && fs::hard_link(&source.path, staging.join(&source.name)).is_ok() {
                linked_bytes += source.metadata.len();
            } else {
                to_copy.push(source);
            }
        }
        let bytes_to_copy: u64 = to_copy.iter().map(|source| source.metadata.len()).sum();
        self.check_space(bytes_to_copy, copy_bytes(linked_bytes + bytes_to_copy))?;
        tracing::info!("linked {}, and copying {}", Size(linked_bytes), Size(bytes_to_copy));
        let progress = Progress::new(bytes_to_copy, self.on_progress.clone());
        for source in to_copy {
            progress.start_file(&source.name);
            let failure = || format!("cannot copy {} to {}", source.path.display(), staging.display());
            copy(&source.path, &staging.join(&source.name), &progress).with_context(failure)?;
        }
        Ok(())
    }
}

fn copy(from: &Path, to: &Path, progress: &Progress) -> io::Result<()> {
    let from = File::open(from)?;
    let mut to = File::create_new(to)?;
    loop {
        match io::copy(&mut (&from).take(PIECE_BYTES), &mut to)? {
            0 => return Ok(()),
            bytes => progress.advance(bytes),
        }
    }
}
