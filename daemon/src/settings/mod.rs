//! The daemon's settings. This module imports nothing else of the daemon.
//!
//! [`table`] defines every setting, and is the place to add one. [`sources`] lays the file, the environment and
//! the command line over the defaults, and checks every value, so the rest of the daemon sees only valid
//! [`Settings`]. [`derived`] gives the folders and the engine's options that follow from them.

mod daemon_name;
mod derived;
mod environment;
mod file;
#[cfg(test)]
mod generated;
mod list_value;
mod model_name;
mod network;
mod quantity;
mod row;
mod secret;
mod sources;
mod suggest;
mod table;
#[cfg(test)]
mod tests;
mod tool_servers;
mod upstream_models;
mod value;

pub use daemon_name::DaemonName;
pub use environment::{Environment, SYSTEM_SETTINGS};
pub use model_name::{HubModel, ModelName, Repository, name_of_folder};
pub use network::Bus;
pub use quantity::Bytes;
pub use row::Row;
pub use sources::{Assignment, Given, Origin};
pub use suggest::did_you_mean;
pub use table::{Settings, TABLE};
pub use tool_servers::{ToolServer, ToolServers};
pub use upstream_models::{UpstreamModel, UpstreamModels};

/// Everything that is wrong with the settings, one problem a line.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct SettingsError(Vec<String>);

impl From<String> for SettingsError {
    fn from(problem: String) -> Self {
        Self(vec![problem])
    }
}
