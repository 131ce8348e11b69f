//! Checkpoints, Harmony, the KV cache and the scheduler. Knows no HTTP and no async.

pub mod backend;
pub mod budget;
pub mod checkpoint;
pub mod claims;
pub mod comparison;
pub mod constraint;
pub mod container;
pub mod convert;
pub mod dense_choice;
pub mod disk_cache;
mod effort;
pub mod files;
pub mod fit;
pub mod generation_config;
pub mod group;
pub mod harmony;
pub mod known_answers;
mod loops;
mod model;
pub mod options;
pub mod output;
pub mod packed;
pub mod parallel;
pub mod plan;
pub mod progress;
pub mod random;
pub mod rank;
mod record;
mod source;
pub mod tokenizer;
pub mod units;

mod check;
pub mod draft_sources;
mod engine;
mod kv_cache;
pub mod request;
mod runner;
mod scheduler;
mod sequence;
mod speculator;
pub mod stats;

pub use engine::{Engine, NeedsLoad, StartError};
pub use model::Model;
pub use source::LoadError;
