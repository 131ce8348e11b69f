//! Named API keys. The daemon reads a file of their hashes, ids and caps. The secrets lie beside it, in a file
//! that only its owner can read and only the commands open.

mod caps;
mod format;
pub mod given;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::settings::{Settings, SettingsError, did_you_mean};
pub use caps::Caps;
use format::Tables;

/// The name of the key that the package makes, or that the settings give.
pub const FIRST_NAME: &str = "default";
const MAX_NAME_BYTES: usize = 64;
/// Anyone on the machine may read the hashes, so a secret must be too long to guess from its hash.
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 24..=512;

const OWNER_ONLY: u32 = 0o600;
const WORLD_READABLE: u32 = 0o644;

/// A key, without its secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    pub name: String,
    /// What the key's responses, cache and usage belong to. It is the hash of the key's first secret, so it
    /// outlasts a rotation, and does not pass to a new key of the same name.
    pub id: String,
    pub caps: Caps,
    /// The hash of the current secret.
    hash: String,
}

/// The keys of one file, in the order of their names.
#[derive(Default)]
pub struct Keys(Vec<Key>);

impl Keys {
    /// Every hash is compared in full, so the time taken does not show which one matched, or how much of one.
    pub fn with_secret(&self, secret: &[u8]) -> Option<&Key> {
        let hash = hash(secret);
        let mut found = None;
        for key in &self.0 {
            if key.hash.as_bytes().ct_eq(hash.as_bytes()).into() {
                found = Some(key);
            }
        }
        found
    }

    pub fn named(&self, name: &str) -> Option<&Key> {
        self.0.iter().find(|key| key.name == name)
    }

    pub fn with_id(&self, id: &str) -> Option<&Key> {
        self.0.iter().find(|key| key.id == id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Key> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// As [`Self::named`], with an error for the owner.
    pub fn require(&self, name: &str) -> anyhow::Result<&Key> {
        Ok(&self.0[self.position(name)?])
    }

    fn position(&self, name: &str) -> anyhow::Result<usize> {
        self.0.iter().position(|key| key.name == name).ok_or_else(|| {
            let hint = did_you_mean(name, self.iter().map(|key| key.name.as_str()));
            anyhow!("there is no key named {name:?} among those that `gptoss key` lists{hint}")
        })
    }

    fn check_new_secret(&self, secret: &str) -> anyhow::Result<()> {
        ensure!(is_secret(secret), "{}; leave out --stdin to have one made", rule_for_secrets());
        if let Some(other) = self.with_secret(secret.as_bytes()) {
            bail!("that key is here already, as {}; a key has one name", other.name);
        }
        // A new key with that secret would get the other's id, and with it all that the other has stored.
        if let Some(other) = self.with_id(&hash(secret.as_bytes())) {
            bail!("that key belonged to {} before it was rotated; use a new one", other.name);
        }
        Ok(())
    }
}

pub fn hash(secret: &[u8]) -> String {
    format!("{:x}", Sha256::digest(secret))
}

pub fn generate() -> anyhow::Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("the system gives no random numbers: {error}"))?;
    Ok(bytes.iter().fold("sk-".to_owned(), |key, byte| format!("{key}{byte:02x}")))
}

/// The path of the file of hashes.
#[derive(Clone, Debug)]
pub struct KeyFile(pub PathBuf);

impl KeyFile {
    pub fn of(settings: &Settings) -> Result<Self, SettingsError> {
        settings.keys_path().map(Self)
    }

    /// Returns `None` if there is no file, which is not the same as one whose keys were all revoked.
    pub fn read(&self) -> anyhow::Result<Option<Keys>> {
        let Some(mut tables) = format::read(&self.0)? else { return Ok(None) };
        let mut keys = Vec::new();
        for (name, hash) in std::mem::take(&mut tables.keys) {
            let id = tables.ids.remove(&name).unwrap_or_else(|| hash.clone());
            ensure!(
                is_name(&name) && is_hash(&hash) && is_hash(&id),
                "{} has an entry that is not a name and a SHA-256 hash; take it out, and use `gptoss key add`",
                self.0.display()
            );
            let caps = tables.caps.remove(&name).unwrap_or_default();
            keys.push(Key { name, id, caps, hash });
        }
        Ok(Some(Keys(keys)))
    }

