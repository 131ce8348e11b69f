//! Control over D-Bus. [`interface`] is the daemon's side, and [`client`] is the side of the commands.

mod client;
mod finding;
mod interface;
mod names;
mod polkit;
mod rows;
mod socket;

use std::time::Duration;

pub use client::{Daemon, Denied, ListedModel};
pub use finding::Daemons;
use interface::Interface;
pub use rows::{RequestRow, UsageRow};
use zbus::Connection;
use zbus::connection::Builder;

use crate::keys::KeyFile;
use crate::ledger::Ledger;
use crate::settings::{Bus, Environment, Settings};
use crate::supervisor::{Supervisor, WarningKind};

const PATH: &str = "/org/gptoss/Server1";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const RECONNECT_DELAY: Duration = Duration::from_secs(3);

fn bus_to_use(settings: &Settings) -> Bus {
    let environment = &settings.environment;
    match settings.service.bus {
        _ if settings.service.socket_folder.0.is_some() => Bus::Off,
        Some(bus) => bus,
        // This comes first, because a user's own systemd starts services too, and gives them its session bus.
        None if has_session(environment) => Bus::Session,
        None if environment.is_service() => Bus::System,
        None => Bus::Off,
    }
}

fn has_session(environment: &Environment) -> bool {
    environment.text("DBUS_SESSION_BUS_ADDRESS").is_some()
}

fn builder_for(bus: Bus) -> Builder<'static> {
    if bus == Bus::System { Builder::system() } else { Builder::session() }
}

fn describe(bus: Bus) -> &'static str {
    if bus == Bus::System { "the system bus" } else { "the session bus" }
}

async fn connect_with_timeout(builder: Builder<'_>) -> zbus::Result<Connection> {
    let outcome = tokio::time::timeout(CONNECT_TIMEOUT, builder.build()).await;
    outcome.unwrap_or_else(|_| Err(zbus::Error::Failure("it does not answer".into())))
}

/// Puts the daemon on its bus. This returns after the first try, and a task then reconnects whenever needed.
pub async fn offer(supervisor: Supervisor, ledger: Ledger, keys: Option<KeyFile>) {
    let settings = supervisor.settings();
    let bus = bus_to_use(&settings);
    let interface = Interface { supervisor, ledger, keys, bus, name: settings.service.name.clone() };
    if let Some(folder) = &settings.service.socket_folder.0 {
        return socket::offer(folder, interface);
    }
    if bus == Bus::Off {
        tracing::info!("serving without D-Bus, so `gptoss status` and its kin cannot reach this daemon");
        return;
    }
    let connection = claim_name(&interface).await;
    tokio::spawn(stay_connected(interface, connection));
}

async fn stay_connected(interface: Interface, mut connection: Option<Connection>) {
    loop {
        match connection {
            Some(connection) => tokio::select! {
                () = connection.closed() => {}
                _ = interface.signal_changes(&connection) => {}
            },
            None => tokio::time::sleep(RECONNECT_DELAY).await,
        }
        connection = claim_name(&interface).await;
    }
}

/// Connects and takes the daemon's name. A failure shows as a warning in the status until a later try works.
async fn claim_name(interface: &Interface) -> Option<Connection> {
    let name = names::bus_name(&interface.name);
    let bus = describe(interface.bus);
    match connect_as(&name, interface).await {
        Ok(connection) => {
            interface.supervisor.set_warning(WarningKind::NoBus, None);
            tracing::info!("on {bus} as {name}");
            Some(connection)
        }
        Err(error) => {
            let mut warning = format!("serving without D-Bus until {name} can be had on {bus}: {error}");
            if matches!(error, zbus::Error::NameTaken) {
                warning += "; give this daemon a service.name of its own";
            }
            interface.supervisor.set_warning(WarningKind::NoBus, Some(warning));
            None
        }
    }
}

async fn connect_as(name: &str, interface: &Interface) -> zbus::Result<Connection> {
    /// Without flags, a request for a name that is taken joins its queue.
    const QUEUE: u32 = 0;

    let builder = builder_for(interface.bus)
        .allow_name_replacements(false)
        .replace_existing_names(false)
        .serve_at(PATH, interface.clone())
        .name(name.to_owned());
    let connection = connect_with_timeout(builder).await?;
    if !interface.name.is_default() {
        let the_bus = Some("org.freedesktop.DBus");
        let request = (names::NAMED_DAEMONS, QUEUE);
        connection.call_method(the_bus, "/org/freedesktop/DBus", the_bus, "RequestName", &request).await?;
    }
    Ok(connection)
}
