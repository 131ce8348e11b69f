//! Moves whole pages of a network's KV cache: within the GPU, to the host and back. All run in the stream's order.

use super::driver::{Address, Pinned, Result};
use super::network::{Network, Resources};
use crate::{Attention, DeviceError};

impl Network {
    /// The size of a page as the host gets and gives it. In a split model, only the first rank's host does.
    pub fn host_page_bytes(&self, pool: Attention) -> usize {
        let resources = &self.resources;
        match &resources.rank {
            Some(rank) if !rank.share.is_first() => 0,
            _ => resources.capacity.cache.dtype.page_bytes(resources.model_shape(), pool),
        }
    }

    fn page_address(&self, pool: Attention, page: u32) -> Result<Address> {
        let Resources { workspace, weights, capacity, .. } = &self.resources;
        if page as usize >= capacity.cache.pages(pool) {
            return Err(DeviceError::Internal("a page to copy does not exist".into()));
        }
        Ok(workspace.page(&weights.shape, pool, page))
    }

    pub fn copy_page(&self, pool: Attention, from: u32, to: u32) -> Result<()> {
        let source = self.page_address(pool, from)?;
        let destination = self.page_address(pool, to)?;
        let bytes = self.resources.page_bytes(pool);
        if bytes == 0 || from == to {
            return Ok(());
        }
        self.resources.context.copy(source, destination, bytes)
    }

    /// Waits for the page, and appends it to `contents`.
    pub fn read_page(&mut self, pool: Attention, page: u32, contents: &mut Vec<u8>) -> Result<()> {
        let bytes = self.resources.page_bytes(pool);
        if bytes == 0 {
            return Ok(());
        }
        let address = self.page_address(pool, page)?;
        let staging = page_staging(&mut self.page_staging, &self.resources)?;
        if let Some(rank) = &self.resources.rank {
            return rank.read_page(&self.resources, pool, address, staging, contents);
        }
        staging.download(address, bytes)?;
        contents.extend_from_slice(&staging.bytes()?[..bytes]);
        Ok(())
    }

    pub fn write_page(&mut self, pool: Attention, page: u32, contents: &[u8]) -> Result<()> {
        let bytes = self.resources.page_bytes(pool);
        if bytes == 0 {
            return Ok(());
        }
        let address = self.page_address(pool, page)?;
        let staging = page_staging(&mut self.page_staging, &self.resources)?;
        if let Some(rank) = &self.resources.rank {
            return rank.write_page(&self.resources, pool, address, staging, contents);
        }
        staging.bytes()?[..bytes].copy_from_slice(contents);
        staging.upload(bytes, address)
    }
}

/// Allocates the pinned memory when a page first needs it.
fn page_staging<'a>(staging: &'a mut Option<Pinned>, resources: &Resources) -> Result<&'a mut Pinned> {
    let bytes_for = |pool| match &resources.rank {
        Some(rank) => rank.page_staging_bytes(&resources.capacity, pool),
        None => resources.page_bytes(pool),
    };
    match staging {
        Some(staging) => Ok(staging),
        none => {
            let bytes = bytes_for(Attention::Full).max(bytes_for(Attention::Window));
            Ok(none.insert(Pinned::new(&resources.context, bytes)?))
        }
    }
}
