//! Models on disk: finding the one that the settings mean, and pulling, importing, listing and removing them.

mod bases;
mod contents;
mod copying;
pub mod demo;
mod hub;
mod import;
mod in_use;
mod inventory;
mod locations;
mod ollama;
mod other_copies;
mod ownership;
mod progress;
mod pull;
mod select;
pub(crate) mod space;
mod staging;
mod weights;

use std::path::{Path, PathBuf};

use anyhow::ensure;
use gptoss_engine::checkpoint::CheckpointError;
use gptoss_engine::generation_config;
use gptoss_engine::request::SamplingParams;

pub use in_use::InUse;
pub use inventory::{Entry, EntryKind, bytes_in};
pub use locations::ModelStore;
pub use ownership::handing_over;
pub use select::{Missing, Unservable, counterpart, engine_options, select, select_replacing};
pub use weights::TuneChoices;

use crate::settings::{HubModel, ModelName, name_of_folder};

/// A model on disk.
#[derive(Clone, Debug)]
pub struct Installed {
    /// The name that the API serves it under.
    pub name: String,
    /// What the checkpoint says that it is, as the demo does.
    pub description: Option<String>,
    /// The folder that holds `config.json`.
    pub folder: PathBuf,
}

impl Installed {
    fn new(name: String, folder: PathBuf) -> Self {
        Self { name, description: contents::description(&folder), folder }
    }

    pub fn is_draft_model(&self) -> bool {
        contents::is_draft_model(&self.folder)
    }

    /// The sampling of a request that names none.
    pub fn default_sampling(&self) -> Result<SamplingParams, CheckpointError> {
        if let Some(sampling) = generation_config::read(&self.folder)? {
            return Ok(sampling);
        }
        // The demo that version 0.1.0 converted has no such file.
        if self.description.as_deref() == Some(demo::DESCRIPTION) {
            return Ok(generation_config::parse(&demo::sampling()).expect("the demo's sampling is valid"));
        }
        Ok(SamplingParams::default())
    }

    /// Its repository on the hub if it is served under one's name, else its folder. Benchmarks look for the
    /// tokenizer there.
    pub fn root(&self) -> String {
        match HubModel::parse(&self.name) {
            Some(HubModel::Repository(repository)) => repository.to_string(),
            _ => self.folder.display().to_string(),
        }
    }

    /// Checks only that the folder exists. The loader has better messages for what is wrong inside it.
    fn in_folder(folder: &Path) -> anyhow::Result<Self> {
        ensure!(
            folder.exists(),
            Unservable::NotInstalled(format!(
                "there is no folder {}; give a checkpoint's folder, ORG/REPO or one of {}",
                folder.display(),
                ModelName::KNOWN.join(", ")
            ))
        );
        let folder = contents::whole_checkpoint(folder).unwrap_or_else(|| folder.to_owned());
        Ok(Self::new(name_of_folder(&folder), std::path::absolute(folder)?))
    }
}

impl std::fmt::Display for Installed {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} in {}", self.name, self.folder.display())?;
        self.description.iter().try_for_each(|description| write!(out, ": {description}"))
    }
}
