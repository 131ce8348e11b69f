//! The blocking work of checking and loading a model, and what its errors mean for the daemon.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use gptoss_engine::checkpoint::{Checkpoint, CheckpointError, adapter};
use gptoss_engine::disk_cache::DiskCache;
use gptoss_engine::fit::{self, Fit};
use gptoss_engine::options::Options;
use gptoss_engine::packed::{self, Auditable, PackError};
use gptoss_engine::plan::{Holding, PlanError};
use gptoss_engine::progress::Progress;
use gptoss_engine::tokenizer::{Tokenizer, TokenizerError};
use gptoss_engine::{Engine, LoadError, Model, known_answers};
use gptoss_kernels::DeviceError;

use super::audit::Auditor;
use super::memory::{self, BelowFloor};
use crate::model_slot::LoadedModel;
use crate::models::{self, InUse, Installed, Missing, Unservable};
use crate::settings::{Settings, SettingsError};

/// Puts a checkpoint on a device.
pub type LoadModel = fn(&Checkpoint, &Options) -> Result<Model, LoadError>;

/// A fault in a model's files, which no restart mends.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadCheckpoint(String);

fn plan_error(error: &anyhow::Error) -> Option<&PlanError> {
    match error.downcast_ref() {
        Some(LoadError::MemoryPlan(error)) => Some(error),
        _ => error.downcast_ref(),
    }
}

/// A cause of a failed load that may go away by itself.
pub enum Obstacle {
    NoModel,
    NoMemory,
    RankLost,
}

impl Obstacle {
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        if let Some(PlanError::DoesNotFit { .. }) = plan_error(error) {
            return Some(Self::NoMemory);
        }
        if let Some(LoadError::Device(DeviceError::RankLost(_))) = error.downcast_ref() {
            return Some(Self::RankLost);
        }
        if error.is::<BelowFloor>() {
            return Some(Self::NoMemory);
        }
        match error.downcast_ref()? {
            Unservable::NotInstalled(_) => Some(Self::NoModel),
            Unservable::TooLarge(_) => Some(Self::NoMemory),
        }
    }
}

/// Turns a fault in the settings into a [`SettingsError`], and one in the model's files into a
/// [`BadCheckpoint`]. Those types decide the exit status.
pub fn classify(error: anyhow::Error) -> anyhow::Error {
    let in_checkpoint: Option<&CheckpointError> = match error.downcast_ref() {
        Some(LoadError::Pack(PackError::Checkpoint(error))) => Some(error),
        _ => match error.downcast_ref() {
            Some(TokenizerError::Declared(error)) => Some(error),
            _ => error.downcast_ref(),
        },
    };
    if let Some(PlanError::Setting(problem)) = plan_error(&error) {
        SettingsError::from(problem.clone()).into()
    } else if in_checkpoint.is_some_and(|error| !error.may_pass) {
        BadCheckpoint(format!("{error:#}")).into()
    } else {
        error
    }
}

/// Checks that the memory plan fits. `freed` is what the model holds that this one would replace.
pub fn check_fit(
    installed: &Installed,
    settings: &Settings,
    freed: &[Holding],
) -> anyhow::Result<Checkpoint> {
    let checkpoint = Checkpoint::open(&installed.folder)?;
    Fit::replacing(&checkpoint, &models::engine_options(settings)?, freed)?.check()?;
    Ok(checkpoint)
}

/// Does all of a load that can be done while another model serves, for `model` or else for the one that
/// `settings` mean.
pub fn prepare(
    model: Option<Installed>,
    settings: &Settings,
    freed: &[Holding],
) -> anyhow::Result<Installed> {
    let model = match model {
        Some(model) => model,
        None => models::select_replacing(settings, Missing::Refuse, freed)?,
    };
    check_and_pack(&model, settings, freed).with_context(|| format!("cannot serve {}", model.name))?;
    Ok(model)
}

/// Packing reads every weight, so it finds damage too.
fn check_and_pack(installed: &Installed, settings: &Settings, freed: &[Holding]) -> anyhow::Result<()> {
    let checkpoint = check_fit(installed, settings, freed)?;
    let mut in_use = InUse::default();
    in_use.add_checkpoint(&checkpoint);
    installed.default_sampling()?;
    Tokenizer::for_checkpoint(checkpoint.folder(), &settings.tokenizer_sources()?)?;
    Ok(fit::pack_ahead(&checkpoint, &models::engine_options(settings)?, freed)?)
}

