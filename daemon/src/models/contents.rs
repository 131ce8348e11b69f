//! Which files make a checkpoint, and whether a folder has them all.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use gptoss_engine::checkpoint::{Checkpoint, CheckpointError, Config, adapter, describes_draft_model};
use gptoss_engine::draft_sources::eagle;
use gptoss_engine::files::write_atomically;
use gptoss_engine::tokenizer::TokenizerFile;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::hub::RemoteFile;

pub const CONFIG: &str = "config.json";
pub const INDEX: &str = "model.safetensors.index.json";
pub const ONLY_SHARD: &str = "model.safetensors";
/// The JSON files that are kept if a checkpoint has them.
pub const OPTIONAL_FILES: [&str; 2] = ["generation_config.json", TokenizerFile::FILE_NAME];
/// The key of `config.json` under which a checkpoint says what it is, so that no copy loses its label.
pub const DESCRIPTION_KEY: &str = "gptoss_description";

/// What a pull fetched into a folder. It also marks the folder as one that a pull may change.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub repository: String,
    pub revision: String,
    pub files: Vec<RemoteFile>,
}

impl Receipt {
    const FILE_NAME: &str = "gptoss-pull.json";

    pub fn read(folder: &Path) -> Option<Self> {
        let receipt: Self = read_json(&folder.join(Self::FILE_NAME)).ok()?;
        receipt.files.iter().all(|file| RemoteFile::is_plain_name(&file.name)).then_some(receipt)
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        write_atomically(&folder.join(Self::FILE_NAME), &serde_json::to_vec_pretty(self)?, 0o644)
    }
}

pub fn read_json<Contents: DeserializeOwned>(path: &Path) -> io::Result<Contents> {
    parse_json(&std::fs::read_to_string(path)?)
}

pub fn parse_json<Contents: DeserializeOwned>(text: &str) -> io::Result<Contents> {
    Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
}

pub fn file_names(folder: &Path) -> io::Result<Vec<String>> {
    Ok(std::fs::read_dir(folder)?
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect())
}

/// The shards that the index in `folder` names.
pub fn indexed_shards(folder: &Path) -> io::Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    Ok(read_json::<Index>(&folder.join(INDEX))?.weight_map.into_values().collect())
}

/// `folder`, or else its `original/`, if it has every file of a checkpoint.
pub fn whole_checkpoint(folder: &Path) -> Option<PathBuf> {
    [folder.to_owned(), folder.join("original")].into_iter().find(|folder| flaw(folder).is_none())
}

/// The first file that is missing or cut, in words. Hugging Face's tools link a file into a snapshot only once
/// it is complete, so there its presence is enough.
pub fn flaw(folder: &Path) -> Option<String> {
    let base = match adapter::linked_base(folder) {
        Ok(Some(base)) => base,
        Ok(None) => return flaw_of_checkpoint(folder),
        Err(error) => return Some(error.to_string()),
    };
    let mut own_files =
        [CONFIG, adapter::SETTINGS, adapter::WEIGHTS].into_iter().map(|name| folder.join(name));
    match own_files.find(|path| !path.is_file()) {
        Some(missing) => Some(format!("{missing:?} is missing")),
        None => flaw_of_checkpoint(&base).map(|flaw| format!("of its base, {flaw}")),
    }
}

/// Whether a pull or an import made `folder`, and left a file that says so.
pub fn is_marked_as_ours(folder: &Path) -> bool {
    Receipt::read(folder).is_some() || folder.join(adapter::BASE_LINK).exists()
}

fn flaw_of_checkpoint(folder: &Path) -> Option<String> {
    let shards = indexed_shards(folder).unwrap_or_else(|_| [ONLY_SHARD.to_owned()].into());
    let mut needed = std::iter::once(CONFIG).chain(shards.iter().map(String::as_str));
    if let Some(missing) = needed.find(|name| !folder.join(name).is_file()) {
        // With an index present, the single shard is looked for only because the index could not be read.
        if missing == ONLY_SHARD && folder.join(INDEX).is_file() {
            return Some(format!("{:?} cannot be read", folder.join(INDEX)));
        }
        return Some(format!("{:?} is missing", folder.join(missing)));
    }
    Receipt::read(folder)?.files.iter().find_map(|file| {
        let path = folder.join(&file.name);
        let size = path.metadata().map_or(0, |metadata| metadata.len());
        // People edit the JSON files, so only the weights must have kept their sizes.
        let is_intact = size == file.size || (size > 0 && file.name.ends_with(".json"));
        (!is_intact).then(|| format!("{path:?} has {size} bytes, and not the {} that were pulled", file.size))
    })
}

/// Judges by `config.json` alone.
pub fn is_gpt_oss(folder: &Path) -> bool {
    read_json(&folder.join(CONFIG)).is_ok_and(|config| Config::parse(&config).is_ok())
}

pub fn is_draft_model(folder: &Path) -> bool {
    read_json(&folder.join(CONFIG)).is_ok_and(|config| describes_draft_model(&config))
}

/// Checks a model or a draft model before it is installed.
pub fn check(folder: &Path) -> Result<(), CheckpointError> {
    if is_draft_model(folder) { eagle::check_files(folder) } else { Checkpoint::open(folder).map(drop) }
}

pub fn description(folder: &Path) -> Option<String> {
    let config: serde_json::Value = read_json(&folder.join(CONFIG)).ok()?;
    Some(config[DESCRIPTION_KEY].as_str()?.replace(char::is_control, " "))
}
