//! `gptoss worker` lends this machine's GPUs to a leader, and `gptoss worker secret` keeps the secret that they share.

use anyhow::{Context, anyhow};
use clap::{Args, Subcommand};
use gptoss_engine::group::Secret;

use super::{SettingsFlags, remark, say};
use crate::settings::{Settings, SettingsError};
use crate::{keys, logging, server, worker};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Flags {
    #[command(subcommand)]
    action: Option<Action>,
    /// Where to listen for the leader [default: [::]:8100]
    #[arg(long, value_name = "ADDR:PORT")]
    listen: Option<String>,
    #[command(flatten)]
    settings: SettingsFlags,
}

#[derive(Subcommand)]
enum Action {
    /// Print the secret that a leader and its workers share, making one if there is none
    Secret {
        /// Take the secret from standard input, as a worker takes its leader's
        #[arg(long)]
        stdin: bool,
        #[command(flatten)]
        settings: SettingsFlags,
    },
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    if let Some(Action::Secret { stdin, settings }) = &flags.action {
        let settings = settings.read()?;
        return if *stdin { take_secret(&settings) } else { show_secret(&settings) };
    }
    let settings = flags.settings.read_listening("parallel.listen", &flags.listen).inspect(logging::start)?;
    Secret::read(&settings.secret_path()?).map_err(SettingsError::from)?;
    let address = settings.parallel.listen;
    let listener = server::listen(address).map_err(|error| {
        anyhow!("cannot listen on {address}: {error}; choose another address or port with parallel.listen")
    })?;
    worker::serve(listener, &settings)
}

fn show_secret(settings: &Settings) -> anyhow::Result<()> {
    let path = settings.secret_path()?;
    if !path.try_exists().unwrap_or(true) {
        store(&keys::generate()?.replace("sk-", "worker-"), settings)?;
    }
    say(Secret::read(&path).map_err(anyhow::Error::msg)?.as_str());
    Ok(())
}

fn take_secret(settings: &Settings) -> anyhow::Result<()> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).context("cannot read a secret from standard input")?;
    store(line.trim(), settings)?;
    remark(format_args!("The secret is in {}.", settings.secret_path()?.display()));
    Ok(())
}

fn store(text: &str, settings: &Settings) -> anyhow::Result<()> {
    let secret = Secret::parse(text)
        .map_err(|rule| anyhow!("{rule}; give the one that `gptoss worker secret` prints on the leader"))?;
    let path = settings.secret_path()?;
    secret
        .write(&path)
        .with_context(|| format!("cannot write {} (parallel.secret_file chooses another)", path.display()))
}
