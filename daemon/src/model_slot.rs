//! The model that comes and goes, its state, and the requests that are held until it is there.
//!
//! The supervisor fills and empties the slot, and the APIs take the model from it.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use gptoss_engine::Engine;
use gptoss_engine::budget::Budget;
use gptoss_engine::disk_cache::DiskCache;
use gptoss_engine::harmony::Effort;
use gptoss_engine::request::SamplingParams;
use gptoss_engine::tokenizer::Tokenizer;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use crate::shares::Claim;
use crate::status::{Observed, State, Status};

pub const STOPPING: &str = "the server is stopping";

/// Bounds the requests that wait for a model which is on its way. The default holds none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hold {
    pub time: Duration,
    pub requests: usize,
}

/// A model that is ready for requests.
pub struct LoadedModel {
    pub name: String,
    pub description: Option<String>,
    /// Where the weights come from: a repository or a folder.
    pub root: String,
    pub engine: Engine,
    pub tokenizer: Arc<Tokenizer>,
    /// Gives each sampling field that a request leaves out.
    pub default_sampling: SamplingParams,
}

/// A running request's hold on the model. A switch or an unload waits until every lease has been dropped.
#[derive(Clone)]
pub struct ModelLease {
    model: Arc<LoadedModel>,
    contents: watch::Receiver<Contents>,
    _counted: watch::Receiver<()>,
}

impl ModelLease {
    /// The state to report to a request whose engine was shut down under it.
    pub fn shut_down_state(&self) -> State {
        if self.contents.borrow().is_stopping { State::Stopping } else { State::Unloaded }
    }
}

impl Deref for ModelLease {
    type Target = LoadedModel;

    fn deref(&self) -> &LoadedModel {
        &self.model
    }
}

/// The model in the slot.
struct Occupant {
    model: Arc<LoadedModel>,
    /// Nothing is ever sent on this channel. Each lease holds a receiver, so the sender can count the leases and
    /// wait for the last to be dropped.
    leases: watch::Sender<()>,
}

/// What is known of the last model that was loaded. It outlasts an unload.
#[derive(Clone)]
pub struct ModelInfo {
    pub name: String,
    pub description: Option<String>,
    pub root: String,
    pub context: usize,
    /// The checkpoint's own default.
    pub effort: Option<Effort>,
    /// When the model was loaded, in seconds of Unix time.
    pub since: i64,
}

/// Why a request gets no model.
#[derive(Debug, thiserror::Error)]
pub enum ModelUnavailable {
    #[error("{detail}")]
    NotReady { state: State, detail: String },
    #[error("the engine has stopped")]
    EngineStopped,
}

struct Contents {
    state: State,
    /// The state in words, with the cure if there is one.
    detail: String,
    /// The model stays here while its last requests end, though the state may admit no new ones.
    occupant: Option<Occupant>,
    info: Option<ModelInfo>,
    is_stopping: bool,
}

impl Contents {
    fn shown_state(&self) -> State {
        if self.is_stopping { State::Stopping } else { self.state }
    }

    fn shown_detail(&self) -> String {
        if self.is_stopping { STOPPING.to_owned() } else { self.detail.clone() }
    }

    fn is_in_use(&self) -> bool {
        self.occupant.as_ref().is_some_and(|occupant| occupant.leases.receiver_count() > 0)
    }

    fn holds_requests(&self) -> bool {
        match self.shown_state() {
            State::Loading | State::Switching | State::Idle => true,
            // The supervisor is about to form the group again. A client that retries at once gets here before it does.
            State::Ready => self.has_broken_group(),
            _ => false,
        }
    }

    fn has_broken_group(&self) -> bool {
        self.occupant.as_ref().is_some_and(|occupant| occupant.model.engine.group_fault().is_some())
    }

    /// A request that had begun when the server was told to stop is still served.
    fn ready_occupant(&self) -> Result<&Occupant, ModelUnavailable> {
        let (State::Ready, Some(occupant)) = (self.state, &self.occupant) else {
            return Err(ModelUnavailable::NotReady {
                state: self.shown_state(),
                detail: self.shown_detail(),
            });
        };
        if occupant.model.engine.has_failed() {
            return Err(ModelUnavailable::EngineStopped);
        }
        Ok(occupant)
    }
}

