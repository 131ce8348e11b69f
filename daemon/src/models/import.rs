//! Adopts weights that are on this machine already, by the same steps as a pull.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use gptoss_engine::convert::gguf::stem_of;

use super::contents::{self, whole_checkpoint};
use super::locations::snapshots;
use super::staging::{IMPORTED, PARTIAL, lock, make_way, publish};
use super::weights::{Kind, Original};
use super::{Installed, ModelStore, ollama};
use crate::settings::{HubModel, ModelName, name_of_folder};

const NOT_IN_OLLAMA: &str = "no such model in Ollama's store; if that store is elsewhere, name it in OLLAMA_MODELS, \
    and if it is its service's, use sudo";

impl ModelStore {
    /// `from` is a path, a repository in the Hugging Face cache, or a name of Ollama's. `served_as` replaces the name
    /// that it gives.
    pub fn import(&self, from: &str, served_as: Option<&HubModel>) -> anyhow::Result<Installed> {
        let path = self.environment.expand_home(Path::new(from)).unwrap_or_else(|| from.into());
        // An adapter or a GGUF has no `config.json`, so a folder called gpt-oss-20b would pass for the published model.
        let named = match Kind::in_folder(&path) {
            Some(_) => Some(ModelName::Folder(path)),
            None => ModelName::name_or_folder(from, path),
        };
        let path = match &named {
            Some(ModelName::Folder(path)) if path.exists() => Some(std::path::absolute(path)?),
            Some(ModelName::Hub(model)) => self.in_hugging_face_cache(model),
            _ => None,
        };
        let Some(path) = path.or_else(|| ollama::find_manifest(&self.environment, from)) else {
            return Err(self.absence(from, named.as_ref()));
        };
        match ollama::store_of(&path) {
            Some(store) => {
                let original = ollama::original(store, &path)?;
                self.import_original(&original, Some(ollama::served_name(&path)), served_as)
            }
            None => {
                let path = whole_checkpoint(&path).unwrap_or(path);
                self.import_original(&Original::at(&path), None, served_as)
            }
        }
    }

    /// A whole checkpoint, or else a snapshot with an adapter or a GGUF.
    fn in_hugging_face_cache(&self, model: &HubModel) -> Option<PathBuf> {
        let HubModel::Repository(repository) = model else { return None };
        self.find_borrowed(model).or_else(|| {
            let snapshots = snapshots(self.hugging_face_cache.as_ref()?, repository);
            snapshots
                .into_iter()
                .find(|folder| matches!(Kind::in_folder(folder), Some(Kind::Adapter | Kind::Gguf(_))))
        })
    }

    fn absence(&self, from: &str, named: Option<&ModelName>) -> anyhow::Error {
        let Some(ModelName::Hub(model)) = named else {
            return anyhow!("there is no file or folder {from:?}, and {NOT_IN_OLLAMA}");
        };
        let cache = self.hugging_face_cache.as_deref().unwrap_or(Path::new("~/.cache/huggingface/hub"));
        let mut message = format!(
            "there is no whole {model} in {}; give its folder, or fetch it with `gptoss pull {model}`",
            cache.display()
        );
        // Only Ollama writes a name with a colon.
        if from.contains(':') {
            message += &format!("\nThere is {NOT_IN_OLLAMA}");
        }
        for command in self.commands_for_other_copies(model) {
            message += &format!("\nAnother program has a copy: {command}");
        }
        anyhow::Error::msg(message)
    }

    /// `own_name` is what the original is called where its path does not say.
    pub(super) fn import_original(
        &self,
        original: &Original,
        own_name: Option<String>,
        served_as: Option<&HubModel>,
    ) -> anyhow::Result<Installed> {
        let model = match served_as {
            Some(model) => model.clone(),
            None => default_name(&original.path, own_name)?,
        };
        ensure!(
            self.find_own(&model).is_none(),
            "{model} is installed already; remove it with `gptoss rm {model}`, or give another name with --as"
        );
        self.handing_over(&model, || self.adopt(&model, original))
    }

    /// Links, copies or converts `original` into the models folder, as `model`.
    pub(super) fn adopt(&self, model: &HubModel, original: &Original) -> anyhow::Result<Installed> {
        let _lock = lock(&self.folder, model).with_context(|| self.unwritable())?;
        let target = self.folder.join(model.folder_name());
        let partial = self.folder.join(PARTIAL).join(model.folder_name());
        let staging = partial.join(IMPORTED);
        ensure!(make_way(&target), "{} is in the way; remove it with `gptoss rm {model}`", target.display());
        self.make_empty(&staging)?;
        tracing::info!("importing {model} from {}", original.path.display());
        let staged = self.examine(original, &staging).and_then(|weights| {
            let _base = self.stage(&weights, &staging)?;
            publish(&staging, &target).with_context(|| self.unwritable())
        });
        if let Err(error) = staged {
            let _ = fs::remove_dir_all(&staging);
            // The partial folder stays if it holds the files of an unfinished pull.
            let _ = fs::remove_dir(&partial);
            return Err(error.context(format!("cannot import {model}")));
        }
        fs::remove_dir_all(&partial).with_context(|| self.unwritable())?;
        Ok(Installed::new(model.to_string(), std::path::absolute(target)?))
    }
}

/// The name of what is imported from `path` without `--as`.
pub(super) fn default_name(path: &Path, own_name: Option<String>) -> anyhow::Result<HubModel> {
    let name = own_name.unwrap_or_else(|| stem_of(&name_of_folder(path)).to_owned());
    // A file or folder called gpt-oss-20b takes the published model's place only if it is in the published format.
    let is_checkpoint = contents::check(path).is_ok();
    let named = HubModel::parse(&name)
        .filter(|model| is_checkpoint || !ModelName::KNOWN.contains(&&*model.to_string()));
    // A plain name has no owner, and every model in the folder needs a name that `use` can take.
    match named.or_else(|| HubModel::parse(&format!("local/{name}"))) {
        Some(model) => Ok(model),
        None => bail!("{name:?} cannot be a model's name; give one with --as ORG/NAME"),
    }
}
