//! The flags that several commands share, and how they become settings.

use std::path::PathBuf;

use clap::Args;

use crate::bus::{Daemon, Daemons};
use crate::logging;
use crate::settings::{Assignment, DaemonName, Environment, SYSTEM_SETTINGS, Settings, SettingsError, TABLE};

#[derive(Args, Clone)]
pub struct SettingsFlags {
    /// The settings file [default: ~/.config/gptoss/gptoss.toml if it exists; for root, the service's]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// One setting, such as model.context=32768; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    set: Vec<Assignment>,
}

impl SettingsFlags {
    /// Reads the settings and starts the log.
    pub fn start(&self) -> Result<Settings, SettingsError> {
        self.read().inspect(logging::start)
    }

    pub fn read(&self) -> Result<Settings, SettingsError> {
        self.read_with(Vec::new())
    }

    /// As `read`, with the value of a `--listen` flag for `setting`.
    pub fn read_listening(&self, setting: &str, listen: &Option<String>) -> Result<Settings, SettingsError> {
        self.read_with(shorthand("--listen", setting, listen).into_iter().collect())
    }

    /// `shorthands` come from flags such as `--model`. They are applied last, so they win over `--set`.
    fn read_with(&self, shorthands: Vec<Assignment>) -> Result<Settings, SettingsError> {
        let assignments = [self.set.clone(), shorthands].concat();
        Settings::load(self.config.as_deref(), &Environment::of_process(), &assignments)
    }
}

fn parse_assignment(text: &str) -> Result<Assignment, &'static str> {
    let (name, value) = text.split_once('=').ok_or("write KEY=VALUE, such as model.context=32768")?;
    Ok(Assignment { flag: "--set", name: name.trim().to_owned(), value: value.to_owned() })
}

/// The assignment for a flag that is short for one setting, if the flag was given.
fn shorthand(flag: &'static str, setting: &str, value: &Option<String>) -> Option<Assignment> {
    Some(Assignment { flag, name: setting.to_owned(), value: value.clone()? })
}

// For the commands that talk to a running daemon.
#[derive(Args)]
pub struct DaemonFlag {
    /// The daemon's service.name [default: the daemon without one, else the only one]
    #[arg(long, value_name = "NAME")]
    pub daemon: Option<DaemonName>,
}

impl DaemonFlag {
    pub fn find(&self) -> anyhow::Result<Daemon> {
        Daemons::find(&Environment::of_process())?.choose(self.daemon.as_ref())
    }

    /// For a command that can do without a daemon, unless the flag names one. Without the flag, a `service.name`
    /// in `settings` chooses.
    pub fn find_if_running(&self, settings: Option<&Settings>) -> anyhow::Result<Option<Daemon>> {
        if self.daemon.is_some() {
            return self.find().map(Some);
        }
        let name = settings.map(|settings| &settings.service.name).filter(|name| !name.is_default());
        Daemons::find(&Environment::of_process())?.choose_if_running(name)
    }
}

/// For the commands that run a model.
#[derive(Args, Clone)]
pub struct ModelFlags {
    /// gpt-oss-20b, gpt-oss-120b, demo, ORG/REPO or a folder [default: the largest installed gpt-oss that fits]
    #[arg(long, value_name = "NAME|DIR")]
    model: Option<String>,
    /// What runs the model [default: auto]
    #[arg(long, value_name = "auto|cpu|cuda")]
    device: Option<String>,
    #[command(flatten)]
    settings: SettingsFlags,
}

impl ModelFlags {
    /// Reads the settings and starts the log.
    pub fn start(&self) -> Result<Settings, SettingsError> {
        self.settings.read_with(self.shorthands()).inspect(logging::start)
    }

    fn shorthands(&self) -> Vec<Assignment> {
        let model = shorthand("--model", "model.name", &self.model);
        let device = shorthand("--device", "device.kind", &self.device);
        model.into_iter().chain(device).collect()
    }
}

#[derive(Args, Clone)]
pub struct ServeFlags {
    #[command(flatten)]
    model: ModelFlags,
    /// Where the HTTP API listens [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDR:PORT")]
    listen: Option<String>,
}

impl ServeFlags {
    pub fn start(&self) -> Result<Settings, SettingsError> {
        self.read().inspect(logging::start)
    }

    pub fn read(&self) -> Result<Settings, SettingsError> {
        let mut shorthands = self.model.shorthands();
        shorthands.extend(shorthand("--listen", "server.listen", &self.listen));
        self.model.settings.read_with(shorthands)
    }

    /// The same flags with the service's settings file, unless they name another.
    pub fn for_service(&self) -> Self {
        let mut flags = self.clone();
        let service_file = PathBuf::from(SYSTEM_SETTINGS);
        if service_file.exists() {
            flags.model.settings.config.get_or_insert(service_file);
        }
        flags
    }
}

/// The list of all settings, for the end of `--help`.
pub fn settings_help() -> String {
    let mut help =
        "Settings and their defaults, for the file, for --set, or as GPTOSS_SECTION_KEY:".to_owned();
    for row in TABLE {
        help += &format!("\n  {} = {}\n          {}", row.name, row.default, row.description());
    }
    help
}