/// A new slot is in the state `Loading`. Clones are handles to the same slot.
#[derive(Clone)]
pub struct ModelSlot(Arc<Shared>);

struct Shared {
    contents: watch::Sender<Contents>,
    /// The number of requests that wait for a model.
    held: watch::Sender<usize>,
    /// The places of those requests, which callers share.
    held_places: Budget,
    /// The owner's default, which overrides the checkpoint's.
    default_effort: Mutex<Option<Effort>>,
    observed: Mutex<Observed>,
    disk_cache: DiskCache,
}

/// Counts one request as held until it is dropped.
struct HeldRequest<'a>(&'a watch::Sender<usize>);

impl Drop for HeldRequest<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|held| *held -= 1);
    }
}

impl Default for ModelSlot {
    fn default() -> Self {
        let contents = Contents {
            state: State::Loading,
            detail: "the model is still loading".to_owned(),
            occupant: None,
            info: None,
            is_stopping: false,
        };
        Self(Arc::new(Shared {
            contents: watch::Sender::new(contents),
            held: watch::Sender::new(0),
            held_places: Budget::new(0),
            default_effort: Mutex::default(),
            observed: Mutex::default(),
            disk_cache: DiskCache::default(),
        }))
    }
}

impl ModelSlot {
    /// New and held requests go to `model`. Running ones keep the model that they began with.
    pub fn set_ready(&self, model: LoadedModel) {
        let info = ModelInfo {
            name: model.name.clone(),
            description: model.description.clone(),
            root: model.root.clone(),
            context: model.engine.context(),
            effort: model.tokenizer.default_effort(),
            since: jiff::Timestamp::now().as_second(),
        };
        // The previous model is dropped after the lock is released, since an engine may take a while to stop.
        let mut previous = None;
        self.0.contents.send_modify(|contents| {
            previous = contents
                .occupant
                .replace(Occupant { model: Arc::new(model), leases: watch::Sender::new(()) });
            contents.state = State::Ready;
            contents.detail = format!("serving {}", info.name);
            contents.info = Some(info);
        });
    }

    /// From now on requests are served, held, or refused with `detail`, as `state` has it.
    pub fn set_state(&self, state: State, detail: impl Into<String>) {
        let detail = detail.into();
        // Every change wakes all held requests, so a call that changes nothing must not count as one.
        self.0.contents.send_if_modified(|contents| {
            let is_changed = contents.state != state || contents.detail != detail;
            contents.state = state;
            contents.detail = detail;
            is_changed
        });
    }

    /// Sets the state only if no request has the model, and says whether it did. The check and the change happen
    /// under one lock, so no request can slip in between them.
    pub fn set_state_if_unused(&self, state: State, detail: &str) -> bool {
        self.0.contents.send_if_modified(|contents| {
            let is_in_use = contents.is_in_use();
            if !is_in_use {
                contents.state = state;
                contents.detail = detail.to_owned();
            }
            !is_in_use
        })
    }

    /// Refuses the held requests. No later change of state undoes it.
    pub fn set_stopping(&self) {
        self.0.contents.send_modify(|contents| contents.is_stopping = true);
    }

    /// The prefix cache on disk, which stays while models come and go.
    pub fn disk_cache(&self) -> &DiskCache {
        &self.0.disk_cache
    }

    /// Fails the running requests with `reason`, writes the prefix cache to disk for at most `save_time`, and empties
    /// the slot. It blocks until the model's memory is free.
    pub fn shut_down_model(&self, reason: &str, save_time: Duration) {
        let Some(engine) = self.engine() else { return };
        engine.shut_down(reason, save_time);
        // The model is dropped after the lock is released.
        let mut previous = None;
        self.0.contents.send_modify(|contents| previous = contents.occupant.take());
    }

    /// Sets the effort of requests that name none. `None` leaves it to the checkpoint.
    pub fn set_default_effort(&self, effort: Option<Effort>) {
        *self.0.default_effort.lock() = effort;
    }

    /// The effort of a request that names none: the owner's, else the checkpoint's, else medium.
    pub fn default_effort(&self, checkpoint_effort: Option<Effort>) -> Effort {
        self.0.default_effort.lock().or(checkpoint_effort).unwrap_or_default()
    }

