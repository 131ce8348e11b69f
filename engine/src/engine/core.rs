//! The engine's main loop: one step joins the scheduler, the runner, the speculator and the output processor.

use std::sync::Arc;
use std::time::Duration;

use gptoss_kernels::{Attention, DeviceError};

use super::disk_writer::DiskWriter;
use super::output_processor::{Output, OutputProcessor};
use crate::Model;
use crate::disk_cache::ModelPages;
use crate::kv_cache::KvCache;
use crate::options::Policy;
use crate::request::Event;
use crate::runner::{Batch, BatchResults, Clock, Runner};
use crate::scheduler::{Scheduled, Scheduler};
use crate::sequence::Job;
use crate::speculator::Speculator;
use crate::stats::{Stats, Totals, Work};
use crate::tokenizer::Tokenizer;

/// Everything that the engine's thread owns.
pub struct EngineCore {
    pub(super) scheduler: Scheduler,
    runner: Runner,
    speculator: Speculator,
    output: OutputProcessor,
    /// `None` without a disk cache.
    disk_writer: Option<DiskWriter>,
    tokenizer: Arc<Tokenizer>,
    /// Whether a batch stays in flight from one step to the next.
    overlaps_steps: bool,
    totals: StepTotals,
}

/// The main loop's part of [`Totals`].
#[derive(Default)]
struct StepTotals {
    step_time: Duration,
    prefill: Work,
    decode: Work,
}

impl EngineCore {
    /// Runs one step, and returns whether the device had or has work.
    ///
    /// On an asynchronous device, batch N + 1 is scheduled while batch N runs, and the tokens of N are parsed and sent
    /// while N + 1 runs. If N + 1 *runs ahead*, it is queued before N ends and takes N's tokens on the device, which is
    /// then never idle. Otherwise the device is idle from the end of the wait in `process_results` until `forward`.
    ///
    /// Either way, N + 1 enters the bookkeeping only once N's tokens are known, and is sampled only once they have
    /// been emitted. So the prefix cache, the masks and the penalties never depend on a guess.
    ///
    /// Between two steps, each sequence whose `tokens` have been filled in satisfies these invariants:
    ///
    /// 1. `prompt_len + emitted == tokens.len() <= max_len`. Within a step, `emitted` lags from `process_results`
    ///    until `emit`. Drafts are never in `tokens`.
    /// 2. `computed < tokens.len()`, so a token is left to sample from, unless the batch in flight is sampling from
    ///    the last one. Then the two may be equal, and `awaits_token` is set.
    /// 3. `computed < max_len`, because nothing is sampled after the last token.
    /// 4. The block table has a page for each of the `computed` positions. Without a table, `computed` is zero.
    ///    The keys and values of drafts lie beyond `computed` until the drafts are accepted.
    pub fn step(&mut self) -> Result<bool, DeviceError> {
        let started = self.runner.now();
        self.receive_from_disk()?;
        let prefill_in_flight = self.runner.in_flight().is_some_and(|batch| batch.has_prefill);
        let schedule = self.scheduler.schedule(started, prefill_in_flight);
        let is_busy = self.runner.in_flight().is_some() || !schedule.is_empty();

        let (batch, outputs);
        if self.should_run_ahead() {
            batch = self.forward(schedule)?;
            outputs = self.process_results()?;
        } else {
            outputs = self.process_results()?;
            batch = self.forward(schedule)?;
        }
        if let Some(batch) = &batch {
            self.record_launch(batch);
        }
        self.emit(outputs);
        if let Some(batch) = batch {
            self.sample(batch)?;
        }
        if !self.overlaps_steps {
            let outputs = self.process_results()?;
            self.emit(outputs);
        }

        self.write_behind(is_busy.then(|| self.runner.now() - started))?;
        self.totals.step_time += self.runner.now() - started;
        Ok(is_busy)
    }

    /// Gives the device the pages that have come from disk.
    fn receive_from_disk(&mut self) -> Result<(), DeviceError> {
        for (pages, contents) in self.scheduler.receive_from_disk() {
            if let Some(page) = pages.full {
                self.runner.write_page(Attention::Full, page, &contents.full)?;
            }
            if let Some((page, contents)) = pages.window.zip(contents.window) {
                self.runner.write_page(Attention::Window, page, &contents)?;
            }
        }
        Ok(())
    }

