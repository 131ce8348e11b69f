//! The kinds of weights that can be installed: how each is recognised and checked, and how it gets into a folder that
//! loads. Pulls and imports share this.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use gptoss_engine::checkpoint::{Checkpoint, adapter, is_shard};
use gptoss_engine::convert::gguf::{Gguf, names_of_parts};
use gptoss_engine::convert::{Conversion, ConvertError, Loss, OffGrid, losses_of_adapter};
use gptoss_engine::options::{Share, WeightDtype};
use gptoss_engine::tokenizer::{Sources, Tokenizer, TokenizerError, TokenizerFile};
use gptoss_engine::units::Size;
use gptoss_engine::{generation_config, packed};
use serde_json::{Map, Value};

use super::contents::{self, CONFIG, INDEX, OPTIONAL_FILES};
use super::copying::{copy_json, shard_names};
use super::progress::Progress;
use super::{InUse, ModelStore};
use crate::settings::{ModelName, name_of_folder};

/// What the user has said about a fine-tune.
#[derive(Clone, Debug, Default)]
pub struct TuneChoices {
    /// The model that it was tuned from.
    pub base: Option<ModelName>,
    /// Install it even if rounding loses some of its change.
    pub accepts_loss: bool,
}

impl TuneChoices {
    /// Only `--base` says that an adapter beside a whole model is meant to be applied.
    pub(super) fn check_asks_for_adapter(&self) -> anyhow::Result<()> {
        ensure!(
            self.base.is_some(),
            "it holds both a whole model and an adapter; to apply the adapter, name its base with --base, or if it is \
             merged already, import a folder that has the other files without {}",
            adapter::WEIGHTS
        );
        Ok(())
    }
}

/// Where weights are that have not been installed.
pub struct Original {
    /// A folder, or a GGUF file.
    pub path: PathBuf,
    /// Fields of `generation_config.json` that override a GGUF's own.
    pub sampling: Map<String, Value>,
    /// It came from the hub, so a path that its files name means nothing on this machine.
    pub is_pulled: bool,
    /// It is wanted as an adapter's base, which means its whole model even if an adapter lies beside that.
    pub is_base: bool,
}

impl Original {
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned(), sampling: Map::new(), is_pulled: false, is_base: false }
    }
}

/// Weights that have passed every check that their headers allow.
pub enum Weights {
    /// A checkpoint or a draft model that loads as it is.
    Loadable(PathBuf),
    Adapter {
        folder: PathBuf,
        base: PathBuf,
        checkpoint: Box<Checkpoint>,
    },
    Convertible(Box<Conversion>),
}

impl Weights {
    /// The bytes that converting them writes.
    pub fn converted_bytes(&self) -> u64 {
        if let Self::Convertible(conversion) = self { conversion.bytes() } else { 0 }
    }

    /// At most the size of their kernel-ready copy, given that of their files.
    pub fn copy_bytes(&self, file_bytes: u64) -> u64 {
        match self {
            Self::Loadable(_) => packed::estimate(file_bytes),
            Self::Adapter { checkpoint, .. } => packed::own_bytes(checkpoint, WeightDtype::Int8),
            Self::Convertible(conversion) => {
                packed::bytes(conversion.shape(), WeightDtype::Int8, Share::WHOLE)
            }
        }
    }
}

/// What the files of a folder or a repository hold, by their names.
pub enum Kind {
    Safetensors,
    Adapter,
    /// `transformers` would apply the adapter, but people also leave one beside the model that it was merged into.
    AdapterBesideModel,
    /// The first file of each GGUF.
    Gguf(Vec<String>),
}

impl Kind {
    /// `None` if there are no weights among `names`.
    pub fn of<'a>(names: impl Iterator<Item = &'a str>) -> Option<Self> {
        let names: BTreeSet<&str> = names.filter(|name| !name.starts_with('.')).collect();
        let has_shards = names.contains(INDEX) || names.iter().any(|name| is_shard(name));
        let ggufs = names.iter().filter(|name| name.ends_with(".gguf"));
        let ggufs: BTreeSet<String> = ggufs.map(|name| names_of_parts(name).swap_remove(0)).collect();
        if has_shards && names.contains(CONFIG) {
            let has_adapter = names.contains(adapter::SETTINGS) && names.contains(adapter::WEIGHTS);
            Some(if has_adapter { Self::AdapterBesideModel } else { Self::Safetensors })
        } else if names.contains(adapter::SETTINGS) {
            Some(Self::Adapter)
        } else {
            (!ggufs.is_empty()).then(|| Self::Gguf(ggufs.into_iter().collect()))
        }
    }

    pub fn in_folder(folder: &Path) -> Option<Self> {
        Self::of(contents::file_names(folder).ok()?.iter().map(String::as_str))
    }
}

