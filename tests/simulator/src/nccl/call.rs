//! What the ranks must agree on in a collective, and what it computes from their parts.

use std::fmt;

use crate::numbers::{Brain, Half};

/// The name and size of each `ncclDataType_t`, in the order of their numbers.
const TYPES: [(&str, u64); 12] = [
    ("ncclInt8", 1),
    ("ncclUint8", 1),
    ("ncclInt32", 4),
    ("ncclUint32", 4),
    ("ncclInt64", 8),
    ("ncclUint64", 8),
    ("ncclFloat16", 2),
    ("ncclFloat32", 4),
    ("ncclFloat64", 8),
    ("ncclBfloat16", 2),
    ("ncclFloat8e4m3", 1),
    ("ncclFloat8e5m2", 1),
];

#[derive(Clone, Copy, PartialEq)]
pub struct DataType(u32);

impl DataType {
    pub const FLOAT32: Self = Self(7);
    pub const BFLOAT16: Self = Self(9);

    pub fn from_number(number: u32) -> Option<Self> {
        TYPES.get(number as usize).map(|_| Self(number))
    }

    pub fn number(self) -> u32 {
        self.0
    }

    pub fn name(self) -> &'static str {
        TYPES[self.0 as usize].0
    }

    pub fn size(self) -> u64 {
        TYPES[self.0 as usize].1
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    /// A sum of `FLOAT32` or `BFLOAT16`.
    AllReduce,
    AllGather,
    Broadcast {
        root: usize,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub struct Call {
    pub operation: Operation,
    pub data_type: DataType,
    pub count: u64,
    /// NCCL requires that all ranks capture a collective, or none.
    pub in_graph: bool,
}

impl Call {
    /// The log's name for the operation.
    pub fn kind(&self) -> &'static str {
        match self.operation {
            Operation::AllReduce => "all_reduce",
            Operation::AllGather => "all_gather",
            Operation::Broadcast { .. } => "broadcast",
        }
    }

    pub fn send_bytes(&self) -> u64 {
        self.count.saturating_mul(self.data_type.size())
    }

    pub fn receive_bytes(&self, ranks: usize) -> u64 {
        let parts = if self.operation == Operation::AllGather { ranks } else { 1 };
        self.send_bytes().saturating_mul(parts as u64)
    }

    /// Whether a rank's send buffer is read.
    pub fn sends(&self, rank: usize) -> bool {
        !matches!(self.operation, Operation::Broadcast { root } if root != rank)
    }

    /// Where in its receive buffer a rank's own part belongs.
    pub fn own_offset(&self, rank: usize) -> u64 {
        if self.operation == Operation::AllGather { self.send_bytes() * rank as u64 } else { 0 }
    }

    /// The bytes that cross the busiest link of a ring, in one direction.
    pub fn link_bytes(&self, ranks: usize) -> u64 {
        let hops = ranks as u64 - 1;
        match self.operation {
            Operation::AllReduce => 2 * hops * self.send_bytes() / ranks as u64,
            Operation::AllGather => hops * self.send_bytes(),
            Operation::Broadcast { .. } => hops.min(1) * self.send_bytes(),
        }
    }

    /// What every rank receives, given each rank's part.
    pub fn combine(&self, mut parts: Vec<Vec<u8>>) -> Vec<u8> {
        match self.operation {
            Operation::AllReduce if self.data_type == DataType::BFLOAT16 => ring_sum(&parts, add_bfloat16),
            Operation::AllReduce => ring_sum(&parts, add_float32),
            Operation::AllGather => parts.concat(),
            Operation::Broadcast { root } => parts.swap_remove(root),
        }
    }

    /// What a rank receives once a peer is lost: its own part, and zeros for the rest.
    pub fn alone(&self, part: &[u8], rank: usize, ranks: usize) -> Vec<u8> {
        let mut result = vec![0; self.receive_bytes(ranks) as usize];
        result[self.own_offset(rank) as usize..][..part.len()].copy_from_slice(part);
        result
    }

    /// Flips the highest bit of each sum's mantissa, which is bit 6 of its second most significant byte.
    pub fn corrupt(&self, sums: &mut [u8]) {
        let size = self.data_type.size() as usize;
        for sum in sums.chunks_exact_mut(size) {
            sum[size - 2] ^= 0x40;
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.count;
        let data_type = self.data_type.name();
        match self.operation {
            Operation::AllReduce => write!(out, "ncclAllReduce of {count} {data_type}"),
            Operation::AllGather => write!(out, "ncclAllGather of {count} {data_type}"),
            Operation::Broadcast { root } => {
                write!(out, "ncclBroadcast of {count} {data_type} from rank {root}")
            }
        }?;
        if self.in_graph { write!(out, " in a graph") } else { Ok(()) }
    }
}

/// A ring cuts the buffer into a chunk for each rank. The sum of chunk `c` starts at rank `c + 1` and ends at rank `c`.
fn ring_sum<const SIZE: usize>(
    parts: &[Vec<u8>],
    add: impl Fn([u8; SIZE], [u8; SIZE]) -> [u8; SIZE],
) -> Vec<u8> {
    let parts: Vec<&[[u8; SIZE]]> = parts.iter().map(|part| part.as_chunks().0).collect();
    let ranks = parts.len();
    let count = parts[0].len();
    let chunk_len = count.div_ceil(ranks);
    let sum = |index: usize| {
        let first = index / chunk_len + 1;
        let term = |step: usize| parts[(first + step) % ranks][index];
        (1..ranks).map(term).fold(term(0), &add)
    };
    (0..count).flat_map(sum).collect()
}

fn add_float32(left: [u8; 4], right: [u8; 4]) -> [u8; 4] {
    (f32::from_le_bytes(left) + f32::from_le_bytes(right)).to_le_bytes()
}

fn add_bfloat16(left: [u8; 2], right: [u8; 2]) -> [u8; 2] {
    let widen = |bytes| Brain::widen(u16::from_le_bytes(bytes).into());
    (Brain::narrow(widen(left) + widen(right)) as u16).to_le_bytes()
}
