//! The engine: a handle that any thread can use, to the one thread that owns the model.
//!
//! `thread` passes commands to the main loop in `core`, which is the place to start reading. That loop joins the
//! modules `scheduler`, `runner` and `speculator`.

mod core;
mod disk_writer;
mod output_processor;
mod reception;
#[cfg(test)]
mod tests;
mod thread;
mod workspace;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use gptoss_kernels::{Attention, Decision, Shape};
use parking_lot::Mutex;

use self::core::EngineCore;
use self::reception::Reception;
use self::thread::{Command, EngineThread, ShutDown, Status};
pub use self::workspace::NeedsLoad;
use crate::Model;
use crate::backend::Setup;
use crate::budget::Budget;
use crate::constraint::Requester;
use crate::disk_cache::{DiskCache, Fingerprint, ModelPages};
use crate::group::GroupHealth;
use crate::options::Policy;
use crate::plan::Holding;
use crate::record::Record;
use crate::request::{Event, Refusal, Request, Sink, SinkState};
use crate::stats::{Footprint, Stats};
use crate::tokenizer::Tokenizer;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "the vocabulary ({origin}) has {tokens} tokens, but the model has only {rows}; a model with a vocabulary of \
         its own needs a {} beside its weights",
        crate::tokenizer::FILE_NAME
    )]
    Tokenizer { origin: String, tokens: usize, rows: usize },
    #[error("cannot start the engine's thread: {0}")]
    Thread(#[from] std::io::Error),
}

/// When the last clone is dropped, requests still running fail, and the model's memory is free on return.
#[derive(Clone)]
pub struct Engine(Arc<Handle>);

struct Handle {
    // These two are dropped in this order, since closing the channel is what ends the thread.
    commands: Sender<Command>,
    thread: EngineThread,
    status: Arc<Mutex<Status>>,
    decisions: Mutex<Vec<Decision>>,
    reception: Reception,
    setup: Option<Setup>,
    shape: Shape,
    known_answers: Option<Record>,
    fingerprint: Option<Fingerprint>,
    footprint: Footprint,
    holdings: Vec<Holding>,
    group: Option<GroupHealth>,
}

impl Engine {
    pub fn start(model: Model, tokenizer: Arc<Tokenizer>) -> Result<Self, StartError> {
        let start = Instant::now();
        Self::start_with_clock(model, tokenizer, Box::new(move || start.elapsed()))
    }

    /// As [`Self::start`], but steps are timed by `clock`, which lets a benchmark project them to other hardware.
    pub fn start_with_clock(
        mut model: Model,
        tokenizer: Arc<Tokenizer>,
        clock: crate::runner::Clock,
    ) -> Result<Self, StartError> {
        if tokenizer.len() > model.shape.vocab_size {
            return Err(StartError::Tokenizer {
                origin: tokenizer.origin().to_owned(),
                tokens: tokenizer.len(),
                rows: model.shape.vocab_size,
            });
        }
        // The handle keeps what describes the model, and the thread gets the rest.
        let decisions = std::mem::take(&mut model.decisions);
        let setup = model.setup.take();
        let known_answers = model.known_answers.take();
        let claim = model.claim.take();
        let group = model.group.take();
        let shape = model.shape.clone();
        let footprint = model.footprint;
        let holdings = model.holdings.clone();
        let fingerprint = model.fingerprint;
        let reception = Reception::new(&model, tokenizer.clone());

        let core = EngineCore::new(model, tokenizer, clock);
        let status = Arc::new(Mutex::new(Status { stats: core.stats(), ..Status::default() }));
        let (commands, receiver) = mpsc::channel();
        let thread = EngineThread::spawn(core, claim, receiver, status.clone())?;
        Ok(Self(Arc::new(Handle {
            commands,
            thread,
            status,
            decisions: Mutex::new(decisions),
            reception,
            setup,
            shape,
            known_answers,
            fingerprint,
            footprint,
            holdings,
            group,
        })))
    }

    /// The most tokens in a prompt and its reply.
    pub fn context(&self) -> usize {
        self.0.reception.context
    }

    /// What was chosen when the model was loaded, and why.
    pub fn decisions(&self) -> Vec<Decision> {
        self.0.decisions.lock().clone()
    }

    /// Adds a decision, in the place of any on the same subject.
    pub(crate) fn set_decision(&self, decision: Decision) {
        let mut decisions = self.0.decisions.lock();
        decisions.retain(|other| other.subject != decision.subject);
        decisions.push(decision);
    }