    /// Each name with its secret, or with `None` where only the hash is here.
    pub fn list(&self) -> anyhow::Result<BTreeMap<String, Option<String>>> {
        let Keys(keys) = self.read()?.unwrap_or_default();
        let mut secrets = self.secrets()?.keys;
        let entry = |key: Key| {
            let secret = secrets.remove(&key.name).filter(|secret| hash(secret.as_bytes()) == key.hash);
            (key.name, secret)
        };
        Ok(keys.into_iter().map(entry).collect())
    }

    pub fn add(&self, name: &str, secret: &str) -> anyhow::Result<()> {
        ensure!(
            is_name(name),
            "{name:?} cannot name a key; use up to {MAX_NAME_BYTES} letters, digits and . _ @ -, and start with a letter or digit"
        );
        let _lock = self.lock()?;
        let mut keys = self.read()?.unwrap_or_default();
        ensure!(
            keys.named(name).is_none(),
            "there is a key named {name} already; revoke it, or choose another name"
        );
        keys.check_new_secret(secret)?;
        let hash = hash(secret.as_bytes());
        keys.0.push(Key { name: name.to_owned(), id: hash.clone(), caps: Caps::default(), hash });
        self.write_with_secret(keys, name, secret)
    }

    /// Gives a key a new secret. It keeps its id and its caps.
    pub fn rotate(&self, name: &str, secret: &str) -> anyhow::Result<()> {
        let _lock = self.lock()?;
        let mut keys = self.read()?.unwrap_or_default();
        let position = keys.position(name)?;
        keys.check_new_secret(secret)?;
        keys.0[position].hash = hash(secret.as_bytes());
        self.write_with_secret(keys, name, secret)
    }

    /// Returns the caps as `change` has left them.
    pub fn change_caps(&self, name: &str, change: impl FnOnce(&mut Caps)) -> anyhow::Result<Caps> {
        let _lock = self.lock()?;
        let mut keys = self.read()?.unwrap_or_default();
        let position = keys.position(name)?;
        let mut caps = keys.0[position].caps;
        change(&mut caps);
        if caps != keys.0[position].caps {
            keys.0[position].caps = caps;
            self.write(keys)?;
        }
        Ok(caps)
    }

    /// Returns the number of keys that are left.
    pub fn revoke(&self, name: &str) -> anyhow::Result<usize> {
        let _lock = self.lock()?;
        let mut keys = self.read()?.unwrap_or_default();
        let mut secrets = self.secrets()?;
        keys.0.remove(keys.position(name)?);
        let left = keys.0.len();
        self.write(keys)?;
        secrets.keys.remove(name);
        format::write(&self.secrets_path(), secrets, OWNER_ONLY)?;
        Ok(left)
    }

    /// The secret is written before its hash, so that a crash cannot put one in force that cannot be shown.
    fn write_with_secret(&self, keys: Keys, name: &str, secret: &str) -> anyhow::Result<()> {
        let mut secrets = self.secrets()?;
        secrets.keys.insert(name.to_owned(), secret.to_owned());
        format::write(&self.secrets_path(), secrets, OWNER_ONLY)?;
        self.write(keys)
    }

    fn write(&self, Keys(keys): Keys) -> anyhow::Result<()> {
        let mut tables = Tables::default();
        for Key { name, id, caps, hash } in keys {
            if id != hash {
                tables.ids.insert(name.clone(), id);
            }
            if !caps.is_empty() {
                tables.caps.insert(name.clone(), caps);
            }
            tables.keys.insert(name, hash);
        }
        format::write(&self.0, tables, WORLD_READABLE)
    }

    fn secrets_path(&self) -> PathBuf {
        self.0.with_added_extension("secret")
    }

    fn secrets(&self) -> anyhow::Result<Tables> {
        Ok(format::read(&self.secrets_path())?.unwrap_or_default())
    }

    /// Keeps other changes out until it is dropped.
    fn lock(&self) -> anyhow::Result<File> {
        let path = self.0.with_added_extension("lock");
        let locked = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file = File::options().create(true).append(true).mode(OWNER_ONLY).open(&path)?;
            file.lock().map(|()| file)
        };
        locked().map_err(|error| format::failed("change", &self.0, &error))
    }
}

fn is_secret(text: &str) -> bool {
    SECRET_BYTES.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
}

fn rule_for_secrets() -> String {
    format!(
        "a key must be {} to {} ASCII characters without spaces",
        SECRET_BYTES.start(),
        SECRET_BYTES.end()
    )
}

pub fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._@-".contains(&byte))
}

fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}
