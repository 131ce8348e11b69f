//! Turns the settings into the installed model, and draft model, that they mean.

use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail, ensure};
use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::fit::Fit;
use gptoss_engine::options::{Method, Options};
use gptoss_engine::plan::{Holding, PlanError};

use super::{Installed, ModelStore};
use crate::settings::{HubModel, ModelName, Settings, SettingsError, name_of_folder};

/// What to do about a named model that is not installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    Pull,
    Refuse,
}

/// A reason for having no model to serve that may go away, so that a daemon can wait it out.
#[derive(Debug, thiserror::Error)]
pub enum Unservable {
    #[error("{0}")]
    NotInstalled(String),
    #[error("{0}")]
    TooLarge(String),
}

/// The model that the settings name, or else the largest installed gpt-oss that fits.
pub fn select(settings: &Settings, missing: Missing) -> anyhow::Result<Installed> {
    select_replacing(settings, missing, &[])
}

/// Selects as [`select`] does, but counts on another model giving back `freed` first.
pub fn select_replacing(
    settings: &Settings,
    missing: Missing,
    freed: &[Holding],
) -> anyhow::Result<Installed> {
    let model = match &settings.model.name {
        None => return largest_that_fits(settings, freed),
        Some(ModelName::Folder(folder)) => return Installed::in_folder(folder),
        Some(ModelName::Hub(model)) => model,
    };
    let store = ModelStore::new(settings)?;
    match store.find(model) {
        Some(installed) => Ok(installed),
        None if missing == Missing::Pull => {
            store.warn_of_unreadable_cache(model);
            store.pull(model)
        }
        None => Err(not_installed(model, &store, settings).into()),
    }
}

/// A worker's own copy of the checkpoint that its leader has in `folder`. It is the model of that name, or else lies at
/// the same path.
pub fn counterpart(folder: &Path, settings: &Settings) -> anyhow::Result<Installed> {
    let name = name_of_folder(folder);
    let store = ModelStore::new(settings)?;
    let in_store = HubModel::parse(&name).and_then(|model| store.find(&model));
    let named_folder = match &settings.model.name {
        Some(ModelName::Folder(own)) if name_of_folder(own) == name => Some(own.as_path()),
        _ => None,
    };
    let in_folder =
        named_folder.into_iter().chain([folder]).find_map(|folder| Installed::in_folder(folder).ok());
    in_store.or(in_folder).ok_or_else(|| match HubModel::parse(&name) {
        Some(model) => not_installed(&model, &store, settings).into(),
        None => anyhow!(
            "it has no model {name}; copy the leader's to a folder of that name, and set model.name to it"
        ),
    })
}

/// The engine's options under these settings, with the draft model looked up among the installed ones.
pub fn engine_options(settings: &Settings) -> Result<Options, SettingsError> {
    settings.engine_options(draft_folder(settings)?)
}

fn draft_folder(settings: &Settings) -> Result<Option<PathBuf>, SettingsError> {
    let draft = match &settings.speculation.draft {
        None => return Ok(None),
        Some(ModelName::Folder(folder)) => {
            return Ok(Some(std::path::absolute(folder).map_err(|error| error.to_string())?));
        }
        Some(ModelName::Hub(draft)) => draft,
    };
    if matches!(settings.speculation.method, Some(Method::Off | Method::Ngram)) {
        // These methods do not load the draft model, so it need not be installed.
        return Ok(Some(draft.folder_name().into()));
    }
    let installed = ModelStore::new(settings)?.find(draft).ok_or_else(|| {
        format!("speculation.draft is {draft}, which is not installed; fetch it with `gptoss pull {draft}`")
    })?;
    Ok(Some(installed.folder))
}

fn largest_that_fits(settings: &Settings, freed: &[Holding]) -> anyhow::Result<Installed> {
    let store = ModelStore::new(settings)?;
    let options = engine_options(settings)?;
    let mut too_large = Vec::new();
    for model in ModelName::GPT_OSS.into_iter().filter_map(HubModel::parse) {
        // Damage is looked for first, so that a pull which ends between the two looks is seen by one of them.
        let is_damaged = store.damage(&model).is_some();
        let Some(installed) = store.find(&model) else {
            // A smaller model must not take a damaged one's place unnoticed.
            ensure!(!is_damaged, not_installed(&model, &store, settings));
            continue;
        };
        let checkpoint = Checkpoint::open(&installed.folder)?;
        match Fit::replacing(&checkpoint, &options, freed)?.check() {
            Ok(()) => {
                for reason in too_large {
                    tracing::warn!("{reason}");
                }
                tracing::info!("model.name = {} (the largest installed gpt-oss that fits)", installed.name);
                return Ok(installed);
            }
            Err(error @ PlanError::DoesNotFit { .. }) => {
                too_large.push(format!("{} is installed but cannot run: {error}", installed.name));
            }
            Err(error) => return Err(error.into()),
        }
    }

    if !is_for_the_service(settings) {
        bail!(advice_for_a_user(&store, &too_large));
    }
    ensure!(too_large.is_empty(), Unservable::TooLarge(too_large.join("\n")));
    // Whatever the owner has put in the service's folder is there to be served.
    store.newest().ok_or_else(|| {
        let cure = "fetch one with `sudo gptoss pull gpt-oss-120b` (61 GiB) or `sudo gptoss pull gpt-oss-20b` (13 GiB)";
        Unservable::NotInstalled(format!("no model is installed in {store}; {cure}")).into()
    })
}

/// `too_large` says why each installed gpt-oss does not fit.
fn advice_for_a_user(store: &ModelStore, too_large: &[String]) -> Unservable {
    let has_20b = HubModel::parse("gpt-oss-20b").is_some_and(|model| store.find(&model).is_some());
    let mut advice = String::new();
    if !has_20b {
        advice += "\n  gptoss pull gpt-oss-20b      fetches 13 GiB";
    }
    if too_large.is_empty() {
        advice += "\n  gptoss pull gpt-oss-120b     fetches 61 GiB";
    }
    advice += "\n  gptoss serve --model demo    tries the server on a small model that is not gpt-oss";
    if too_large.is_empty() {
        Unservable::NotInstalled(format!("no gpt-oss is installed in {store}{advice}"))
    } else {
        Unservable::TooLarge(too_large.join("\n") + &advice)
    }
}

fn not_installed(model: &HubModel, store: &ModelStore, settings: &Settings) -> Unservable {
    let sudo = if is_for_the_service(settings) { "sudo " } else { "" };
    Unservable::NotInstalled(match store.damage(model) {
        None => format!("{model} is not installed in {store}; fetch it with `{sudo}gptoss pull {model}`"),
        Some(damage) => format!(
            "{model} is damaged: {damage}; mend it with `{sudo}gptoss pull {model}`, or remove it with \
             `{sudo}gptoss rm {model}`"
        ),
    })
}

fn is_for_the_service(settings: &Settings) -> bool {
    settings.environment.is_service() || settings.environment.is_administrator()
}
