//! What the daemon is doing, as one value for the bus, the page, the metrics and `gptoss status`.

use gptoss_engine::Engine;
use gptoss_engine::harmony::Effort;
pub use gptoss_engine::stats::Footprint;
use gptoss_kernels::{Decision, PAGE_TOKENS};
use serde::{Deserialize, Serialize};

/// The state of the model as owners and clients see it. The supervisor's own states are finer, and map to these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum State {
    /// Requests are held.
    Loading,
    Ready,
    /// Running requests end on the old model, and new ones are held for the next.
    Switching,
    /// The model was unloaded for want of requests. The next request loads it.
    Idle,
    /// The model was unloaded by command.
    Unloaded,
    NoModel,
    /// The daemon waits for memory, and tries again by itself.
    Waiting,
    /// A rank of a split model is away or has refused, and the daemon tries again by itself.
    WaitingForRank,
    Stopping,
}

impl State {
    /// The code in the 503 for a request that gets no model in this state.
    pub fn error_code(self) -> &'static str {
        match self {
            Self::Loading | Self::Ready | Self::Switching | Self::Idle => "model_loading",
            Self::Unloaded => "model_unloaded",
            Self::NoModel => "no_model",
            Self::Waiting => "waiting_for_memory",
            Self::WaitingForRank => "waiting_for_rank",
            Self::Stopping => "server_stopping",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub state: State,
    /// The state in words, with the cure if there is one.
    pub detail: String,
    /// The model that is loaded, or that last was.
    pub model: Option<String>,
    /// The reasoning effort of a request that names none.
    pub effort: Effort,
    /// Every decision that was made when the model was loaded.
    pub kernels: Vec<Decision>,
    /// The memory plan, which is all zero without a model.
    pub memory: Footprint,
    pub requests: Requests,
    pub cache: CacheUse,
    #[serde(flatten)]
    pub observed: Observed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Requests {
    pub running: usize,
    /// The requests in the engine's queue.
    pub waiting: usize,
    /// The requests that wait for a model to be loaded.
    pub held: usize,
    /// The requests since the model was loaded.
    pub total: u64,
}

/// The use of the KV cache, in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CacheUse {
    pub capacity: usize,
    /// The tokens that running requests hold.
    pub used: usize,
    /// The tokens of cached prefixes that no running request holds.
    pub kept: usize,
    /// The tokens of all prompts since the model was loaded.
    pub asked: u64,
    /// The prompt tokens that were found in the cache, and needed no prefill.
    pub found: u64,
}

/// The part of the status that the daemon keeps itself, where the rest comes from the engine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observed {
    /// Where the HTTP API is, from this machine.
    pub url: String,
    pub speed: Speed,
    /// How far a pull over the bus is.
    pub download: Option<String>,
    /// What the owner should know, beside the warnings among `kernels`.
    pub warnings: Vec<String>,
}

/// Speeds averaged over the last 10 s of activity. Each is zero until there has been such work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    /// Tokens a second, of all streams together.
    pub decode: f64,
    pub prefill: f64,
    /// The bytes a second that decoding a few streams reads, which the length of a context hardly changes.
    pub bandwidth: f64,
    /// The best `bandwidth` of this machine with this model and these kernels.
    pub record_bandwidth: f64,
    pub is_far_below_record: bool,
}

impl Status {
    /// `model` also names a model that has been unloaded, but only one in memory has a KV cache.
    pub fn has_model_in_memory(&self) -> bool {
        self.cache.capacity > 0
    }

    pub fn decision(&self, subject: gptoss_kernels::Subject) -> Option<&Decision> {
        self.kernels.iter().find(|decision| decision.subject == subject)
    }

    pub(crate) fn new(
        state: State,
        detail: String,
        effort: Effort,
        engine: Option<&Engine>,
        observed: Observed,
    ) -> Self {
        let stats = engine.map(Engine::stats).unwrap_or_default();
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            state,
            detail,
            model: None,
            effort,
            kernels: engine.map(Engine::decisions).unwrap_or_default(),
            memory: engine.map(Engine::footprint).unwrap_or_default(),
            requests: Requests {
                running: stats.running,
                waiting: stats.waiting,
                held: 0,
                total: stats.totals.requests,
            },
            cache: CacheUse {
                capacity: stats.pages * PAGE_TOKENS,
                used: stats.used_pages * PAGE_TOKENS,
                kept: stats.cached_pages * PAGE_TOKENS,
                asked: stats.totals.prompt_tokens,
                found: stats.totals.cached_tokens,
            },
            observed,
        }
    }
}
