//! A model that is split over several GPUs, as its leader sees it. See docs/internals/parallel.md.
//!
//! Each *rank* is a process with one GPU: a child of the leader, or of a `gptoss worker` on another machine. The leader
//! holds no GPU. It sends every rank the same [`messages`] over a [`link`], and the ranks exchange their tensors through
//! NCCL. So whatever goes wrong with a rank, ending the processes is all that it takes to start afresh.
//!
//! `ranks` starts them, `forming` takes them through a load, and `device` then stands for them all.

mod agreement;
mod copies;
mod device;
mod forming;
pub mod handshake;
pub(crate) mod link;
pub(crate) mod messages;
mod post;
mod ranks;
mod report;
mod secret;
pub(crate) mod transport;

pub(crate) use device::GroupDevice;
pub(crate) use forming::{Survey, form};
pub use post::Post;
pub use ranks::GroupHealth;
pub use secret::Secret;