    fn write_behind(&mut self, step_time: Option<Duration>) -> Result<(), DeviceError> {
        let Some(writer) = &mut self.disk_writer else { return Ok(()) };
        writer.write_behind(self.scheduler.kv_cache_mut(), &mut self.runner, step_time)
    }

    /// A batch that runs ahead gets no drafts, since those continue the tokens that are still being sampled. Nor can it
    /// follow drafts, after which only the samples tell at which position a sequence goes on.
    fn should_run_ahead(&mut self) -> bool {
        let Some(in_flight) = self.runner.in_flight() else { return false };
        self.runner.can_run_ahead()
            && !self.speculator.expects_drafts(in_flight, &mut self.scheduler)
            && !in_flight.has_drafts()
    }

    /// Waits for the batch in flight, and does only what the next batch depends on: it appends the tokens that
    /// count, and proposes new drafts. Returns what is still to be emitted.
    fn process_results(&mut self) -> Result<Vec<Output>, DeviceError> {
        let Some(BatchResults { mut batch, samples, took }) = self.runner.collect()? else {
            return Ok(Vec::new());
        };
        let outputs = self.output.append_tokens(&mut batch, samples, &mut self.scheduler);
        self.record_time(&batch, took);
        self.speculator.verify(&batch, took, &mut self.scheduler);
        if !batch.is_overtaken {
            self.speculator.propose(&batch, &mut self.scheduler, &mut self.runner)?;
        }

        // These are the positions that `record_launch` could not yet put in the prefix cache.
        for entry in &batch.entries {
            let has_accepted_drafts = entry.appended > 1;
            if has_accepted_drafts || self.speculator.has_draft_model() {
                self.scheduler.cache_computed(entry.id, entry.positions.start);
            }
        }
        Ok(outputs)
    }

    /// Launches the forward pass, behind the copies of pages that it needs.
    fn forward(&mut self, schedule: Vec<Scheduled>) -> Result<Option<Batch>, DeviceError> {
        self.runner.copy_pages(self.scheduler.kv_cache_mut().take_pending_copies())?;
        self.runner.forward(schedule, self.scheduler.sequences_mut())
    }

    /// Counts a launched batch's positions as computed. The device works in order, so they can enter the prefix cache
    /// at once, and a page that is freed under the batch is written again only after it.
    fn record_launch(&mut self, batch: &Batch) {
        self.scheduler.record_launch();
        for entry in &batch.entries {
            let Some(sequence) = self.scheduler.sequences_mut().get_mut(entry.id) else { continue };
            sequence.count_computed(entry.positions.end);
            // A page also holds the draft model's keys and values, and nobody may share it before those are written.
            if !self.speculator.has_draft_model() {
                self.scheduler.cache_computed(entry.id, entry.positions.start);
            }
        }
    }

    /// Parses tokens, sends them to their clients, and finishes the sequences that they end.
    fn emit(&mut self, outputs: Vec<Output>) {
        self.output.emit(outputs, &mut self.scheduler, &mut self.speculator);
    }

    /// Launches the sampling, which puts the batch in flight.
    fn sample(&mut self, batch: Batch) -> Result<(), DeviceError> {
        let failures = self.runner.sample(batch, self.scheduler.sequences_mut(), &self.tokenizer)?;
        for failure in failures {
            self.scheduler.fail_with(failure.job, failure.last_event);
        }
        if let Some(batch) = self.runner.in_flight() {
            self.speculator.find_forced_tokens(batch, &mut self.scheduler);
        }
        Ok(())
    }

    fn record_time(&mut self, batch: &Batch, took: Duration) {
        self.scheduler.record_batch(batch.has_prefill, took);
        // Rejected drafts are not useful work, so they do not count.
        let tokens: usize = batch.entries.iter().map(|entry| entry.positions.len().max(entry.appended)).sum();
        let work = if batch.has_prefill { &mut self.totals.prefill } else { &mut self.totals.decode };
        work.add(tokens as u64, took);
        if batch.has_prefill {
            self.scheduler.record_prefill_speed(tokens, took);
        }
    }

