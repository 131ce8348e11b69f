//! A group of ranks as one [`Device`].
//!
//! Every rank gets every step. Only the first gets what sampling and the draft model need. A result counts only once
//! every rank has answered, which each does after it has checked its links and its files.

use std::ops::Range;
use std::sync::Arc;

use gptoss_kernels::cuda::sampling_rounds;
use gptoss_kernels::profile::Profiler;
use gptoss_kernels::{
    Attention, Batch, Capacity, Device, DeviceError, Inspect, NonFinite, PendingToken, Sample, SampleRequest,
    Shape, States, WeightDtype,
};
use serde_bytes::ByteBuf;

use super::GroupHealth;
use super::messages::{Answer, Call, Order, OwnedSpan, OwnedStates};
use super::ranks::{Ranks, expect_each};
use crate::packed::Auditable;
use crate::source::LoadError;

type Samples = Vec<Result<Sample, NonFinite>>;

pub struct GroupDevice {
    ranks: Ranks,
    shape: Shape,
    capacity: Capacity,
    /// Whether every rank can run ahead.
    runs_ahead: bool,
    /// The last `sample` took one round, so all its tokens lie on the GPUs.
    has_all_tokens: bool,
    profiler: Profiler,
    /// Whether the ranks have been told to time their kernels.
    is_profiled: bool,
    /// Both are the first rank's.
    bytes_read: u64,
    experts_read: u64,
}

impl GroupDevice {
    pub(super) fn new(ranks: Ranks, shape: Shape, capacity: Capacity, runs_ahead: bool) -> Self {
        Self {
            ranks,
            shape,
            capacity,
            runs_ahead,
            has_all_tokens: true,
            profiler: Profiler::default(),
            is_profiled: false,
            bytes_read: 0,
            experts_read: 0,
        }
    }

    pub fn health(&self) -> GroupHealth {
        self.ranks.health.clone()
    }

    pub fn copies(&self) -> Arc<dyn Auditable> {
        self.ranks.copies.clone()
    }

    /// Has each rank pack its share of the dense weights in that dtype, and use those.
    pub fn replace_dense(&mut self, dense: WeightDtype) -> Result<(), DeviceError> {
        self.with_ranks(|ranks| ranks.ask(&Order::Call(Call::ReplaceDense(dense)), None).map(drop))
    }

    /// Any error ends the group, and is reported as the first fault that any rank has shown.
    fn with_ranks<Done>(
        &self,
        work: impl FnOnce(&Ranks) -> Result<Done, LoadError>,
    ) -> Result<Done, DeviceError> {
        work(&self.ranks).map_err(|error| DeviceError::RankLost(self.ranks.health.record(&error).to_owned()))
    }

    fn tell(&self, ranks: Range<usize>, call: Call) -> Result<(), DeviceError> {
        self.with_ranks(|all| all.send(ranks, &Order::Call(call)))
    }

    fn tell_all(&self, call: Call) -> Result<(), DeviceError> {
        self.tell(0..self.ranks.len(), call)
    }

    fn tell_apart(&self, for_first: Call, for_others: Call) -> Result<(), DeviceError> {
        self.tell(1..self.ranks.len(), for_others)?;
        self.tell(0..1, for_first)
    }

    fn step(&mut self, batch: &Batch<'_>, pending: Option<&[PendingToken]>) -> Result<(), DeviceError> {
        // A profiled step uses no CUDA graph, and NCCL wants a collective in a graph on all ranks or on none.
        if self.is_profiled != self.profiler.is_running() {
            self.is_profiled = !self.is_profiled;
            self.tell_all(Call::Profile(self.is_profiled))?;
        }
        self.tell_all(Call::Forward { spans: OwnedSpan::all_of(batch), pending: pending.map(<[_]>::to_vec) })
    }

