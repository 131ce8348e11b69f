//! `gptoss key` shows, adds, rotates, caps and revokes API keys.

use std::num::NonZeroU64;

use anyhow::Context;
use clap::{Args, Subcommand};

use super::{SettingsFlags, remark, say};
use crate::keys::{self, Caps, FIRST_NAME, KeyFile, given};
use crate::settings::Settings;
use crate::store;

#[derive(Args)]
pub struct Flags {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    settings: SettingsFlags,
}

#[derive(Subcommand)]
enum Action {
    /// Print one key; without a name, print a sole key, or the names and caps of several
    Show {
        name: Option<String>,
        /// Print every key with its name
        #[arg(long, conflicts_with = "name")]
        all: bool,
    },
    /// Make a key and print it
    Add {
        /// What the log calls whoever uses it
        name: String,
        #[command(flatten)]
        secret: SecretFlag,
    },
    /// Give a key a new secret and print it; the key keeps its responses, cache, usage and caps
    Rotate {
        name: String,
        #[command(flatten)]
        secret: SecretFlag,
    },
    /// Cap what a key may use, and print its caps
    #[command(after_help = "A cap is a number such as 4, 500k or 2M, or none to lift it.")]
    Limit {
        name: String,
        #[command(flatten)]
        caps: CapFlags,
    },
    /// Make a key stop working, and end its requests
    Revoke { name: String },
    /// Give a key the stored responses that were made without a key, or by a revoked one
    Adopt {
        name: String,
        /// Take those of the revoked key that had this name
        #[arg(long, value_name = "REVOKED")]
        from: Option<String>,
    },
    /// Make a key named default without printing it, unless there have been keys before
    Init,
}

#[derive(Args)]
struct SecretFlag {
    /// Take the key from standard input, to have the same one on several machines
    #[arg(long)]
    stdin: bool,
}

impl SecretFlag {
    /// Hands a secret to `store`. It is then printed if it was made here, and otherwise `done` is.
    fn provide(&self, done: &str, store: impl FnOnce(&str) -> anyhow::Result<()>) -> anyhow::Result<()> {
        if self.stdin {
            let mut line = String::new();
            std::io::stdin().read_line(&mut line).context("cannot read a key from standard input")?;
            store(line.trim())?;
            remark(done);
        } else {
            let secret = keys::generate()?;
            store(&secret)?;
            say(secret);
        }
        Ok(())
    }
}

/// `None` lifts the cap.
#[derive(Clone, Copy)]
struct Cap(Option<NonZeroU64>);

fn parse_cap(text: &str) -> Result<Cap, &'static str> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Cap(None));
    }
    let scaled = |suffixes: [char; 2], factor: u64| Some((text.strip_suffix(suffixes)?, factor));
    let (digits, factor) = scaled(['k', 'K'], 1000).or(scaled(['m', 'M'], 1_000_000)).unwrap_or((text, 1));
    let cap = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(factor));
    // TOML has no larger integers.
    let cap = cap.filter(|&cap| i64::try_from(cap).is_ok()).and_then(NonZeroU64::new);
    cap.map(|cap| Cap(Some(cap))).ok_or("write a whole number from 1 up, such as 4, 500k or 2M, or none")
}

#[derive(Args)]
struct CapFlags {
    /// The requests that may be open at once, whether they run or wait
    #[arg(long, value_name = "CAP", value_parser = parse_cap)]
    concurrent_requests: Option<Cap>,
    /// The requests in any 60 seconds
    #[arg(long, value_name = "CAP", value_parser = parse_cap)]
    requests_per_minute: Option<Cap>,
    /// The tokens of one reply, with its reasoning; a longer reply is cut
    #[arg(long, value_name = "CAP", value_parser = parse_cap)]
    tokens_per_reply: Option<Cap>,
    /// The prompt and completion tokens of one day, which ends at the server's midnight
    #[arg(long, value_name = "CAP", value_parser = parse_cap)]
    tokens_per_day: Option<Cap>,
}

impl CapFlags {
    /// A cap whose flag was not given stays as it is in `caps`.
    fn laid_over(&self, caps: Caps) -> Caps {
        let choose = |flag: Option<Cap>, current| flag.map_or(current, |Cap(cap)| cap);
        Caps {
            concurrent_requests: choose(self.concurrent_requests, caps.concurrent_requests),
            requests_per_minute: choose(self.requests_per_minute, caps.requests_per_minute),
            tokens_per_reply: choose(self.tokens_per_reply, caps.tokens_per_reply),
            tokens_per_day: choose(self.tokens_per_day, caps.tokens_per_day),
        }
    }
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let settings = flags.settings.start()?;
    let file = KeyFile::of(&settings)?;
    let action = flags.action.as_ref().unwrap_or(&Action::Show { name: None, all: false });
    if let Action::Add { name, .. } | Action::Rotate { name, .. } | Action::Revoke { name } = action {
        given::check_changeable(&settings, name)?;
    }
    match action {
        Action::Show { name: None, all } => list(&settings, &file, *all)?,
        Action::Show { name: Some(name), .. } => say(given::secret_of(&settings, name)?),
        Action::Add { name, secret } => {
            secret.provide(&format!("Added {name}."), |secret| file.add(name, secret))?;
        }
        Action::Rotate { name, secret } => {
            secret.provide(&format!("Rotated {name}."), |secret| file.rotate(name, secret))?;
        }
        Action::Limit { name, caps } => {
            let caps = file.change_caps(name, |current| *current = caps.laid_over(*current))?;
            say(format_args!("{name}: {caps}"));
        }
        Action::Revoke { name } => remark(match file.revoke(name)? {
            0 => format!(
                "Revoked {name}. It was the last, so every request is refused until `gptoss key add NAME`."
            ),
            _ => format!("Revoked {name}."),
        }),
        Action::Adopt { name, from } => {
            let keys = file.read()?.unwrap_or_default();
            let count = store::adopt(&(&settings).into(), &keys, name, from.as_deref())?;
            remark(format!("Stored responses given to {name}: {count}."));
        }
        Action::Init if file.read()?.is_some() => {}
        Action::Init => {
            file.add(FIRST_NAME, &keys::generate()?)?;
            remark("Made an API key. To see it: sudo gptoss key");
        }
    }
    Ok(())
}

/// Several keys are several people's, so their secrets are printed only with `all`.
fn list(settings: &Settings, file: &KeyFile, all: bool) -> anyhow::Result<()> {
    let keys = file.read()?.unwrap_or_default();
    let Some(width) = keys.iter().map(|key| key.name.len()).max() else {
        remark(format_args!("There are no keys in {}. To make one: gptoss key add NAME", file.0.display()));
        return Ok(());
    };
    if all || keys.iter().count() == 1 {
        for (name, secret) in given::secrets(settings)? {
            say(format_args!(
                "{name:width$}  {}",
                secret.as_deref().unwrap_or("(only its hash is kept here)")
            ));
        }
        return Ok(());
    }
    for key in keys.iter() {
        say(format_args!("{:width$}  {}", key.name, key.caps));
    }
    remark("To print a key: gptoss key show NAME. To print them all: gptoss key show --all");
    Ok(())
}
