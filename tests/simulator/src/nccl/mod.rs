//! How the ranks of a communicator meet. See docs/internals/simulator.md.
//!
//! Each rank's `communicator` has one TCP connection to a `hub`, which compares the ranks' calls and combines their
//! parts. Nothing here takes the driver's lock, so a rank still hears its peers while one of its threads waits.

pub mod call;
pub mod communicator;
pub mod debug;
pub mod hub;
pub mod id;
pub mod status;
mod wire;
