//! Moves pages of a split KV cache between the ranks and the first rank's host, for the prefix cache on disk.
//!
//! To the host, a page is the ranks' own pages one after the other. On the link each is padded to the largest.

use super::Rank;
use crate::cuda::driver::{Address, Pinned, Result};
use crate::cuda::launcher::Launcher;
use crate::cuda::network::Resources;
use crate::{Attention, Capacity, Shape, Share};

fn page_sizes(
    model: &Shape,
    ranks: usize,
    capacity: &Capacity,
    pool: Attention,
) -> impl Iterator<Item = usize> {
    Share::all(ranks).map(move |share| capacity.cache.dtype.page_bytes(&share.shape(model), pool))
}

/// The size of each rank's page on the link.
pub fn part_bytes(model: &Shape, share: Share, capacity: &Capacity, pool: Attention) -> usize {
    page_sizes(model, share.ranks, capacity, pool).max().unwrap_or(0)
}

impl Rank {
    /// The pinned memory that a page of `pool` passes through.
    pub fn page_staging_bytes(&self, capacity: &Capacity, pool: Attention) -> usize {
        self.share.ranks * part_bytes(&self.model, self.share, capacity, pool)
    }

    /// The first rank waits for all ranks' parts of the page at `page`, and appends them to `contents`.
    pub fn read_page(
        &self,
        resources: &Resources,
        pool: Attention,
        page: Address,
        staging: &mut Pinned,
        contents: &mut Vec<u8>,
    ) -> Result<()> {
        let Resources { context, capacity, .. } = resources;
        let part_bytes = part_bytes(&self.model, self.share, capacity, pool);
        context.copy(page, self.own_part(part_bytes), resources.page_bytes(pool))?;
        self.all_gather(&mut Launcher::new(resources), part_bytes)?;
        if !self.share.is_first() {
            return Ok(());
        }
        staging.download(self.parts.address(), self.share.ranks * part_bytes)?;
        let sizes = page_sizes(&self.model, self.share.ranks, capacity, pool);
        for (part, bytes) in staging.bytes()?.chunks(part_bytes).zip(sizes) {
            contents.extend_from_slice(&part[..bytes]);
        }
        Ok(())
    }

    /// Fills the page at `page` on every rank, from the first rank's `contents`.
    pub fn write_page(
        &self,
        resources: &Resources,
        pool: Attention,
        page: Address,
        staging: &mut Pinned,
        mut contents: &[u8],
    ) -> Result<()> {
        let Resources { context, capacity, .. } = resources;
        let part_bytes = part_bytes(&self.model, self.share, capacity, pool);
        let all_bytes = self.share.ranks * part_bytes;
        if self.share.is_first() {
            let sizes = page_sizes(&self.model, self.share.ranks, capacity, pool);
            for (part, bytes) in staging.bytes()?.chunks_mut(part_bytes).zip(sizes) {
                let (own, later) = contents.split_at(bytes);
                part[..bytes].copy_from_slice(own);
                contents = later;
            }
            staging.upload(all_bytes, self.parts.address())?;
        }
        self.broadcast(&mut Launcher::new(resources), self.parts.address(), all_bytes)?;
        context.copy(self.own_part(part_bytes), page, resources.page_bytes(pool))
    }
}
