//! What an `ncclUniqueId` holds.

use std::ffi::CStr;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::LazyLock;

/// Tells this process from others. A process id would not, across namespaces.
pub static PROCESS_TOKEN: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

#[repr(C)]
pub struct UniqueId([u8; 128]);

impl UniqueId {
    /// The id of a hub in this process.
    pub fn new(hub: SocketAddr) -> Self {
        let text = format!("{hub} {}", *PROCESS_TOKEN);
        let mut bytes = [0; _];
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        Self(bytes)
    }

    /// The hub's address, and the token of its process.
    pub fn read(&self) -> Option<(SocketAddr, u64)> {
        let text = CStr::from_bytes_until_nul(&self.0).ok()?.to_str().ok()?;
        let (hub, token) = text.split_once(' ')?;
        Some((hub.parse().ok()?, token.parse().ok()?))
    }
}
