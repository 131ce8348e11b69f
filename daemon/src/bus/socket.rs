//! D-Bus without a bus, as in a container. Each daemon has a Unix socket in `service.socket_folder`, and a command
//! talks to it peer to peer.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use zbus::connection::Builder;
use zbus::{Connection, Guid};

use super::interface::Interface;
use super::{PATH, RECONNECT_DELAY, connect_with_timeout};
use crate::settings::DaemonName;
use crate::supervisor::WarningKind;

/// Commands that talk to a daemon read no settings, so they find the folder in the setting's variable.
pub const FOLDER_VARIABLE: &str = "GPTOSS_SERVICE_SOCKET_FOLDER";
const PREFIX: &str = "gptoss-";
const SUFFIX: &str = ".socket";

fn path_of(folder: &Path, name: &DaemonName) -> PathBuf {
    folder.join(format!("{PREFIX}{name}{SUFFIX}"))
}

/// A failure shows as a warning in the status, as it does on a bus.
pub fn offer(folder: &Path, interface: Interface) {
    let path = path_of(folder, &interface.name);
    match listen(&path) {
        Ok(listener) => {
            tracing::info!("taking commands on {}", path.display());
            tokio::spawn(accept_forever(listener, interface));
        }
        Err(error) => {
            let cure = match error.kind() {
                ErrorKind::AddrInUse => "give this daemon a service.name of its own",
                _ => "service.socket_folder must be a writable folder",
            };
            let warning = format!(
                "commands cannot reach this daemon: cannot listen on {}: {error}; {cure}",
                path.display()
            );
            interface.supervisor.set_warning(WarningKind::NoBus, Some(warning));
        }
    }
}

fn listen(path: &Path) -> io::Result<tokio::net::UnixListener> {
    // A socket outlasts its daemon, and then refuses connections.
    if UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        fs::remove_file(path)?;
    }
    let listener = tokio::net::UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

async fn accept_forever(listener: tokio::net::UnixListener, interface: Interface) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(serve(stream, interface.clone()))),
            // The process has probably run out of descriptors, which the HTTP server reports.
            Err(_) => tokio::time::sleep(RECONNECT_DELAY).await,
        }
    }
}

async fn serve(stream: tokio::net::UnixStream, interface: Interface) -> zbus::Result<()> {
    // The socket's mode says the same, but only from just after it was bound.
    let caller = stream.peer_cred()?.uid();
    if caller != 0 && caller != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    let builder = Builder::unix_stream(stream.into_std()?).server(Guid::generate()).p2p();
    let connection = connect_with_timeout(builder.serve_at(PATH, interface.clone())).await?;
    tokio::select! {
        () = connection.closed() => Ok(()),
        outcome = interface.signal_changes(&connection) => outcome,
    }
}

/// The daemons that have left a socket in `folder`. Some of them may have ended.
pub fn names_in(folder: &Path) -> Vec<DaemonName> {
    let name_of = |entry: fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?.parse().ok()
    };
    let mut names: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(name_of).collect();
    names.sort();
    names
}

pub async fn connect(folder: &Path, name: &DaemonName) -> zbus::Result<Connection> {
    let stream = UnixStream::connect(path_of(folder, name))?;
    connect_with_timeout(Builder::unix_stream(stream).p2p()).await
}
