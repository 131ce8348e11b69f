//! Where installed models are: our own folder, and the Hugging Face cache.

use std::cmp::Reverse;
use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;

use super::contents::{flaw, is_gpt_oss, whole_checkpoint};
use super::hub::hugging_face_cache;
use super::progress::ProgressCallback;
use super::space::{self, Need};
use super::staging::{MENDING, PARTIAL};
use super::{Installed, TuneChoices, handing_over};
use crate::settings::{Environment, HubModel, Repository, Settings, SettingsError, name_of_folder};

/// The installed models. It displays as the folders that it searches.
#[derive(Clone)]
pub struct ModelStore {
    /// Our own models folder.
    pub(super) folder: PathBuf,
    /// The folder for the kernel-ready copy of each model.
    pub(super) cache_folder: PathBuf,
    pub(super) environment: Environment,
    /// Models in here are "borrowed": gptoss reads them, and never changes them.
    pub(super) hugging_face_cache: Option<PathBuf>,
    pub(super) on_progress: Option<ProgressCallback>,
    pub(super) choices: TuneChoices,
}

impl ModelStore {
    pub fn new(settings: &Settings) -> Result<Self, SettingsError> {
        Ok(Self {
            folder: settings.models_folder()?,
            cache_folder: settings.cache_folder()?,
            environment: settings.environment.clone(),
            hugging_face_cache: hugging_face_cache(&settings.environment),
            on_progress: None,
            choices: TuneChoices::default(),
        })
    }

    /// Pulls and imports will pass each line of their progress to `callback`.
    pub fn reporting_to(self, callback: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(callback)), ..self }
    }

    /// Pulls and imports will treat a fine-tune as `choices` say.
    pub fn choosing(self, choices: TuneChoices) -> Self {
        Self { choices, ..self }
    }

    /// A model that lacks any of its files is not installed.
    pub fn find(&self, model: &HubModel) -> Option<Installed> {
        let folder = match self.find_own(model) {
            Some(folder) => folder,
            // The administrator acts for the service, which cannot see a cache in someone's home.
            None if self.environment.is_administrator() => return None,
            None => self.find_borrowed(model)?,
        };
        Some(Installed::new(model.to_string(), std::path::absolute(&folder).unwrap_or(folder)))
    }

    pub(super) fn find_own(&self, model: &HubModel) -> Option<PathBuf> {
        whole_checkpoint(&self.folder.join(model.folder_name()))
    }

    /// What is wrong with our own copy of a model, if there is one.
    pub(super) fn damage(&self, model: &HubModel) -> Option<String> {
        let folder = self.folder.join(model.folder_name());
        if std::fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_some()) {
            return flaw(&folder);
        }
        let marker = self.folder.join(PARTIAL).join(model.folder_name()).join(MENDING);
        marker.exists().then(|| "the pull that mends it has not ended".to_owned())
    }

    pub(super) fn find_borrowed(&self, model: &HubModel) -> Option<PathBuf> {
        let HubModel::Repository(repository) = model else { return None };
        snapshots(self.hugging_face_cache.as_ref()?, repository)
            .iter()
            .find_map(|place| whole_checkpoint(place))
    }

    /// A cache that is mounted into a container often belongs to another user, and then only looks empty.
    pub(super) fn warn_of_unreadable_cache(&self, model: &HubModel) {
        let (HubModel::Repository(repository), Some(cache)) = (model, &self.hugging_face_cache) else {
            return;
        };
        let listing = std::fs::read_dir(folder_in_cache(cache, repository).join("snapshots"));
        if listing.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            let user = rustix::process::geteuid().as_raw();
            let cache = cache.display();
            tracing::warn!(
                "cannot look for {model} in {cache}; to use a copy in there, let uid {user} read it"
            );
        }
    }

    /// The gpt-oss that was installed last. A draft model does not count.
    pub(super) fn newest(&self) -> Option<Installed> {
        let entries = std::fs::read_dir(&self.folder).ok()?.flatten();
        let candidates = entries.filter_map(|entry| {
            let model = HubModel::parse(&name_of_folder(&entry.path()))?;
            let installed = self.find(&model).filter(|found| is_gpt_oss(&found.folder))?;
            let modified = entry.metadata().and_then(|folder| folder.modified()).ok()?;
            Some((modified, installed))
        });
        candidates.max_by_key(|(modified, _)| *modified).map(|(_, installed)| installed)
    }

    /// Checks that the disks have room for `new_bytes` more of a checkpoint, and for its kernel-ready copy.
    pub(super) fn check_space(&self, new_bytes: u64, copy_bytes: u64) -> anyhow::Result<()> {
        space::check(&[
            Need { bytes: new_bytes, folder: &self.folder, purpose: "the model", setting: "model.folder" },
            Need {
                bytes: copy_bytes,
                folder: &self.cache_folder,
                purpose: "the kernel-ready copy that the first start writes",
                setting: "cache.folder",
            },
        ])
    }

    /// Runs `work`, and sees to it that what root writes of `model` belongs to the folder's owner.
    pub(super) fn handing_over<Done>(&self, model: &HubModel, work: impl FnOnce() -> Done) -> Done {
        handing_over(&self.folder, &[PARTIAL, &model.folder_name()], work)
    }

    /// Makes `folder`, without whatever a process that was killed has left in it.
    pub(super) fn make_empty(&self, folder: &Path) -> anyhow::Result<()> {
        if folder.exists() {
            std::fs::remove_dir_all(folder).with_context(|| self.unwritable())?;
        }
        std::fs::create_dir_all(folder).with_context(|| self.unwritable())
    }

    /// The context for an error in writing to the models folder.
    pub(super) fn unwritable(&self) -> String {
        format!("cannot write to {} (model.folder chooses another)", self.folder.display())
    }
}

impl fmt::Display for ModelStore {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.folder.display())?;
        let is_for_the_service = self.environment.is_administrator() || self.environment.is_service();
        match &self.hugging_face_cache {
            Some(cache) if !is_for_the_service => write!(out, " or {}", cache.display()),
            _ => Ok(()),
        }
    }
}

fn folder_in_cache(cache: &Path, repository: &Repository) -> PathBuf {
    cache.join(format!("models--{}", repository.folder_name()))
}

/// A repository's snapshots in the Hugging Face cache: that of the main branch, and then the others, newest first.
pub(super) fn snapshots(cache: &Path, repository: &Repository) -> Vec<PathBuf> {
    let root = folder_in_cache(cache, repository);
    let main = std::fs::read_to_string(root.join("refs/main")).unwrap_or_default();
    let Ok(entries) = std::fs::read_dir(root.join("snapshots")) else { return Vec::new() };
    let mut entries: Vec<_> = entries.flatten().collect();
    entries.sort_by_cached_key(|entry| {
        let is_main = entry.file_name() == main.trim();
        let modified = entry.metadata().and_then(|metadata| metadata.modified()).ok();
        Reverse((is_main, modified))
    });
    entries.iter().map(|entry| entry.path()).collect()
}