impl ModelStore {
    /// Checks `original` without reading its weights, and puts the JSON files that go with them into `staging`.
    pub(super) fn examine(&self, original: &Original, staging: &Path) -> anyhow::Result<Weights> {
        let folder = original.path.as_path();
        if folder.is_file() {
            ensure!(
                folder.extension().is_none_or(|extension| extension != "safetensors"),
                "a safetensors file needs the files beside it; import its folder, {}",
                folder.parent().unwrap_or(folder).display()
            );
            return examine_gguf(folder, &original.sampling, staging);
        }
        match Kind::in_folder(folder) {
            Some(Kind::Gguf(files)) => match &files[..] {
                [file] => examine_gguf(&folder.join(file), &original.sampling, staging),
                _ => bail!("{} holds several GGUF files; name one of {files:?}", folder.display()),
            },
            Some(Kind::Adapter) => examine_adapter(folder, self.base_of_adapter(original)?, staging),
            Some(Kind::AdapterBesideModel) if !original.is_base => {
                self.choices.check_asks_for_adapter()?;
                examine_adapter(folder, self.base_of_adapter(original)?, staging)
            }
            // The loader has the best words for a folder without weights.
            Some(Kind::Safetensors | Kind::AdapterBesideModel) | None => {
                self.examine_safetensors(folder, staging)
            }
        }
    }

    fn examine_safetensors(&self, folder: &Path, staging: &Path) -> anyhow::Result<Weights> {
        let is_draft_model = contents::is_draft_model(folder);
        let conversion = if is_draft_model { None } else { Conversion::of_dequantised(folder)? };
        if conversion.is_none() {
            contents::check(folder)?;
            ensure!(
                self.choices.base.is_none(),
                "it is a whole model in MXFP4, and needs no base; leave out --base"
            );
            for name in [CONFIG, INDEX] {
                copy_json(name, &[folder], staging)?;
            }
        }
        for name in OPTIONAL_FILES {
            copy_json(name, &[folder], staging)?;
        }
        if !is_draft_model {
            check_declarations(folder, folder)?;
        }
        Ok(conversion
            .map_or_else(|| Weights::Loadable(folder.to_owned()), |found| Weights::Convertible(found.into())))
    }

    /// Puts `weights` into `staging`, beside the files that [`Self::examine`] has put there. The result keeps
    /// `gptoss rm` from an adapter's base, so hold it until the adapter is published.
    pub(super) fn stage(&self, weights: &Weights, staging: &Path) -> anyhow::Result<InUse> {
        let copy_bytes = |file_bytes| weights.copy_bytes(file_bytes);
        match weights {
            Weights::Loadable(folder) => {
                self.link_or_copy(folder, shard_names(folder)?, staging, copy_bytes)?;
            }
            Weights::Adapter { folder, base, checkpoint } => {
                checkpoint.check_adapter_is_finite()?;
                for loss in losses_of_adapter(checkpoint)? {
                    self.judge(loss, Some(base))?;
                }
                let base = self.base_for_the_server(base, staging)?;
                let in_use = InUse::after_any_removal(&base);
                ensure!(
                    base.exists(),
                    "its base, {}, has just been removed; install that again",
                    base.display()
                );
                self.link_or_copy(folder, vec![adapter::WEIGHTS.into()], staging, copy_bytes)?;
                let digest = Checkpoint::open(&base)?.with_adapter(staging)?.sample_digest()?;
                adapter::link_base(staging, &self.link_to(&base), &digest)
                    .with_context(|| self.unwritable())?;
                return Ok(in_use);
            }
            Weights::Convertible(conversion) => {
                self.check_space(conversion.bytes(), copy_bytes(0))?;
                self.convert(conversion, staging)?;
            }
        }
        contents::check(staging)?;
        Ok(InUse::default())
    }

