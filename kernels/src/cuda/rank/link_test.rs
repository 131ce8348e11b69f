//! Proves each collective of a new group on known values, and times the all-reduce.
//!
//! NCCL connects the ranks when a collective first needs it, so this also keeps that wait out of the first request.

use serde::{Deserialize, Serialize};

use super::{BF16_BYTES, Rank, upload};
use crate::cuda::driver::{Address, Event, Graph, Pinned, Result};
use crate::cuda::launcher::Launcher;
use crate::cuda::network::Resources;
use crate::cuda::step::Rows;
use crate::cuda::workspace::Buffer;
use crate::layout::ROW_MULTIPLE;
use crate::number::{bf16_values, to_bf16};
use crate::{DeviceError, noise};

/// The tokens whose sums and logits are checked, if the device takes as many.
const CHECKED_ROWS: usize = 3;
/// One CUDA graph holds this many small all-reduces, so that its own launch hardly counts.
const REDUCTIONS_IN_A_GRAPH: usize = 32;
/// Odd, so that the median is one of the timings. Every rank must run as many, so no clock may decide it.
const ROUNDS: usize = 5;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LinkSpeed {
    /// The seconds of an all-reduce of one token inside a CUDA graph, as in decoding.
    pub token_seconds: f64,
    /// The bytes a second that the all-reduce of the largest step sums, as in prefill.
    pub chunk_rate: f64,
}

pub fn run(resources: &Resources, rank: &Rank) -> Result<LinkSpeed> {
    let rows = CHECKED_ROWS.min(resources.capacity.tokens);
    let verdicts = [
        ("all-reduce", sums_are_right(resources, rank, rows)?),
        ("all-gather", logits_are_right(resources, rank, rows)?),
        ("broadcast", broadcast_is_right(resources, rank)?),
    ];
    let speed = time(resources, rank)?;
    rank.communicator.check()?;
    match verdicts.into_iter().find(|(_, is_right)| !is_right) {
        None => Ok(speed),
        Some((collective, _)) => Err(DeviceError::Refused(format!(
            "NCCL's {collective} gave wrong values in the self-test; try NCCL_P2P_DISABLE=1 on one machine, or \
             NCCL_PROTO=Simple between two"
        ))),
    }
}

fn download(resources: &Resources, from: Address, bytes: usize) -> Result<Vec<u8>> {
    let mut staging = Pinned::new(&resources.context, bytes)?;
    staging.download(from, bytes)?;
    Ok(staging.bytes()?.to_vec())
}

/// Each token's last expert gives small whole numbers, whose sums BF16 holds exactly in any order.
fn sums_are_right(resources: &Resources, rank: &Rank, rows: usize) -> Result<bool> {
    let Resources { context, workspace, .. } = resources;
    let hidden = rank.model.hidden;
    let value = |number: usize, index: usize| (noise::bits(number as u64, index as u32) % 16) as f32;
    let mut outputs = Vec::new();
    for row in 0..rows {
        outputs.resize(outputs.len() + BF16_BYTES * hidden * (rank.model.experts_per_token - 1), 0);
        outputs.extend((0..hidden).flat_map(|column| to_bf16(value(rank.share.rank, row * hidden + column))));
    }
    upload(context, &outputs, workspace.at(Buffer::ExpertOutputs))?;
    let count = workspace.at(Buffer::Step);
    upload(context, &(rows as u32).to_le_bytes(), count)?;

    let mut launcher = Launcher::new(resources);
    rank.sum_experts(&mut launcher, Rows { count, max: rows })?;
    rank.all_reduce(&mut launcher, rows)?;
    let sums = download(resources, rank.sums(), BF16_BYTES * rows * hidden)?;
    let expected =
        (0..rows * hidden).map(|index| (0..rank.share.ranks).map(|number| value(number, index)).sum::<f32>());
    Ok(bf16_values(&sums).eq(expected))
}

/// Each logit is its own place among all the requests' logits.
fn logits_are_right(resources: &Resources, rank: &Rank, requests: usize) -> Result<bool> {
    let stride = rank.model.vocab_size.next_multiple_of(ROW_MULTIPLE);
    let first_row = rank.share.lm_head_rows(&rank.model).start;
    let rows = first_row..first_row + rank.share.scanned_rows(&rank.model);
    let own: Vec<f32> = (0..requests)
        .flat_map(|request| rows.clone().map(move |row| (request * stride + row) as f32))
        .collect();
    upload(&resources.context, bytemuck::cast_slice(&own), rank.own_logits(requests))?;
    rank.gather_logits(&mut Launcher::new(resources), requests)?;
    if !rank.share.is_first() {
        return Ok(true);
    }
    let expected: Vec<f32> = (0..requests * stride).map(|place| place as f32).collect();
    let expected: &[u8] = bytemuck::cast_slice(&expected);
    Ok(download(resources, resources.workspace.at(Buffer::Logits), expected.len())? == expected)
}

fn broadcast_is_right(resources: &Resources, rank: &Rank) -> Result<bool> {
    let bytes_of = |number: usize| Vec::from_iter((0..=u8::MAX).map(|byte| byte ^ number as u8));
    let own = bytes_of(rank.share.rank);
    let start = rank.parts.address();
    upload(&resources.context, &own, start)?;
    rank.broadcast(&mut Launcher::new(resources), start, own.len())?;
    Ok(download(resources, start, own.len())? == bytes_of(0))
}

fn time(resources: &Resources, rank: &Rank) -> Result<LinkSpeed> {
    let Resources { context, capacity, .. } = resources;
    let chunk_bytes = BF16_BYTES * capacity.tokens * rank.model.hidden;
    context.zero(rank.sums(), chunk_bytes)?;
    let reduce = |rows| rank.all_reduce(&mut Launcher::new(resources), rows);
    let median_seconds = |queue: &dyn Fn() -> Result<()>| {
        let mut seconds = (0..ROUNDS).map(|_| Event::time(context, queue)).collect::<Result<Vec<_>>>()?;
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[ROUNDS / 2])
    };
    let graph = Graph::capture(context, || (0..REDUCTIONS_IN_A_GRAPH).try_for_each(|_| reduce(1)))?;
    Ok(LinkSpeed {
        token_seconds: median_seconds(&|| graph.launch())? / REDUCTIONS_IN_A_GRAPH as f64,
        chunk_rate: chunk_bytes as f64 / median_seconds(&|| reduce(capacity.tokens))?,
    })
}
