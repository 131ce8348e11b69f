//! How the commands that are clients of the HTTP API find their server.

use anyhow::ensure;
use clap::Args;

use super::{DaemonFlag, SettingsFlags, client_key};
use crate::bus::Daemon;
use crate::server::Access;
use crate::settings::Settings;

#[derive(Args)]
pub struct ServerFlags {
    /// The server, as its clients reach it [default: the running daemon's address, else server.listen]
    #[arg(long, value_parser = base_url)]
    url: Option<String>,
    /// The name of one of this machine's keys [default: the key in GPT_OSS_API_KEY, else the usual one]
    #[arg(long, value_name = "NAME", value_parser = client_key::parse_name)]
    pub key: Option<String>,
    #[command(flatten)]
    daemon: DaemonFlag,
    #[command(flatten)]
    settings: SettingsFlags,
}

pub struct Server {
    /// The base URL, without `/v1`.
    pub url: String,
    /// Whether this is the server of this machine, and not one that `--url` names.
    pub is_local: bool,
}

fn base_url(text: &str) -> anyhow::Result<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:[]%~".contains(&byte));
    ensure!(
        is_plain && (text.starts_with("http://") || text.starts_with("https://")),
        "write it as http://HOST:PORT"
    );
    Ok(text.trim_end_matches('/').trim_end_matches("/v1").to_owned())
}

/// The base URL of this machine's server. A running daemon knows it better than the settings, which lack its flags.
pub fn local_url(daemon: Option<&Daemon>, settings: &Settings) -> String {
    match daemon.and_then(|daemon| daemon.status().ok()) {
        Some(status) => status.observed.url,
        None => Access::from(settings).local_url(settings.server.listen),
    }
}

impl ServerFlags {
    pub fn find(&self) -> anyhow::Result<(Settings, Server)> {
        let settings = self.settings.read()?;
        let daemon = match self.daemon.find_if_running(Some(&settings)) {
            // The URL already says which of several daemons is meant.
            Err(_) if self.url.is_some() && self.daemon.daemon.is_none() => None,
            outcome => outcome?,
        };
        let url = self.url.clone().unwrap_or_else(|| local_url(daemon.as_ref(), &settings));
        Ok((settings, Server { url, is_local: self.url.is_none() }))
    }
}