    /// Waits for the samples of the first `count` ranks, and gives those of the very first.
    fn samples(&mut self, count: usize, call: Call) -> Result<Samples, DeviceError> {
        self.tell(0..count, call)?;
        let first = self.with_ranks(|ranks| {
            let answers = ranks.answers(count, Some(ranks.timeout))?;
            Ok(expect_each!(answers, Answer::Sampled(sampled) => sampled).swap_remove(0))
        })?;
        self.bytes_read = first.bytes_read;
        self.experts_read = first.experts_read;
        self.profiler.add(first.profile);
        Ok(first.samples)
    }
}

fn ask_in_time(ranks: &Ranks, call: Call) -> Result<Vec<Answer>, LoadError> {
    ranks.ask(&Order::Call(call), Some(ranks.timeout))
}

impl Device for GroupDevice {
    fn forward(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        self.step(batch, None)
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), DeviceError> {
        let rounds = sampling_rounds(requests, &self.shape, &self.capacity);
        self.has_all_tokens = rounds.len() == 1;
        let call_with = |convert: fn(&SampleRequest) -> SampleRequest| Call::Sample {
            rounds: rounds.iter().map(|round| round.iter().map(convert).collect()).collect(),
        };
        self.tell_apart(call_with(SampleRequest::clone), call_with(SampleRequest::for_scanning))
    }

    fn collect(&mut self) -> Result<Samples, DeviceError> {
        self.samples(self.ranks.len(), Call::Collect)
    }

    fn is_async(&self) -> bool {
        true
    }

    fn can_run_ahead(&self) -> bool {
        self.runs_ahead && self.has_all_tokens && !self.is_profiled && !self.profiler.is_running()
    }

    fn forward_ahead(&mut self, batch: &Batch<'_>, pending: &[PendingToken]) -> Result<(), DeviceError> {
        self.step(batch, Some(pending))
    }

    fn draft(&mut self, batch: &Batch<'_>, states: States<'_>) -> Result<(), DeviceError> {
        self.tell(0..1, Call::Draft { spans: OwnedSpan::all_of(batch), states: OwnedStates::of(states) })
    }

    fn sample_drafts(&mut self, requests: &[SampleRequest]) -> Result<Samples, DeviceError> {
        self.samples(1, Call::SampleDrafts(requests.to_vec()))
    }

    fn copy_page(&mut self, pool: Attention, from: u32, to: u32) -> Result<(), DeviceError> {
        self.tell_all(Call::CopyPage { pool, from, to })
    }

    fn read_page(&mut self, pool: Attention, page: u32) -> Result<Vec<u8>, DeviceError> {
        self.with_ranks(|ranks| {
            let answers = ask_in_time(ranks, Call::ReadPage { pool, page })?;
            Ok(expect_each!(answers, Answer::Page(contents) => contents).swap_remove(0).into_vec())
        })
    }

    fn write_page(&mut self, pool: Attention, page: u32, contents: &[u8]) -> Result<(), DeviceError> {
        let call_with = |contents: &[u8]| Call::WritePage { pool, page, contents: ByteBuf::from(contents) };
        self.tell_apart(call_with(contents), call_with(&[]))
    }

    fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    fn experts_read(&self) -> u64 {
        self.experts_read
    }

    fn profiler(&self) -> Profiler {
        self.profiler.clone()
    }

    /// That of the slowest rank, which sets the pace of all.
    fn measure_bandwidth(&mut self) -> Result<f64, DeviceError> {
        self.with_ranks(|ranks| {
            let rates =
                expect_each!(ask_in_time(ranks, Call::MeasureBandwidth)?, Answer::Bandwidth(rate) => rate);
            Ok(rates.into_iter().fold(f64::INFINITY, f64::min))
        })
    }
}

impl Inspect for GroupDevice {
    fn logits(&mut self, outputs: Range<usize>) -> Result<Vec<f32>, DeviceError> {
        self.with_ranks(|ranks| {
            let answers = ask_in_time(ranks, Call::Logits(outputs))?;
            Ok(expect_each!(answers, Answer::Logits(logits) => logits).swap_remove(0))
        })
    }
}
