//! `gptoss pull` fetches a model, and says how to serve it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Args;

use super::{SettingsFlags, say};
use crate::bus::{Daemon, Daemons};
use crate::models::{Installed, ModelStore, TuneChoices};
use crate::settings::{HubModel, ModelName, SYSTEM_SETTINGS, Settings, did_you_mean};
use crate::status::State;

/// A daemon looks for a model every second, but perhaps for another one, or in another folder.
const TIME_TO_NOTICE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Flags {
    /// gpt-oss-20b, gpt-oss-120b, the ORG/REPO of a fine-tune, adapter, GGUF or draft model, or demo (a small model that is not gpt-oss)
    #[arg(value_parser = hub_model)]
    name: HubModel,
    #[command(flatten)]
    tune: TuneFlags,
    #[command(flatten)]
    settings: SettingsFlags,
}

#[derive(Args)]
pub struct TuneFlags {
    /// The name or folder of the model that a fine-tune was made from [default: an adapter's own]
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,
    /// Install a fine-tune even though rounding loses some of its change
    #[arg(long)]
    accept_loss: bool,
}

impl TuneFlags {
    /// The models on disk, as these flags would have a fine-tune installed among them.
    pub fn store(&self, settings: &Settings) -> anyhow::Result<ModelStore> {
        let parse = |text: &String| {
            let path = settings.environment.expand_home(Path::new(text)).unwrap_or_else(|| text.into());
            ModelName::name_or_folder(text, path)
                .with_context(|| format!("--base {text:?} is neither a folder nor a model's name"))
        };
        let base = self.base.as_ref().map(parse).transpose()?;
        Ok(ModelStore::new(settings)?.choosing(TuneChoices { base, accepts_loss: self.accept_loss }))
    }
}

pub fn hub_model(text: &str) -> Result<HubModel, String> {
    HubModel::parse(text.trim()).ok_or_else(|| {
        format!("write {} or ORG/REPO{}", ModelName::KNOWN.join(", "), did_you_mean(text, ModelName::KNOWN))
    })
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let settings = flags.settings.start()?;
    if is_hidden_from_the_service(&settings) {
        tracing::warn!(
            "this goes to your own folder, which the service cannot see; for it, use `sudo gptoss pull {}`",
            flags.name
        );
    }
    announce(flags.tune.store(&settings)?.pull(&flags.name)?, &settings);
    Ok(())
}

/// Whether this machine has the service, but the model goes to the caller's own folder.
fn is_hidden_from_the_service(settings: &Settings) -> bool {
    !settings.environment.is_administrator() && Path::new(SYSTEM_SETTINGS).exists()
}

/// Says that a model is installed, and what to do next.
pub fn announce(installed: Installed, settings: &Settings) {
    say(format_args!("Installed: {installed}"));
    if installed.is_draft_model() {
        return say(format_args!(
            "It is a draft model. To use it, set speculation.draft = {:?}",
            installed.name
        ));
    }
    if settings.environment.is_administrator() {
        wait_until_noticed(settings);
        let name = super::shell_word(&installed.name);
        return say(format_args!(
            "A service that has no model loads it by itself; `gptoss status` shows how far it is.\n\
             To serve it in place of another: sudo gptoss use {name}"
        ));
    }
    if is_hidden_from_the_service(settings) {
        let folder = super::shell_word(&installed.folder.display().to_string());
        say(format_args!("To give it to the service: sudo gptoss import {folder}"));
    }
    // The next command may not have the flag, file or variable that moved the folder.
    let is_moved = settings.origin_of("model.folder").is_some();
    let name = if is_moved { installed.folder.display().to_string() } else { installed.name };
    say(format_args!("Serve it with: gptoss serve --model {}", super::shell_word(&name)));
}

/// Waits until a daemon without a model has seen the new one. A request that follows this command is then held
/// for the load, and not told that there is no model.
fn wait_until_noticed(settings: &Settings) {
    let Ok(daemons) = Daemons::find(&settings.environment) else { return };
    let has_no_model = |daemon: &Daemon| daemon.status().is_ok_and(|now| now.state == State::NoModel);
    let start = Instant::now();
    while start.elapsed() < TIME_TO_NOTICE && daemons.found.iter().any(has_no_model) {
        std::thread::sleep(Duration::from_millis(50));
    }
}
