//! A GPU in software, stricter than hardware: see `docs/internals/simulator.md`.
//!
//! `api` is libcuda's C interface, over `driver`'s streams, graphs and copies. A kernel's text is read by
//! `ptx`, turned into closures by `decode`, and run a warp at a time by `machine`. `api` also exports libnccl's
//! interface, whose ranks meet through `nccl`.

mod api;
mod decode;
mod driver;
mod error;
mod fatbin;
mod machine;
mod mapping;
mod memory;
mod model;
mod nccl;
mod nodes;
mod numbers;
mod ptx;
mod settings;
mod timing;

pub use driver::{CaptureMode, Event, Function, Gpu, Graph, Launch, Module, Stream};
pub use error::{Code, Error};
pub use settings::Settings;
