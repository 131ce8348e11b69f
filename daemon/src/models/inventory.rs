//! Lists everything of gptoss that takes disk space, and removes it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use gptoss_engine::packed;

use super::contents::{is_gpt_oss, is_marked_as_ours, whole_checkpoint};
use super::staging::{PARTIAL, try_lock};
use super::{InUse, ModelStore};
use crate::settings::{HubModel, did_you_mean, name_of_folder};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EntryKind {
    Installed,
    /// In the Hugging Face cache, which gptoss never changes.
    Borrowed,
    /// In the models folder, but it lacks a file.
    Damaged,
    /// A pull or an import that has not ended.
    Partial,
    /// The kernel-ready copy of a checkpoint that is elsewhere, or gone.
    DerivedOnly,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Entry {
    pub name: String,
    pub kind: EntryKind,
    pub folder: PathBuf,
    pub bytes: u64,
    /// The size of the kernel-ready copy.
    pub derived_bytes: u64,
    #[serde(skip)]
    derived_folder: Option<PathBuf>,
}

impl Entry {
    pub fn is_servable(&self) -> bool {
        matches!(self.kind, EntryKind::Installed | EntryKind::Borrowed)
    }

    /// Whether the checkpoint in `folder` is this one.
    pub fn holds(&self, folder: &Path) -> bool {
        let Ok(own) = self.folder.canonicalize() else { return false };
        folder.canonicalize().is_ok_and(|other| other == own || other == own.join("original"))
    }

    /// Fails if a daemon has this model loaded. Hold the result while the model is removed.
    pub fn keep_from_daemons(&self) -> anyhow::Result<InUse> {
        InUse::exclude(&self.folder, self.derived_folder.as_deref()).with_context(|| {
            format!(
                "{} is loaded by a running daemon, or will be at its next request, or an adapter is being installed on \
                 it; have the daemon `gptoss use` another model or `gptoss unload`, or stop it, first",
                self.name
            )
        })
    }

    /// An entry for a kernel-ready copy whose checkpoint is not among the others.
    fn derived_only(folder: PathBuf) -> Self {
        Self {
            name: folder.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            kind: EntryKind::DerivedOnly,
            bytes: 0,
            derived_bytes: bytes_in(&folder),
            derived_folder: Some(folder.clone()),
            folder,
        }
    }
}

/// The folders in `parent` that are not hidden, sorted.
fn folders_in(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut folders: Vec<PathBuf> = visible.map(|entry| entry.path()).filter(|path| path.is_dir()).collect();
    folders.sort();
    folders
}

/// A link to a file counts as that file, as in the Hugging Face cache. No link to a folder is followed.
pub fn bytes_in(folder: &Path) -> u64 {
    let mut total = 0;
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            total += bytes_in(&entry.path());
        } else if let Ok(file) = fs::metadata(entry.path())
            && file.is_file()
        {
            // A sparse file takes only its blocks, which `stat` counts in units of 512 bytes.
            total += file.len().min(file.blocks() * 512);
        }
    }
    total
}

impl ModelStore {
    pub fn inventory(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for folder in folders_in(&self.folder) {
            if whole_checkpoint(&folder).is_some() {
                entries.push(self.entry(name_of_folder(&folder), EntryKind::Installed, folder));
            } else if is_marked_as_ours(&folder) {
                // `model.folder` may hold other things too.
                entries.push(self.entry(name_of_folder(&folder), EntryKind::Damaged, folder));
            }
        }
        for folder in folders_in(&self.folder.join(PARTIAL)) {
            entries.push(self.entry(name_of_folder(&folder), EntryKind::Partial, folder));
        }
        for repository in self.hugging_face_cache.iter().flat_map(|cache| folders_in(cache)) {
            let name = name_of_folder(&repository.join("snapshots/any"));
            if let Some(model) = HubModel::parse(&name)
                && let Some(folder) = self.find_borrowed(&model)
                && is_gpt_oss(&folder)
            {
                entries.push(self.entry(name, EntryKind::Borrowed, folder));
            }
        }
        for folder in folders_in(&self.cache_folder.join("packed")) {
            if entries.iter().all(|entry| entry.derived_folder.as_ref() != Some(&folder)) {
                entries.push(Entry::derived_only(folder));
            }
        }
        entries
    }

    fn entry(&self, name: String, kind: EntryKind, folder: PathBuf) -> Entry {
        let checkpoint = whole_checkpoint(&folder).unwrap_or_else(|| folder.clone()).canonicalize().ok();
        let derived_folder = checkpoint.map(|checkpoint| packed::folder(&self.cache_folder, &checkpoint));
        Entry {
            name,
            kind,
            bytes: bytes_in(&folder),
            derived_bytes: derived_folder.as_deref().map_or(0, bytes_in),
            folder,
            derived_folder,
        }
    }

    /// All that `inventory` lists under `name`, in any spelling.
    pub fn entries_named(&self, name: &str) -> anyhow::Result<Vec<Entry>> {
        let plain = HubModel::parse(name).map_or(name.to_owned(), |model| model.to_string());
        let (named, others): (Vec<_>, Vec<_>) =
            self.inventory().into_iter().partition(|entry| entry.name == plain);
        if named.is_empty() {
            let names = others.iter().map(|entry| entry.name.as_str());
            bail!(
                "there is no {name:?} in {self}; `gptoss models` lists what there is{}",
                did_you_mean(name, names)
            );
        }
        Ok(named)
    }

    /// Returns the bytes that it freed. A borrowed checkpoint stays, and of a linked folder only the link goes.
    pub fn remove(&self, entry: &Entry) -> anyhow::Result<u64> {
        if matches!(entry.kind, EntryKind::Borrowed | EntryKind::DerivedOnly) {
            return remove_derived(entry);
        }
        let folder_name = entry.folder.file_name().unwrap_or_default().to_string_lossy();
        let Some(_lock) = try_lock(&self.folder, &folder_name).with_context(|| self.unwritable())? else {
            bail!("{} is being pulled; stop that first", entry.name);
        };
        let checkpoint_bytes = if entry.folder.is_symlink() { 0 } else { entry.bytes };
        let derived_bytes = remove_derived(entry)?;
        remove_folder(&entry.folder)?;
        Ok(checkpoint_bytes + derived_bytes)
    }
}

fn remove_derived(entry: &Entry) -> anyhow::Result<u64> {
    if let Some(folder) = &entry.derived_folder
        && folder.exists()
    {
        remove_folder(folder)?;
    }
    Ok(entry.derived_bytes)
}

fn remove_folder(folder: &Path) -> anyhow::Result<()> {
    fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))
}
