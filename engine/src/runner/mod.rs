//! The runner owns the device and the batch in flight. It turns a schedule into device calls, and decides nothing.
//!
//! A batch goes through [`Runner::forward`], [`Runner::sample`] and [`Runner::collect`], in that order. On an
//! asynchronous device only the last of them waits. If the device can run ahead, the next batch's `forward` may come
//! before this one's `collect`.

mod batch;
mod masks;
mod sampling;

use std::sync::Arc;
use std::time::Duration;

pub use batch::{Batch, Entry, Purpose};
use gptoss_kernels::{
    Attention, Device, DeviceError, NonFinite, PendingToken, Sample, SampleRequest, Span, States,
};
use masks::MaskTasks;
use rustc_hash::FxHashMap;
use sampling::{Failure, SampleRequests};

use crate::draft_sources::Drafts;
use crate::kv_cache::PageCopy;
use crate::packed::Auditable;
use crate::scheduler::Scheduled;
use crate::sequence::{SequenceId, SequenceTable};
use crate::tokenizer::Tokenizer;

/// Gives the time since any fixed moment. Tests put a cost model's time in its place.
pub type Clock = Box<dyn Fn() -> Duration + Send>;

/// The runner's part of [`crate::stats::Totals`].
#[derive(Clone, Copy, Default)]
pub struct RunnerTotals {
    pub steps: u64,
    pub computed_tokens: u64,
    pub device_time: Duration,
    pub bytes_read: u64,
    pub experts_read: u64,
}

/// A batch that the device has finished.
pub struct BatchResults {
    pub batch: Batch,
    /// One for each of the batch's targets.
    pub samples: Vec<Result<Sample, NonFinite>>,
    /// The time until its samples were here, from its launch or from the end of the batch that it was queued behind.
    pub took: Duration,
}

pub struct Runner {
    device: Box<dyn Device>,
    /// They tell whether the mapped files of weights are still as they were at the start.
    copy: Arc<dyn Auditable>,
    clock: Clock,
    max_batch_tokens: usize,
    /// The last layer must compute every row, not only those whose logits are needed.
    all_outputs: bool,
    in_flight: Option<Batch>,
    last_collected: Duration,
    /// Its `bytes_read` and `experts_read` are not kept up, since the device counts those.
    totals: RunnerTotals,
    /// The device's counters cannot be reset, so what they showed at the last reset is subtracted.
    bytes_read_at_reset: u64,
    experts_read_at_reset: u64,
}

impl Runner {
    pub fn new(
        device: Box<dyn Device>,
        copy: Arc<dyn Auditable>,
        clock: Clock,
        max_batch_tokens: usize,
        all_outputs: bool,
    ) -> Self {
        Self {
            device,
            copy,
            clock,
            max_batch_tokens,
            all_outputs,
            in_flight: None,
            last_collected: Duration::ZERO,
            totals: RunnerTotals::default(),
            bytes_read_at_reset: 0,
            experts_read_at_reset: 0,
        }
    }

    pub fn now(&self) -> Duration {
        (self.clock)()
    }

    pub fn is_async(&self) -> bool {
        self.device.is_async()
    }

    /// The batch that has been sampled from and not yet collected.
    pub fn in_flight(&self) -> Option<&Batch> {
        self.in_flight.as_ref()
    }

    /// Whether the device could take a forward pass before the batch in flight is collected.
    pub fn can_run_ahead(&self) -> bool {
        self.device.can_run_ahead()
    }

    /// Makes the copies that the KV cache has queued, after all that the device has been given so far.
    pub fn copy_pages(&mut self, copies: Vec<PageCopy>) -> Result<(), DeviceError> {
        for PageCopy { pool, from, to } in copies {
            self.timed(|device| device.copy_page(pool, from, to))?;
        }
        Ok(())
    }

    /// The contents of a page, once the device has done all that it has been given so far.
    pub fn read_page(&mut self, pool: Attention, page: u32) -> Result<Vec<u8>, DeviceError> {
        let contents = self.timed(|device| device.read_page(pool, page))?;
        self.check_seals()?;
        Ok(contents)
    }

    pub fn write_page(&mut self, pool: Attention, page: u32, contents: &[u8]) -> Result<(), DeviceError> {
        self.timed(|device| device.write_page(pool, page, contents))
    }

    /// No token and no page on disk may come from weights that another program has written to.
    fn check_seals(&self) -> Result<(), DeviceError> {
        self.copy.check_seals()
    }