    fn convert(&self, conversion: &Conversion, staging: &Path) -> anyhow::Result<()> {
        let write = |off_grid| {
            tracing::info!("converting it into a checkpoint of {}", Size(conversion.bytes()));
            let progress = Progress::new(conversion.bytes(), self.on_progress.clone());
            conversion.write(staging, off_grid, |bytes| progress.advance(bytes))
        };
        // The first attempt stops at any changed weight, so that none is rounded before the loss has been stated.
        let mut outcome = write(OffGrid::Refuse);
        if matches!(outcome, Err(ConvertError::OffGrid)) {
            let base = self.base_of_export(conversion.shape())?;
            tracing::info!("its experts were changed, so all of them are read to measure the loss");
            let loss = conversion.loss(base.as_ref())?;
            let loss = loss.context("its experts changed while they were read; import it again")?;
            self.judge(loss, base.as_ref().map(Checkpoint::folder))?;
            outcome = write(OffGrid::Round);
        }
        match outcome {
            Err(error @ ConvertError::Write(_)) => Err(anyhow!(error).context(self.unwritable())),
            outcome => Ok(outcome?),
        }
    }

    /// Refuses a loss that the user has not asked for. `base` is what it was measured against.
    fn judge(&self, loss: Loss, base: Option<&Path>) -> anyhow::Result<()> {
        let against =
            base.map_or(String::new(), |base| format!(" (measured against {})", name_of_folder(base)));
        if self.choices.accepts_loss {
            tracing::warn!("{loss}{against}");
            return Ok(());
        }
        let cure = match loss {
            Loss::OfExperts { .. } => "tune it again without the experts",
            Loss::OfQ8Weights { .. } => "name a base with the published weights in --base",
            Loss::Unmeasured { .. } => "name its base with --base to measure how much of the change survives",
        };
        bail!("{loss}{against}; {cure}, or pass --accept-loss to install it all the same")
    }
}

/// Checks the default sampling, the stop tokens, the tokenizer and the chat template that `folder` declares.
fn check_declarations(folder: &Path, vocabulary_folder: &Path) -> anyhow::Result<()> {
    generation_config::read(folder)?;
    Tokenizer::with_vocabulary_of(vocabulary_folder, folder, &Sources::default())?;
    Ok(())
}

fn examine_adapter(folder: &Path, base: PathBuf, staging: &Path) -> anyhow::Result<Weights> {
    let opened = Checkpoint::open(&base).context("its base does not load")?;
    let checkpoint = Box::new(opened.with_adapter(folder)?);
    adapter::check_config(folder, &checkpoint)?;
    copy_json(adapter::SETTINGS, &[folder], staging)?;
    copy_json(CONFIG, &[&base], staging)?;
    for name in OPTIONAL_FILES {
        copy_json(name, &[folder, &base], staging)?;
    }
    check_declarations(folder, staging)?;
    Ok(Weights::Adapter { folder: folder.to_owned(), base, checkpoint })
}

fn examine_gguf(path: &Path, sampling: &Map<String, Value>, staging: &Path) -> anyhow::Result<Weights> {
    let gguf = Gguf::open(path)?;
    copy_json(TokenizerFile::FILE_NAME, path.parent().as_slice(), staging)?;
    let mut defaults = gguf.generation_config();
    defaults.extend(sampling.clone());
    let defaults = Value::Object(defaults);
    // The messages name the GGUF, since the staged file will be gone when they are read.
    generation_config::parse(&defaults).map_err(|problem| {
        anyhow!(
            "{}: in its default sampling, {problem}; correct `general.sampling` in its metadata, or convert the model \
             again with other defaults",
            path.display()
        )
    })?;
    fs::write(staging.join(generation_config::FILE_NAME), format!("{defaults:#}\n"))
        .with_context(|| format!("cannot write to {}", staging.display()))?;
    let folder = path.parent().unwrap_or(staging);
    let tokenizer = match Tokenizer::with_vocabulary_of(folder, staging, &Sources::default()) {
        Err(TokenizerError::Declared(error)) => {
            bail!("{}: in its metadata, {}", path.display(), error.problem)
        }
        outcome => outcome?,
    };
    gguf.check_tokenizer(&tokenizer)?;
    Ok(Weights::Convertible(gguf.conversion.into()))
}