    pub fn new(model: Model, tokenizer: Arc<Tokenizer>, clock: Clock) -> Self {
        let kv_cache = KvCache::new(model.capacity.cache, model.shape.window);
        let scheduler =
            Scheduler::new(kv_cache, model.capacity, model.chunks, model.policy, tokenizer.clone());
        let speculator = Speculator::new(model.proposers);
        let all_outputs = speculator.reads_last_layer();
        let runner = Runner::new(model.device, model.copy, clock, model.capacity.tokens, all_outputs);
        // A draft model needs a batch's tokens, and must have written its keys and values before any page changes
        // hands. So nothing can be scheduled while a batch is in flight.
        let overlaps_steps = runner.is_async() && !speculator.has_draft_model();
        Self {
            scheduler,
            runner,
            speculator,
            disk_writer: None,
            output: OutputProcessor::new(tokenizer.clone(), model.policy.loop_tokens),
            tokenizer,
            overlaps_steps,
            totals: StepTotals::default(),
        }
    }

    pub fn add(&mut self, job: Job) {
        let id = self.scheduler.add_job(job);
        // A request may need nothing computed, if it wants no reply and no logprob.
        self.output.complete_prompt(id, &mut self.scheduler, &mut self.speculator);
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.scheduler.set_policy(policy);
        self.output.loop_tokens = policy.loop_tokens;
    }

    pub fn attach_disk(&mut self, pages: ModelPages) {
        self.scheduler.attach_disk(pages.clone());
        self.disk_writer = Some(DiskWriter::new(pages));
    }

    /// Whether a step would do nothing until a request comes.
    pub fn is_idle(&self) -> bool {
        self.scheduler.sequences().is_empty()
            && self.runner.in_flight().is_none()
            && !self.scheduler.kv_cache().must_write_behind()
    }

    /// Fails every request with `reason`, and then writes the prefix cache to disk for at most `limit`.
    pub fn save_cache(&mut self, reason: &str, limit: Duration) -> Result<(), DeviceError> {
        // The batch in flight may yet show that its pages are not finite.
        let outputs = self.process_results()?;
        self.emit(outputs);
        let jobs: Vec<_> = self.scheduler.sequences().jobs().map(|(id, _)| id).collect();
        for job in jobs {
            self.scheduler.fail(job, reason);
        }
        let Some(writer) = &mut self.disk_writer else { return Ok(()) };
        writer.write_all(self.scheduler.kv_cache_mut(), &mut self.runner, limit)
    }

    /// Forgets the cached prefixes and replies that no request is using, and returns how many pages were freed.
    pub fn flush_cache(&mut self) -> usize {
        self.speculator.forget_replies();
        self.scheduler.kv_cache_mut().flush()
    }

    /// Tells every request why it will get no more. This is safe after a panic, since it trusts no bookkeeping.
    pub fn fail_all(mut self, reason: &str) {
        for job in self.scheduler.sequences_mut().jobs_mut() {
            job.sink.send(Event::Failed(reason.to_owned()));
        }
    }

    pub fn stats(&self) -> Stats {
        let kv_cache = self.scheduler.kv_cache();
        let running = self.scheduler.running();
        Stats {
            running,
            waiting: self.scheduler.waiting(),
            pages: kv_cache.total_pages(),
            used_pages: kv_cache.total_pages() - kv_cache.available_pages(),
            cached_pages: kv_cache.cached_pages(),
            draft_length: if running == 0 { 0 } else { self.speculator.last_draft_length() },
            // The budget changes between steps too, so the handle fills this in.
            request_bytes: 0,
            totals: self.totals(),
        }
    }

    fn totals(&self) -> Totals {
        let scheduler = self.scheduler.totals();
        let runner = self.runner.totals();
        let speculator = self.speculator.totals;
        Totals {
            requests: scheduler.requests,
            cancelled: scheduler.cancelled,
            failed: scheduler.failed,
            loops: self.output.totals.loops,
            turned_out: scheduler.turned_out,
            preempted: scheduler.preempted,
            prompt_tokens: scheduler.prompt_tokens,
            cached_tokens: scheduler.cached_tokens,
            disk_tokens: scheduler.disk_tokens,
            completion_tokens: self.output.totals.completion_tokens,
            computed_tokens: runner.computed_tokens,
            drafts: speculator.drafts,
            drafted_tokens: speculator.drafted_tokens,
            accepted_tokens: speculator.accepted_tokens,
            steps: runner.steps,
            step_time: self.totals.step_time,
            device_time: runner.device_time,
            bytes_read: runner.bytes_read,
            experts_read: runner.experts_read,
            prefill: self.totals.prefill,
            decode: self.totals.decode,
        }
    }

    pub fn reset_totals(&mut self) {
        self.scheduler.reset_totals();
        self.runner.reset_totals();
        self.speculator.totals = Default::default();
        self.output.totals = Default::default();
        self.totals = Default::default();
    }
}
