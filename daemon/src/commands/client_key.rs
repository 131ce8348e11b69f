//! Which API key the commands that are clients use, and what they call it.

use anyhow::Context;

use crate::keys::{self, FIRST_NAME, KeyFile, Keys, given};
use crate::settings::Settings;

/// The variable in which clients get the API key. A name that starts with `GPTOSS_` would be taken for a setting.
pub const KEY_VARIABLE: &str = "GPT_OSS_API_KEY";

pub struct ClientKey {
    pub secret: String,
    /// Completes the words "Using ...". It never holds the secret.
    pub description: String,
}

pub fn parse_name(text: &str) -> Result<String, &'static str> {
    if keys::is_name(text) { Ok(text.to_owned()) } else { Err("write a name that `gptoss key` lists") }
}

impl ClientKey {
    /// The key `name`, else the one in [`KEY_VARIABLE`], else this machine's usual one if the caller may read it.
    /// That last one is never sent to a server that is not local.
    pub fn choose(settings: &Settings, name: Option<&str>, is_local: bool) -> anyhow::Result<Option<Self>> {
        if let Some(name) = name {
            let secret = given::secret_of(settings, name).context("cannot use --key")?;
            return Ok(Some(Self { secret, description: format!("the key {name}") }));
        }
        if let Some(secret) = settings.environment.text(KEY_VARIABLE) {
            let description = describe(settings, &secret, KEY_VARIABLE);
            return Ok(Some(Self { secret, description }));
        }
        Ok(if is_local { Self::usual(settings) } else { None })
    }

    fn usual(settings: &Settings) -> Option<Self> {
        let mut secrets = given::secrets(settings).ok()?;
        secrets.retain(|_, secret| secret.is_some());
        let hint = if secrets.len() > 1 { "; --key NAME takes another" } else { "" };
        let (name, secret) = secrets.remove_entry(FIRST_NAME).or_else(|| secrets.pop_first())?;
        Some(Self { secret: secret?, description: format!("the key {name}{hint}") })
    }
}

/// Names a secret that came from `source`, if it is one of this machine's keys.
pub fn describe(settings: &Settings, secret: &str, source: &str) -> String {
    match readable_keys(settings).with_secret(secret.trim().as_bytes()) {
        Some(key) => format!("the key {}, from {source}", key.name),
        None => format!("the key from {source}"),
    }
}

/// The name of this machine's only key, or else of the one that the package makes. It is `None` where there are
/// several and that one is not among them.
pub fn usual_name(settings: &Settings) -> Option<String> {
    let keys = readable_keys(settings);
    match keys.iter().collect::<Vec<_>>()[..] {
        [only] => Some(only.name.clone()),
        [] => Some(FIRST_NAME.to_owned()),
        _ => keys.named(FIRST_NAME).map(|key| key.name.clone()),
    }
}

fn readable_keys(settings: &Settings) -> Keys {
    KeyFile::of(settings).ok().and_then(|file| file.read().ok()?).unwrap_or_default()
}
