//! The sizes of the paged KV cache, which are the same on every device.
//!
//! The cache has two pools of pages: one for the layers with full attention, and one for those with a sliding window.
//! A page holds 64 tokens in all the layers of its pool. A sequence has a block table for each pool, which lists its
//! pages in order.

use serde::{Deserialize, Serialize};

use crate::{Attention, Shape};

pub const PAGE_TOKENS: usize = 64;
/// Stands in a window pool's block table for a page that has slid out of the window.
pub const NO_PAGE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KvDtype {
    Bf16,
    /// E4M3, unscaled and saturating.
    Fp8,
    /// Only for the reference kernels, which round nothing.
    F32,
}

impl KvDtype {
    pub fn value_bytes(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    /// The keys and values of one page, in all the layers of its pool.
    pub fn page_bytes(self, shape: &Shape, pool: Attention) -> usize {
        shape.layers_of(pool) * 2 * shape.kv_width() * PAGE_TOKENS * self.value_bytes()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KvCacheSize {
    pub dtype: KvDtype,
    pub full_pages: usize,
    pub window_pages: usize,
}

impl KvCacheSize {
    pub fn pages(&self, pool: Attention) -> usize {
        match pool {
            Attention::Full => self.full_pages,
            Attention::Window => self.window_pages,
        }
    }

    pub fn pool_bytes(&self, shape: &Shape, pool: Attention) -> usize {
        self.pages(pool) * self.dtype.page_bytes(shape, pool)
    }

    pub fn bytes(&self, shape: &Shape) -> usize {
        self.pool_bytes(shape, Attention::Full) + self.pool_bytes(shape, Attention::Window)
    }
}
