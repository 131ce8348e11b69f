//! Finds the running daemons, and chooses the one that a command means.

use std::path::Path;
use std::rc::Rc;

use anyhow::{anyhow, bail};
use tokio::runtime::Runtime;
use zbus::Connection;

use super::client::Daemon;
use super::{builder_for, connect_with_timeout, describe, has_session, names, socket};
use crate::settings::{Bus, DaemonName, Environment};

/// No daemon runs, or none that the command means. Some commands then do without one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Absent(String);

/// The caller's own daemons on the session bus, and then the services on the system bus. Where the environment names
/// a folder of sockets, they are the daemons in there instead.
pub struct Daemons {
    pub found: Vec<Daemon>,
    /// For each bus that has none, why.
    absences: Vec<String>,
    /// What to do if there is none.
    cure: &'static str,
}

impl Daemons {
    pub fn find(environment: &Environment) -> anyhow::Result<Self> {
        let runtime = Rc::new(tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        if let Some(folder) = environment.path(socket::FOLDER_VARIABLE) {
            return Ok(Self::on_sockets(&folder, &runtime));
        }
        let mut found = Vec::new();
        let mut absences = Vec::new();
        for bus in [Bus::Session, Bus::System] {
            if bus == Bus::Session && !has_session(environment) {
                continue;
            }
            match runtime.block_on(daemons_on(bus)) {
                Ok((_, names)) if names.is_empty() => absences.push(format!("none is on {}", describe(bus))),
                Ok((connection, names)) => {
                    let daemon = |name| Daemon::new(name, bus, connection.clone(), runtime.clone());
                    found.extend(names.into_iter().map(daemon));
                }
                Err(error) => absences.push(format!("{} cannot be reached: {error}", describe(bus))),
            }
        }
        let cure = if found.is_empty() && crate::units::is_active(crate::units::WORKER) {
            "this machine is a worker, so ask on its leader, or see `journalctl -u gptoss-worker`"
        } else {
            "start one with `sudo systemctl start gptoss`, and see why it stopped with `journalctl -u gptoss`"
        };
        Ok(Self { found, absences, cure })
    }

    fn on_sockets(folder: &Path, runtime: &Rc<Runtime>) -> Self {
        let mut found = Vec::new();
        let mut absences = vec![format!("none answers on a socket in {}", folder.display())];
        for name in socket::names_in(folder) {
            match runtime.block_on(socket::connect(folder, &name)) {
                Ok(connection) => found.push(Daemon::new(name, Bus::Off, connection, runtime.clone())),
                Err(error) => absences.push(format!("that of {name} cannot be reached: {error}")),
            }
        }
        Self { found, absences, cure: "run this beside the daemon and as its user, as `docker exec` does" }
    }

    /// The daemon named `wanted`. Without a name, it is the default daemon of the first bus that has any, or else
    /// the only one there.
    pub fn choose(mut self, wanted: Option<&DaemonName>) -> anyhow::Result<Daemon> {
        let Some(is_service) = self.found.first().map(Daemon::is_service) else {
            bail!(Absent(format!(
                "found no running gptoss ({}); {}",
                self.absences.join(", and "),
                self.cure
            )));
        };
        let running = self.found.iter().map(|daemon| daemon.name.as_str()).collect::<Vec<_>>().join(", ");
        if let Some(wanted) = wanted {
            let daemon = self.found.into_iter().find(|daemon| daemon.name == *wanted);
            return daemon.ok_or_else(|| {
                Absent(format!("no running gptoss is named {wanted}; these are running: {running}")).into()
            });
        }
        self.found.retain(|daemon| daemon.is_service() == is_service);
        let is_alone = self.found.len() == 1;
        let daemon = self.found.into_iter().find(|daemon| is_alone || daemon.name.is_default());
        daemon.ok_or_else(|| anyhow!("several daemons are running: {running}; choose one with --daemon NAME"))
    }

    /// As [`Self::choose`], but `None` where the daemon is not running. An unclear choice is still an error.
    pub fn choose_if_running(self, wanted: Option<&DaemonName>) -> anyhow::Result<Option<Daemon>> {
        match self.choose(wanted) {
            Err(error) if error.is::<Absent>() => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

async fn daemons_on(bus: Bus) -> zbus::Result<(Connection, Vec<DaemonName>)> {
    let connection = connect_with_timeout(builder_for(bus)).await?;
    let on_the_bus = zbus::fdo::DBusProxy::new(&connection).await?.list_names().await?;
    let mut daemons: Vec<_> = on_the_bus.iter().filter_map(|name| names::daemon_at(name.as_str())).collect();
    daemons.sort();
    Ok((connection, daemons))
}