    pub fn setup(&self) -> Option<&Setup> {
        self.0.setup.as_ref()
    }

    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.0.reception.tokenizer
    }

    pub(crate) fn known_answers_record(&self) -> Option<&Record> {
        self.0.known_answers.as_ref()
    }

    /// Starts the totals of `stats` from zero. Blocks.
    pub(crate) fn reset_totals(&self) {
        let (sender, done) = mpsc::channel();
        // Both fail only if the engine has stopped, and then it counts no more.
        let _ = self.0.commands.send(Command::ResetTotals(sender));
        let _ = done.recv();
    }

    pub fn footprint(&self) -> Footprint {
        self.0.footprint
    }

    /// The memory that the model would give back, on each of its ranks.
    pub fn holdings(&self) -> &[Holding] {
        &self.0.holdings
    }

    /// The memory that the plan sets aside for requests. Whoever holds memory for a request charges it here.
    pub fn budget(&self) -> &Budget {
        &self.0.reception.memory
    }

    /// On whose behalf grammars are compiled, for a request with this `caller` and `cache_owner`.
    pub fn requester(&self, caller: String, cache_owner: Option<&str>) -> Requester<'static> {
        let cache_owner = if self.0.reception.policy().shares_cache { None } else { cache_owner };
        Requester {
            caller,
            cache_owner: cache_owner.map(str::to_owned),
            budget: Some(self.budget().clone()),
            ..Requester::default()
        }
    }

    /// Whether [`Self::set_policy`] would take `policy`.
    pub fn check_policy(&self, policy: &Policy) -> Result<(), NeedsLoad> {
        self.0.reception.workspace.check(policy)
    }

    /// Applies `policy` from the next step on, and keeps every request and the cache. It does not block. After an
    /// error nothing has changed.
    pub fn set_policy(&self, policy: Policy) -> Result<(), NeedsLoad> {
        self.0.reception.set_policy(policy, || {
            // This fails only if the engine has stopped, and then no policy matters.
            let _ = self.0.commands.send(Command::SetPolicy(policy));
        })
    }

    /// When the step that is under way began. While the answer stays the same, the engine makes no progress.
    pub fn step_started(&self) -> Option<Instant> {
        self.0.status.lock().step_started
    }

    /// Forgets every cached prefix that no request is using, and says how many pages they held. Blocks.
    pub fn flush_cache(&self) -> Result<usize, Refusal> {
        let (sender, pages) = mpsc::channel();
        self.0.commands.send(Command::FlushCache(sender)).map_err(|_| Refusal::Stopped)?;
        pages.recv().map_err(|_| Refusal::Stopped)
    }

    /// Lets later requests use `cache`, unless the weights come from no checkpoint. Blocks while its folder is listed.
    pub fn attach_disk(&self, cache: &DiskCache) -> Result<(), StartError> {
        let Some(fingerprint) = self.0.fingerprint else { return Ok(()) };
        let pages = ModelPages::new(cache, fingerprint, self.shape().layers_of(Attention::Window) > 0)?;
        // This fails only if the engine has stopped, and then it needs no cache.
        let _ = self.0.commands.send(Command::AttachDisk(pages));
        Ok(())
    }

    /// Fails the running requests with `reason`, and writes the prefix cache to disk for at most `save_time`. The
    /// model's memory is free on return, whoever has a clone.
    pub fn shut_down(&self, reason: &str, save_time: Duration) {
        self.0.status.lock().is_shut_down = true;
        // This fails only if the thread has ended already.
        let _ = self.0.commands.send(Command::ShutDown(ShutDown { reason: reason.to_owned(), save_time }));
        self.0.thread.join();
    }

    pub fn is_shut_down(&self) -> bool {
        self.0.status.lock().is_shut_down
    }

    /// As of the end of the last step.
    pub fn stats(&self) -> Stats {
        let stats = self.0.status.lock().stats;
        Stats { request_bytes: self.budget().used(), ..stats }
    }

    /// Set for a model that is split over several GPUs.
    pub fn group(&self) -> Option<&GroupHealth> {
        self.0.group.as_ref()
    }

    /// Why its group of GPUs has broken, if it has one that has.
    pub fn group_fault(&self) -> Option<&str> {
        self.group()?.fault()
    }

    pub fn has_failed(&self) -> bool {
        self.0.status.lock().failure.is_some()
    }

    /// Calls `hook` with the reason if the engine fails, at once if it already has. It serves nothing after that.
    pub fn on_stop(&self, hook: impl FnOnce(String) + Send + 'static) {
        let mut status = self.0.status.lock();
        match status.failure.clone() {
            Some(failure) => {
                drop(status);
                hook(failure);
            }
            None => status.on_stop = Some(Box::new(hook)),
        }
    }

    /// Queues `request`, whose events then go to `sink`.
    pub fn submit(&self, request: Request, sink: Box<dyn Sink>) -> Result<(), Refusal> {
        self.submit_batch(vec![(request, sink)])
    }

    /// Queues all of one caller's requests, or none. Until one of them begins, they may still be turned out together.
    pub fn submit_batch(&self, batch: Vec<(Request, Box<dyn Sink>)>) -> Result<(), Refusal> {
        let jobs = self.0.reception.accept(batch)?;
        self.0.commands.send(Command::Submit(jobs)).map_err(|_| Refusal::Stopped)
    }

    /// What `submit` would refuse in `request` itself, for a caller that has something to do first.
    pub fn check(&self, request: &Request) -> Result<(), Refusal> {
        self.0.reception.check(&[request]).map(drop)
    }

    /// Submits `request` for a caller that blocks on its events, and keeps up with them.
    pub fn events(&self, request: Request) -> Result<Receiver<Event>, Refusal> {
        let (events, receiver) = mpsc::channel();
        self.submit(request, Box::new(ChannelSink { events, state: SinkState::Open }))?;
        Ok(receiver)
    }
}

/// A sink that is never full.
struct ChannelSink {
    events: Sender<Event>,
    state: SinkState,
}

impl Sink for ChannelSink {
    fn send(&mut self, event: Event) {
        if self.events.send(event).is_err() {
            self.state = SinkState::Closed;
        }
    }

    fn state(&self) -> SinkState {
        self.state
    }
}
