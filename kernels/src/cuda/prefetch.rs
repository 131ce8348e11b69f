//! Chooses what each GEMM of a decoding step brings into L2 for a later one.
//!
//! The memory idles while the router runs, between two waves of the experts' blocks, and during a norm. The next layer's
//! QKV matrix is known in advance, unlike the experts, so pieces of it fill those gaps.

use super::driver::Address;
use super::gpu_weights::GpuLayer;
use crate::profile::Operation;

const CACHE_LINE: usize = 128;

/// Consecutive bytes of a matrix.
#[derive(Clone, Copy, Default)]
pub struct Ahead {
    pub start: Address,
    bytes: usize,
}

impl Ahead {
    /// For `operation` in `layer`. A sixteenth of gpt-oss's QKV matrix takes a GB10's memory 3 to 4 microseconds.
    pub fn of(operation: Operation, layers: &[GpuLayer], layer: usize) -> Self {
        let Some(next) = layers.get(layer + 1) else { return Self::default() };
        let sixteenths = match operation {
            Operation::Output => 0..3,
            Operation::GateUp => 3..5,
            Operation::Down => 5..11,
            _ => 0..0,
        };
        let sixteenth = next.qkv.bytes() / 16 / CACHE_LINE * CACHE_LINE;
        Self {
            start: next.qkv.address + (sixteenths.start * sixteenth) as u64,
            bytes: sixteenths.len() * sixteenth,
        }
    }

    /// Whole cache lines, rounded down so that no block passes the piece's end.
    pub fn bytes_for_each(self, blocks: usize) -> usize {
        self.bytes / blocks.max(1) / CACHE_LINE * CACHE_LINE
    }
}
