//! The devices that run gpt-oss, and the weight layout that they read. This crate knows no requests and opens no
//! file of the model.
//!
//! Start with [`Device`], which is all that the engine sees, and [`forward_pass`], which both devices share. [`cpu`] and
//! [`cuda`] implement them, and [`bring_up`] takes a GPU from its discovery to a tuned and tested device.

mod batch;
pub mod bring_up;
mod bytes;
pub mod cpu;
pub mod cuda;
mod decision;
mod device;
mod draft;
mod error;
mod forward;
mod inspection;
mod kv_cache;
pub mod layout;
pub mod number;
pub mod profile;
pub mod rows;
mod sampling;
mod shape;
mod share;
pub mod two_stage;
mod weights;

pub use batch::{Batch, Capacity, PendingToken, Span, check_batch};
pub use bytes::Bytes;
pub use decision::{Decision, Subject};
pub use device::Device;
pub use draft::{AuxNorm, DraftShape, DraftWeights, HeldStates, MASK_ROW, States, check_draft_batch};
pub use error::DeviceError;
pub use forward::{Stages, forward_pass};
pub use inspection::{Inspect, MAX_LOGIT_ROWS, ReplaceDense};
pub use kv_cache::{KvCacheSize, KvDtype, NO_PAGE, PAGE_TOKENS};
pub use layout::{Matrix, MatrixLayout, WeightDtype};
pub use sampling::{
    Filter, LogitBias, Logprobs, MAX_TOP_LOGPROBS, NonFinite, Sample, SampleMode, SampleRequest, noise,
};
pub use shape::{Attention, GQA_GROUP, HEAD_DIM, Rope, Shape};
pub use share::Share;
pub use weights::{Layer, Linear, LmHead, Weights};
