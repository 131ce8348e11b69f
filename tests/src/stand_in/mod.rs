//! Checkpoints in the published format that stand in for the real ones.
//!
//! Nothing here uses the engine, so that a misreading of the format is not shared with the loader.

mod architecture;
pub mod exports;
mod random;
mod shards;
mod sparse;
mod tensors;
mod tiny;
mod values;

pub use sparse::{write_sparse_20b, write_sparse_120b};
pub use tiny::{Tiny, controls};

fn write_json(path: &std::path::Path, value: &serde_json::Value) -> std::io::Result<()> {
    std::fs::write(path, format!("{value:#}\n"))
}
