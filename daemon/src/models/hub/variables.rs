//! The environment variables and folders of Hugging Face's own tools, which gptoss honours too.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use url::Url;

use crate::http_client::parse_url;
use crate::settings::Environment;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn is_true(environment: &Environment, name: &str) -> bool {
    let text = environment.text(name).unwrap_or_default().to_lowercase();
    matches!(text.as_str(), "1" | "true" | "yes" | "on")
}

pub(super) fn endpoint(environment: &Environment) -> anyhow::Result<Url> {
    let text = environment.text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    parse_url(&text)
        .with_context(|| format!("HF_ENDPOINT is not a URL; write it as {DEFAULT_ENDPOINT} is written"))
}

/// How long the hub may send nothing before a request counts as failed.
pub(super) fn stall_timeout(environment: &Environment) -> anyhow::Result<Duration> {
    let Some(text) = environment.text("HF_HUB_DOWNLOAD_TIMEOUT") else { return Ok(DEFAULT_STALL_TIMEOUT) };
    match text.parse() {
        Ok(seconds) if (0.001..=86_400.0).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => bail!("HF_HUB_DOWNLOAD_TIMEOUT must be a number of seconds, such as 30"),
    }
}

pub(super) struct Token {
    pub text: String,
    /// The file that `hf auth login` saved it in. `None` for one from `HF_TOKEN`.
    pub file: Option<PathBuf>,
}

/// Where the token comes from, for a message.
impl fmt::Display for Token {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(file) => write!(out, "the token in {}", file.display()),
            None => write!(out, "the token in HF_TOKEN"),
        }
    }
}

/// `HF_TOKEN`, or else the token that `hf auth login` saved.
pub(super) fn token(environment: &Environment) -> anyhow::Result<Option<Token>> {
    if is_true(environment, "HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let given = environment.text("HF_TOKEN").map(|text| Token { text, file: None });
    let Some(token) = given.or_else(|| saved_token(environment)) else { return Ok(None) };
    ensure!(
        token.text.bytes().all(|byte| byte.is_ascii_graphic()),
        "{token} has spaces or other odd characters in it; copy it there again"
    );
    Ok(Some(token))
}

fn saved_token(environment: &Environment) -> Option<Token> {
    let of_sudo_caller = || {
        let file = home_behind_sudo(environment)?.join(".cache/huggingface/token");
        // Root must not follow a user's link to a file that the user cannot read.
        (file.exists() && !file.is_symlink()).then_some(file)
    };
    let file = environment
        .path("HF_TOKEN_PATH")
        .or_else(of_sudo_caller)
        .or_else(|| Some(hugging_face_home(environment)?.join("token")))?;
    let text = std::fs::read_to_string(&file).ok()?.trim().to_owned();
    (!text.is_empty()).then_some(Token { text, file: Some(file) })
}

/// The folder in which Hugging Face's tools keep their downloads.
pub fn hugging_face_cache(environment: &Environment) -> Option<PathBuf> {
    environment
        .path("HF_HUB_CACHE")
        .or_else(|| environment.path("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(home_behind_sudo(environment)?.join(".cache/huggingface/hub")))
        .or_else(|| Some(hugging_face_home(environment)?.join("hub")))
}

fn hugging_face_home(environment: &Environment) -> Option<PathBuf> {
    environment.path("HF_HOME").or_else(|| Some(environment.cache_home()?.join("huggingface")))
}

/// The home of the user who ran sudo. sudo moves `HOME` to root's, but the caller's models are in their own.
fn home_behind_sudo(environment: &Environment) -> Option<PathBuf> {
    let is_overridden = ["HF_HOME", "XDG_CACHE_HOME"].iter().any(|name| environment.path(name).is_some());
    if is_overridden { None } else { home_of_sudo_caller(environment) }
}

/// The home of the user who ran the command, with sudo or without.
pub fn callers_home(environment: &Environment) -> Option<PathBuf> {
    home_of_sudo_caller(environment).or_else(|| environment.path("HOME"))
}

fn home_of_sudo_caller(environment: &Environment) -> Option<PathBuf> {
    let user = environment.text("SUDO_USER")?;
    // Unlike /etc/passwd, getent also knows the users of LDAP and the like.
    let output = Command::new("getent").args(["passwd", "--", &user]).output().ok()?;
    let entry = String::from_utf8(output.stdout).ok()?;
    let home = entry.split(':').nth(5)?;
    Some(home.into())
}
