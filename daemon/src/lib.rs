//! The commands, settings and HTTP APIs of the `gptoss` binary.

pub mod api;
mod bench;
mod bus;
pub mod commands;
mod heap;
pub mod http_client;
pub mod keys;
pub mod ledger;
mod logging;
pub mod model_slot;
pub mod models;
mod quote;
pub mod server;
pub mod settings;
mod shares;
mod shell;
mod sigbus;
pub mod status;
pub mod store;
mod supervisor;
pub mod tools;
mod units;
mod worker;
