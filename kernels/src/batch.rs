//! The work of one step, and the limits that a device sets on it.

use serde::{Deserialize, Serialize};

use crate::{Attention, DeviceError, KvCacheSize, PAGE_TOKENS, Shape};

/// Consecutive tokens of one sequence: one when decoding, a few when verifying drafts, and many in a prefill chunk.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    /// The position of `tokens[0]`. Every visible key before it is in the KV cache when this span attends.
    pub position: usize,
    pub tokens: &'a [u32],
    /// How many of the last tokens need logits.
    pub outputs: usize,
    /// The sequence's block table in each pool, indexed by position / `PAGE_TOKENS`.
    pub full_table: &'a [u32],
    pub window_table: &'a [u32],
}

impl<'a> Span<'a> {
    pub fn block_table(&self, pool: Attention) -> &'a [u32] {
        match pool {
            Attention::Full => self.full_table,
            Attention::Window => self.window_table,
        }
    }
}

/// The spans of one step. Their outputs are numbered in order, and a `SampleRequest` names one by that number.
pub type Batch<'a> = [Span<'a>];

/// A token of a batch that the device has sampled, and that the host has not read yet. A span has at most one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PendingToken {
    /// Its place among all the batch's tokens. What the span has in that place is ignored.
    pub row: usize,
    /// Its place among the requests of the last `sample`.
    pub sample: usize,
}

/// The most that a device is ever asked for. It allocates for this once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// Tokens in one batch, and so also its outputs.
    pub tokens: usize,
    /// Spans in one batch.
    pub spans: usize,
    /// Positions in one sequence.
    pub context: usize,
    pub cache: KvCacheSize,
}

/// Checks that the batch fits the device, and that no two of its spans write to one page.
///
/// Kernels write without locks and, on a GPU, without bounds checks. This is what makes that sound.
pub fn check_batch(batch: &Batch<'_>, shape: &Shape, capacity: &Capacity) -> Result<(), DeviceError> {
    let tokens: usize = batch.iter().map(|span| span.tokens.len()).sum();
    ensure(tokens <= capacity.tokens && batch.len() <= capacity.spans, "is larger than planned")?;
    let mut written = Vec::new();
    for span in batch {
        let end = span.position + span.tokens.len();
        ensure(!span.tokens.is_empty() && span.outputs <= span.tokens.len(), "has a malformed span")?;
        ensure(end <= capacity.context, "passes the context")?;
        ensure(span.tokens.iter().all(|&token| (token as usize) < shape.vocab_size), "has an unknown token")?;
        for pool in [Attention::Full, Attention::Window] {
            let table = span.block_table(pool);
            let first_read = shape.first_visible(pool, span.position) / PAGE_TOKENS;
            let first_written = span.position / PAGE_TOKENS;
            let table_end = end.div_ceil(PAGE_TOKENS);
            let max_page = table.get(first_read..table_end).and_then(|pages| pages.iter().max());
            ensure(
                max_page.is_some_and(|&page| (page as usize) < capacity.cache.pages(pool)),
                "lacks a page",
            )?;
            written.extend(table[first_written..table_end].iter().map(|&page| (pool as u8, page)));
        }
    }
    written.sort_unstable();
    ensure(written.windows(2).all(|pair| pair[0] != pair[1]), "writes a page twice")
}

fn ensure(holds: bool, fault: &str) -> Result<(), DeviceError> {
    if holds { Ok(()) } else { Err(DeviceError::Internal(format!("a batch {fault}"))) }
}