    /// Launches the forward pass over `schedule`. Returns `None` if nothing of the schedule is left to compute. A batch
    /// may be in flight only if it has no drafts, and the device [can run ahead](Self::can_run_ahead).
    pub fn forward(
        &mut self,
        schedule: Vec<Scheduled>,
        sequences: &mut SequenceTable,
    ) -> Result<Option<Batch>, DeviceError> {
        let pending: FxHashMap<SequenceId, usize> =
            self.in_flight.iter().flat_map(Batch::next_tokens).collect();
        let entry_of = |share: Scheduled| {
            Entry::new(share, sequences, pending.get(&share.id).copied(), self.all_outputs)
        };
        let mut entries: Vec<Entry> = schedule.into_iter().filter_map(entry_of).collect();
        if entries.is_empty() {
            return Ok(None);
        }
        let has_prefill = entries.iter().any(|entry| entry.positions.len() > 1);
        // Sequences that were admitted since the drafts were proposed may have taken their room.
        if has_prefill || rows_of(&entries) > self.max_batch_tokens {
            for entry in &mut entries {
                entry.drafts = Drafts::default();
            }
        }

        let mut masks = if self.is_async() {
            MaskTasks::default()
        } else {
            MaskTasks::take_matchers(&entries, sequences)
        };
        let spans: Vec<Span<'_>> = entries.iter().map(|entry| entry.span(sequences)).collect();
        let started = self.now();
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.is_overtaken = true;
            self.timed(|device| device.forward_ahead(&spans, &pending_tokens(&entries)))?;
        } else {
            masks.run_beside(&entries, || self.timed(|device| device.forward(&spans)))?;
        }
        masks.return_matchers(&entries, sequences);

        self.totals.steps += 1;
        self.totals.computed_tokens += rows_of(&entries) as u64;
        Ok(Some(Batch { entries, has_prefill, targets: Vec::new(), is_overtaken: false, started }))
    }

    /// Launches the sampling for a batch from [`Self::forward`], which is then in flight. The penalties and masks
    /// depend on the previous tokens, so those must have been emitted. Returns the jobs that cannot go on.
    pub fn sample(
        &mut self,
        mut batch: Batch,
        sequences: &mut SequenceTable,
        tokenizer: &Tokenizer,
    ) -> Result<Vec<Failure>, DeviceError> {
        let built = SampleRequests::build(&batch.entries, sequences, tokenizer);
        self.timed(|device| device.sample(&built.requests))?;
        batch.targets = built.targets;
        self.in_flight = Some(batch);
        Ok(built.failures)
    }

    /// Waits for the batch in flight, if there is one.
    pub fn collect(&mut self) -> Result<Option<BatchResults>, DeviceError> {
        let Some(batch) = self.in_flight.take() else { return Ok(None) };
        let samples = self.timed(|device| device.collect())?;
        self.check_seals()?;
        if samples.iter().any(Result::is_err) {
            self.copy.raise_doubt();
        }
        let started = batch.started.max(self.last_collected);
        self.last_collected = self.now();
        let took = self.last_collected - started;
        Ok(Some(BatchResults { batch, samples, took }))
    }

    /// Launches a forward pass of the draft model.
    pub fn draft_forward(&mut self, spans: &[Span<'_>], states: States<'_>) -> Result<(), DeviceError> {
        self.timed(|device| device.draft(spans, states))
    }

    /// Samples from the draft model's last forward pass, and waits for the tokens.
    pub fn draft_sample(
        &mut self,
        requests: &[SampleRequest],
    ) -> Result<Vec<Result<Sample, NonFinite>>, DeviceError> {
        self.timed(|device| device.sample_drafts(requests))
    }

    pub fn totals(&self) -> RunnerTotals {
        RunnerTotals {
            bytes_read: self.device.bytes_read() - self.bytes_read_at_reset,
            experts_read: self.device.experts_read() - self.experts_read_at_reset,
            ..self.totals
        }
    }

    pub fn reset_totals(&mut self) {
        self.totals = RunnerTotals::default();
        self.bytes_read_at_reset = self.device.bytes_read();
        self.experts_read_at_reset = self.device.experts_read();
    }

    /// Calls the device, and counts the time that the call takes.
    fn timed<R>(&mut self, call: impl FnOnce(&mut dyn Device) -> R) -> R {
        let started = self.now();
        let result = call(&mut *self.device);
        self.totals.device_time += self.now() - started;
        result
    }
}

fn rows_of(entries: &[Entry]) -> usize {
    entries.iter().map(Entry::rows).sum()
}

fn pending_tokens(entries: &[Entry]) -> Vec<PendingToken> {
    let mut pending = Vec::new();
    let mut row = 0;
    for entry in entries {
        pending.extend(entry.pending_sample.map(|sample| PendingToken { row, sample }));
        row += entry.rows();
    }
    pending
}