/// A model that is ready, with what the supervisor keeps of it.
pub struct Loaded {
    pub model: LoadedModel,
    pub residence: Residence,
}

/// What the supervisor keeps for as long as a model is in memory.
pub struct Residence {
    /// What the model was loaded under, or other options that would give the same.
    pub options: Options,
    pub in_use: InUse,
    pub auditor: Auditor,
}

/// A load was stopped, and has given its memory back.
#[derive(Debug, thiserror::Error)]
#[error("the load was stopped")]
pub struct GaveWay {
    pub planned_bytes: u64,
}

/// Loads a model, and keeps `gptoss rm` from it. If `progress` is cancelled, this fails with [`GaveWay`].
pub fn load(
    installed: Installed,
    settings: &Settings,
    load_model: LoadModel,
    disk_cache: &DiskCache,
    progress: Progress,
) -> anyhow::Result<Loaded> {
    let options = models::engine_options(settings)?;
    let checkpoint = Checkpoint::open(&installed.folder)?;
    let stray_adapter = checkpoint.folder().join(adapter::WEIGHTS);
    if checkpoint.base_folder().is_none() && stray_adapter.exists() {
        tracing::warn!(
            "{stray_adapter:?} is not applied; unless it is merged already, use `gptoss import` with --base"
        );
    }
    let mut in_use = InUse::default();
    in_use.add_checkpoint(&checkpoint);
    if let Ok(Some(draft_folder)) = options.speculation.draft_folder() {
        in_use.add(draft_folder);
    }
    let outcome = start_engine(installed.clone(), &checkpoint, settings, load_model, progress.clone());
    if progress.is_cancelled() {
        if let Ok((model, _)) = outcome {
            model.engine.shut_down("the load was stopped", Duration::ZERO);
        }
        memory::return_to_system(Some(&installed), None, settings);
        let planned_bytes = Fit::of(&checkpoint, &options).map_or(0, |fit| fit.footprint().total);
        return Err(GaveWay { planned_bytes }.into());
    }
    let (model, copy) = outcome?;
    model.engine.attach_disk(disk_cache)?;
    in_use.add_kernel_ready_copy(&packed::folder(&options.cache_folder, checkpoint.folder()));
    if checkpoint.base_folder().is_some() {
        packed::files_of_experts(&options.cache_folder, &checkpoint).iter().for_each(|file| in_use.add(file));
    }
    let auditor =
        Auditor::start(copy).context("cannot start the thread that checks the kernel-ready copy")?;
    Ok(Loaded { model, residence: Residence { options, in_use, auditor } })
}

/// Loads the weights and the tokenizer side by side, and starts the engine. Also gives the kernel-ready copy.
fn start_engine(
    installed: Installed,
    checkpoint: &Checkpoint,
    settings: &Settings,
    load_model: LoadModel,
    progress: Progress,
) -> anyhow::Result<(LoadedModel, Arc<dyn Auditable>)> {
    let options = Options { progress, ..models::engine_options(settings)? };
    let sources = settings.tokenizer_sources()?;
    let default_sampling = installed.default_sampling()?;
    tracing::info!("default sampling: {default_sampling}");
    let (model, tokenizer) = std::thread::scope(|scope| {
        let tokenizer = scope.spawn(|| Tokenizer::for_checkpoint(checkpoint.folder(), &sources));
        let model = load_model(checkpoint, &options);
        (model, tokenizer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let tokenizer = Arc::new(tokenizer?);
    let root = installed.root();
    tracing::info!("vocabulary: {}", tokenizer.origin());
    let Installed { name, description, .. } = installed;
    let model = model?;
    let copy = model.copy.clone();
    let engine = Engine::start(model, tokenizer.clone())?;
    if settings.model.known_answers && !options.progress.is_cancelled() {
        known_answers::check_once(&engine, &options.progress);
    }
    Ok((LoadedModel { name, description, root, engine, tokenizer, default_sampling }, copy))
}
