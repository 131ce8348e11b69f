//! The key that the settings give, for a machine where nobody can run `gptoss key` before the first start.
//!
//! While it is given, it is the key named [`FIRST_NAME`]. Only its hash is stored, so that a secret which is kept
//! elsewhere is not copied to the volume.

use std::collections::BTreeMap;

use anyhow::{Context, bail};

use gptoss_engine::files::read_secret_file;

use super::{Caps, FIRST_NAME, Key, KeyFile, hash, is_secret, rule_for_secrets};
use crate::settings::{Settings, SettingsError};

/// The name of the setting that gives a key, if one does.
fn setting(settings: &Settings) -> Option<&'static str> {
    if settings.server.api_key.0.is_some() {
        return Some("server.api_key");
    }
    settings.server.api_key_file.0.as_ref().map(|_| "server.api_key_file")
}

fn secret(settings: &Settings) -> Result<Option<String>, SettingsError> {
    let Some(setting) = setting(settings) else { return Ok(None) };
    let secret = match (&settings.server.api_key.0, &settings.server.api_key_file.0) {
        (Some(secret), None) => secret.clone(),
        (None, Some(path)) => {
            read_secret_file(path).map_err(|problem| format!("{setting}: {} {problem}", path.display()))?
        }
        _ => return Err("server.api_key and server.api_key_file are both set; keep one".to_owned().into()),
    };
    if !is_secret(&secret) {
        return Err(format!("{setting}: {}; `openssl rand -hex 24` makes one", rule_for_secrets()).into());
    }
    Ok(Some(secret))
}

/// Adds the given key to the file of keys, or rotates the one that an earlier start put there.
pub fn install(settings: &Settings) -> Result<(), SettingsError> {
    let Some(secret) = secret(settings)? else { return Ok(()) };
    let setting = setting(settings).unwrap_or_default();
    if settings.server.require_key == Some(false) {
        let problem =
            format!("{setting} gives a key, but server.require_key = false lets in anyone; keep one");
        return Err(problem.into());
    }
    let file = KeyFile::of(settings)?;
    store_hash(&file, &secret).map_err(|error| format!("cannot use the key of {setting}: {error:#}").into())
}

fn store_hash(file: &KeyFile, secret: &str) -> anyhow::Result<()> {
    let hash = hash(secret.as_bytes());
    // An unchanged key needs no lock, and so no writable folder.
    if file.read()?.unwrap_or_default().named(FIRST_NAME).is_some_and(|key| key.hash == hash) {
        return Ok(());
    }
    let _lock = file.lock()?;
    let mut keys = file.read()?.unwrap_or_default();
    // The key is taken out for the check, since a deployment that is rolled back returns to an earlier secret.
    let earlier = keys.position(FIRST_NAME).ok().map(|position| keys.0.remove(position));
    keys.check_new_secret(secret)?;
    let change = if earlier.is_some() { "rotated" } else { "added" };
    keys.0.push(match earlier {
        Some(key) => Key { hash, ..key },
        None => Key { name: FIRST_NAME.to_owned(), id: hash.clone(), caps: Caps::default(), hash },
    });
    file.write(keys)?;
    tracing::info!("{change} the API key {FIRST_NAME}, which the settings give");
    Ok(())
}

/// Refuses a change to the key `name` that the next start would undo.
pub fn check_changeable(settings: &Settings, name: &str) -> anyhow::Result<()> {
    match setting(settings) {
        Some(setting) if name == FIRST_NAME => {
            bail!("the key {name} comes from {setting}; change or unset that, and restart the daemon")
        }
        _ => Ok(()),
    }
}

/// Each key's name with its secret, or with `None` where neither the file of secrets nor the settings have it.
pub fn secrets(settings: &Settings) -> anyhow::Result<BTreeMap<String, Option<String>>> {
    let file = KeyFile::of(settings)?;
    let mut secrets = file.list()?;
    if let Some(secret) = secret(settings)?
        && let Some(key) = file.read()?.unwrap_or_default().with_secret(secret.as_bytes())
    {
        secrets.insert(key.name.clone(), Some(secret));
    }
    Ok(secrets)
}

/// The secret of the key `name`, with an error for the owner.
pub fn secret_of(settings: &Settings, name: &str) -> anyhow::Result<String> {
    KeyFile::of(settings)?.read()?.unwrap_or_default().require(name)?;
    secrets(settings)?.remove(name).flatten().with_context(|| {
        format!("only the hash of {name} is kept here; `gptoss key rotate {name}` gives it a new secret")
    })
}