    /// The part of the status that only watching the engine over time can tell.
    pub fn observed(&self) -> MutexGuard<'_, Observed> {
        self.0.observed.lock()
    }

    /// The state and its detail.
    pub fn state(&self) -> (State, String) {
        let contents = self.0.contents.borrow();
        (contents.shown_state(), contents.shown_detail())
    }

    /// The engine that is in memory, to look at. Requests take theirs from [`Self::acquire`].
    pub fn engine(&self) -> Option<Engine> {
        Some(self.0.contents.borrow().occupant.as_ref()?.model.engine.clone())
    }

    /// The memory that the loaded model's plan has for requests.
    pub fn budget(&self) -> Option<Budget> {
        Some(self.0.contents.borrow().occupant.as_ref()?.model.engine.budget().clone())
    }

    /// Whether any request has the model.
    pub fn is_in_use(&self) -> bool {
        self.0.contents.borrow().is_in_use()
    }

    /// Waits until no request has the model.
    pub async fn wait_until_unused(&self) {
        let leases = self.0.contents.borrow().occupant.as_ref().map(|occupant| occupant.leases.clone());
        if let Some(leases) = leases {
            leases.closed().await;
        }
    }

    /// The number of requests that wait for a model.
    pub fn held(&self) -> usize {
        *self.0.held.borrow()
    }

    /// Waits until at least one request is held.
    pub async fn wait_for_held_request(&self) {
        // This cannot fail, because `self` keeps the sender alive.
        let _ = self.0.held.subscribe().wait_for(|&held| held > 0).await;
    }

    pub fn status(&self) -> Status {
        let (state, detail) = self.state();
        let observed = self.observed().clone();
        let info = self.0.contents.borrow().info.clone();
        let effort = self.default_effort(info.as_ref().and_then(|info| info.effort));
        let mut status = Status::new(state, detail, effort, self.engine().as_ref(), observed);
        status.model = info.map(|info| info.name);
        status.requests.held = self.held();
        status
    }

    /// Gives a request its model, and holds the request while a model is on its way. Call this once for each
    /// request: a switch waits for the first result to be dropped, so a second call would wait for itself.
    pub async fn acquire(&self, hold: Hold, caller: &str) -> Result<ModelLease, ModelUnavailable> {
        self.hold_while(hold, caller, Contents::holds_requests).await;
        let contents = self.0.contents.subscribe();
        let current = self.0.contents.borrow();
        let occupant = current.ready_occupant()?;
        Ok(ModelLease { model: occupant.model.clone(), contents, _counted: occupant.leases.subscribe() })
    }

    /// Waits as [`Self::acquire`] does, but wakes no idle model.
    pub async fn info(&self, hold: Hold, caller: &str) -> Result<ModelInfo, ModelUnavailable> {
        self.hold_while(hold, caller, |contents| contents.holds_requests() && contents.state != State::Idle)
            .await;
        self.health()?;
        Ok(self.0.contents.borrow().info.clone().expect("a healthy slot has had a model"))
    }

    /// Succeeds if a request would be served now, or would load an idle model.
    pub fn health(&self) -> Result<State, ModelUnavailable> {
        let contents = self.0.contents.borrow();
        if contents.shown_state() == State::Idle {
            return Ok(State::Idle);
        }
        contents.ready_occupant()?;
        Ok(contents.state)
    }

    async fn hold_while(&self, hold: Hold, caller: &str, must_wait: impl Fn(&Contents) -> bool) {
        let mut contents = self.0.contents.subscribe();
        if !must_wait(&contents.borrow()) {
            return;
        }
        self.0.held.send_modify(|held| *held += 1);
        let _held = HeldRequest(&self.0.held);
        self.0.held_places.set_limit(hold.requests as u64);
        let place = Claim::new(&self.0.held_places, caller);
        if place.take_places(1).is_err() {
            return;
        }
        // However the wait ends, the caller finds the model or the reason in the slot.
        tokio::select! {
            _ = contents.wait_for(|contents| !must_wait(contents)) => {}
            () = tokio::time::sleep(hold.time) => {}
            () = place.revoked() => {}
        }
    }
}
