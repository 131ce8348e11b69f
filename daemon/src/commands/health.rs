//! `gptoss health` asks this machine's daemon for `/health`. It is the health check of an image without curl.

use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::Args;
use serde_json::Value;

use super::server_flags::local_url;
use super::{DaemonFlag, SettingsFlags, say};
use crate::http_client::{self, root_cause};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    daemon: DaemonFlag,
    #[command(flatten)]
    settings: SettingsFlags,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let settings = flags.settings.read()?;
    let daemon = flags.daemon.find_if_running(Some(&settings))?;
    let url = format!("{}/health", local_url(daemon.as_ref(), &settings));
    // A certificate is for the name that clients use, and not for this address. The request holds no secret.
    let client =
        http_client::builder(false).tls_danger_accept_invalid_certs(true).timeout(TIMEOUT).build()?;
    let reply = client.get(&url).send().map_err(|error| {
        anyhow!("{url} does not answer: {}; see the daemon's log, and server.listen", root_cause(&error))
    })?;
    let code = reply.status();
    let body: Value = serde_json::from_reader(reply).unwrap_or_default();
    match (body["status"].as_str(), body["error"]["message"].as_str()) {
        (Some(state), _) if code.is_success() => say(state),
        (_, Some(reason)) => bail!("{reason}"),
        _ => bail!("{url} answered {code}, but not as gptoss does; check server.listen"),
    }
    Ok(())
}
