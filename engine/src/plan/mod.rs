//! Plans all memory before any is allocated.

mod claiming;
mod holding;
mod sharing;
mod summary;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use gptoss_kernels::{
    Attention, Capacity, Decision, DeviceError, KvCacheSize, KvDtype, PAGE_TOKENS, Shape, Share, Subject,
    WeightDtype,
};

pub use holding::Holding;
pub use summary::PlanSummary;

use crate::backend::{Backend, Chunks, Memory};
use crate::checkpoint::{Checkpoint, CheckpointError};
use crate::claims::OtherClaim;
use crate::dense_choice::{Choice, WITHOUT_VERDICT};
use crate::draft_sources::eagle::DraftModel;
use crate::options::Options;
use crate::packed;
use crate::stats::Footprint;
use crate::units::Size;

/// The default KV cache, in full contexts. More would take memory that the owner's other jobs could use.
const DEFAULT_CONTEXTS: usize = 4;
/// One window page is kept for this many full pages, at the places where a cached prefix may be resumed.
const FULL_PAGES_PER_LANDMARK: usize = 8;
/// Room for a full queue of short prompts, beside the replies that run. Long prompts fill it before the queue is full.
pub(crate) const DEFAULT_REQUEST_BYTES: u64 = 512 << 20;

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("speculation.draft: {0}")]
    Draft(CheckpointError),
    #[error("{0}")]
    Setting(String),
    #[error("the model does not fit in memory\n{sums}\n{cure}")]
    DoesNotFit { sums: String, cure: String },
}

#[derive(Clone, Debug)]
pub struct MemoryPlan {
    pub(crate) backend: Backend,
    pub(crate) capacity: Capacity,
    /// The device's defaults.
    pub(crate) chunks: Chunks,
    pub(crate) draft_model: Option<Arc<DraftModel>>,
    pub(crate) dense: WeightDtype,
    /// The shape of the whole model, of which this plan is for `share`.
    shape: Shape,
    share: Share,
    running: usize,
    weights: u64,
    /// The size of the [`crate::budget::Budget`] of requests.
    requests: u64,
    /// The memory that neither the system's figure nor `others` rule out.
    available: u64,
    /// Whether `available` was measured before the load of the model that this one would replace.
    is_remembered: bool,
    others: Vec<OtherClaim>,
    reserve: u64,
    limit: Option<u64>,
    decisions: Vec<Decision>,
}

impl MemoryPlan {
    /// A plan is made even if it does not fit: `check` tells.
    ///
    /// `freed` is what another model will have given back. Some of that may count as available already, so this errs
    /// towards fitting.
    pub fn new(checkpoint: &Checkpoint, options: &Options, freed: &[Holding]) -> Result<Self, PlanError> {
        let choice = Choice::recall(checkpoint, options);
        let options = &choice.applied_to(options);
        let plan = Self::unclaimed(options, freed, |backend, memory, decisions| {
            Self::within(checkpoint.shape(), checkpoint.context(), options, backend, memory, decisions)
        })?;
        Ok(plan.with_decision(choice.decision))
    }

    pub(crate) fn with_decision(mut self, decision: Decision) -> Self {
        self.decisions.push(decision);
        self
    }

    /// Adds what a comparison of dtypes needs: a window page for every full page, and on a GPU a further copy of the
    /// dense weights, which are largest in BF16.
    pub(crate) fn for_comparing(mut self) -> Self {
        self.capacity.cache.window_pages = self.capacity.cache.full_pages;
        if matches!(self.backend, Backend::Cuda(_)) {
            let [_, dense] = packed::Contents::of(&self.shape, WeightDtype::Bf16, self.share);
            self.weights += dense.bytes_before_embedding() as u64;
        }
        self
    }

    /// For a machine that is described, and need not be this one. It knows of no verdict on `model.dense`.
    pub fn within(
        shape: &Shape,
        model_context: usize,
        options: &Options,
        backend: Backend,
        memory: Memory,
        mut decisions: Vec<Decision>,
    ) -> Result<Self, PlanError> {
        sharing::check_ranks(shape, options.share.ranks)?;
        let (context, reason) = choose_context(model_context, options)?;
        decisions.push(Decision::new(Subject::Context, context, reason));
        let chunks = backend.default_chunks();
        let tokens = chunks.unless_set(options.policy.chunk).alone + options.policy.running;
        let dtype = backend.kv_dtype(options.kv_dtype);
        if dtype != options.kv_dtype {
            decisions.push(Decision::new(Subject::KvDtype, "f32", "the reference kernels round nothing"));
        }
        let cache = KvCacheSize { dtype, full_pages: 0, window_pages: 0 };
        let folder = options.speculation.draft_folder().map_err(PlanError::Setting)?;
        let draft_model =
            folder.map(|folder| DraftModel::open(folder, shape)).transpose().map_err(PlanError::Draft)?;
        decisions.push(options.speculation.decision());
        decisions.extend(draft_model.as_ref().map(DraftModel::decision));
        let dense = options.dense.unwrap_or(WITHOUT_VERDICT);
        let mut plan = Self {
            dense,
            weights: backend.weight_bytes(shape, dense, options.share)
                + draft_model.as_ref().map_or(0, |draft| draft.bytes(dense)),
            requests: options.request_memory.unwrap_or(DEFAULT_REQUEST_BYTES),
            draft_model: draft_model.map(Arc::new),
            backend,
            capacity: Capacity { tokens, spans: options.policy.running, context, cache },
            chunks,
            shape: shape.clone(),
            share: options.share,
            running: options.policy.running,
            available: memory.available,
            is_remembered: false,
            others: Vec::new(),
            reserve: options.memory_reserve.unwrap_or(memory.default_reserve),
            limit: options.memory_limit,
            decisions,
        };
        let context_pages = context.div_ceil(PAGE_TOKENS);
        let (pages, reason) = match (options.cache_tokens, plan.max_pages(DEFAULT_CONTEXTS * context_pages)) {
            (Some(tokens), _) => (tokens.div_ceil(PAGE_TOKENS), "as set"),
            (None, pages) if pages == DEFAULT_CONTEXTS * context_pages => (pages, "four full contexts"),
            (None, pages) if pages >= context_pages => (pages, "all that fits"),
            (None, _) => (context_pages, "one full context, the least"),
        };
        if u32::try_from(pages).is_err() {
            return Err(PlanError::Setting(
                "cache.tokens is more than any machine holds; set it to auto".into(),
            ));
        }
        plan.capacity.cache = plan.cache_of(pages);
        plan.capacity.spans = plan.max_running();
        plan.decisions.push(Decision::new(Subject::KvCacheTokens, pages * PAGE_TOKENS, reason));
        Ok(plan)
    }

    /// How far `scheduler.running` can be raised within this plan. A GPU's workspace grows with it, and a CPU's
    /// does not, so there it may take half of a step's tokens and every window page.
    fn max_running(&self) -> usize {
        if matches!(self.backend, Backend::Cuda(_)) {
            return self.running;
        }
        let Capacity { tokens, cache, .. } = self.capacity;
        let spare_window_pages = cache.window_pages.saturating_sub(tokens.div_ceil(PAGE_TOKENS));
        (spare_window_pages / self.window_pages_of_a_sequence()).min(tokens / 2).max(self.running)
    }

    /// A running sequence holds its window, which may straddle two more pages.
    fn window_pages_of_a_sequence(&self) -> usize {
        self.shape.window.div_ceil(PAGE_TOKENS) + 2
    }

    /// The KV cache with this many full-attention pages, and the window pages that go with them.
    fn cache_of(&self, full_pages: usize) -> KvCacheSize {
        let Capacity { tokens, cache, .. } = self.capacity;
        // A step adds its own tokens to the windows of the running sequences.
        let in_use = self.running * self.window_pages_of_a_sequence() + tokens.div_ceil(PAGE_TOKENS);
        let window_pages = match self.shape.layers_of(Attention::Window) {
            // They take no memory, and with one for every full page any cached prefix can be resumed.
            0 => full_pages,
            _ => full_pages.min(in_use + full_pages / FULL_PAGES_PER_LANDMARK),
        };
        KvCacheSize { dtype: cache.dtype, full_pages, window_pages }
    }

    fn working_bytes_with(&self, cache: KvCacheSize) -> u64 {
        let capacity = Capacity { cache, ..self.capacity };
        let draft = self
            .draft_model
            .as_ref()
            .map_or(0, |draft| self.backend.draft_working_bytes(&draft.shape(), capacity));
        self.backend.working_bytes(&self.shape, self.share, capacity) + draft
    }

    fn cache_bytes_with(&self, cache: KvCacheSize) -> u64 {
        (cache.bytes(&self.share.shape(&self.shape))
            + self.draft_model.as_ref().map_or(0, |draft| draft.shape().cache_bytes(cache))) as u64
    }

    fn total_bytes_with(&self, cache: KvCacheSize) -> u64 {
        // Requests are in the system's memory, and a discrete GPU's plan is of its own.
        let requests = if self.backend.is_discrete() { 0 } else { self.requests };
        self.weights + self.working_bytes_with(cache) + self.cache_bytes_with(cache) + requests
    }

    /// The most that the plan may take.
    fn budget(&self) -> u64 {
        self.available.saturating_sub(self.reserve).min(self.limit.unwrap_or(u64::MAX))
    }

    /// The most full pages that fit, up to `max`, by bisection.
    fn max_pages(&self, max: usize) -> usize {
        let mut fitting = 0;
        let mut too_many = max + 1;
        while too_many - fitting > 1 {
            let pages = fitting.midpoint(too_many);
            if self.total_bytes_with(self.cache_of(pages)) <= self.budget() {
                fitting = pages;
            } else {
                too_many = pages;
            }
        }
        fitting
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes_with(self.capacity.cache)
    }

    pub fn cache_bytes(&self) -> u64 {
        self.cache_bytes_with(self.capacity.cache)
    }

    pub fn footprint(&self) -> Footprint {
        Footprint {
            weights: self.weights,
            cache: self.cache_bytes(),
            working: self.working_bytes_with(self.capacity.cache),
            requests: self.requests,
            total: self.total_bytes(),
        }
    }

    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub fn decisions(&self) -> &[Decision] {
        &self.decisions
    }

    /// Refuses a plan that does not fit, and names the settings that would make it.
    pub fn check(&self) -> Result<(), PlanError> {
        self.summary().check()
    }

    /// `None` if the plan fits.
    fn cure(&self) -> Option<String> {
        let total = self.total_bytes();
        if total <= self.budget() {
            return None;
        }
        let mut cures = Vec::from_iter(self.cure_in_more_gpus());
        match self.max_pages(self.capacity.cache.full_pages) * PAGE_TOKENS {
            0 => cures.push("serve a smaller model".to_owned()),
            tokens if tokens >= self.capacity.context => cures.push(format!("set cache.tokens = {tokens}")),
            tokens => cures.push(format!("set model.context = {tokens} and cache.tokens = {tokens}")),
        }
        let halved = KvCacheSize { dtype: KvDtype::Fp8, ..self.capacity.cache };
        if self.total_bytes_with(halved) <= self.budget() {
            cures.push("set cache.dtype = fp8".into());
        }
        if self.limit.is_some_and(|limit| limit < total) {
            cures.push(format!("raise memory.limit to {}MiB", total.div_ceil(1 << 20)));
        } else if total <= self.available {
            cures.push(format!("lower memory.reserve to {}MiB", (self.available - total) >> 20));
        } else {
            let then = if self.is_remembered { " and then run `gptoss unload`" } else { "" };
            cures.push(format!("free {}{then}", Size(total + self.reserve - self.available)));
        }
        cures.extend(self.cure_in_another_process(total));
        Some(format!("To make it fit, {}.", cures.join(", or ")))
    }
}

fn choose_context(model_context: usize, options: &Options) -> Result<(usize, &'static str), PlanError> {
    match (options.context, options.cache_tokens) {
        (Some(context), _) if context > model_context => Err(PlanError::Setting(format!(
            "model.context is {context}, but this model was made for {model_context} tokens; set it to that or less"
        ))),
        (Some(context), Some(tokens)) if tokens < context => Err(PlanError::Setting(format!(
            "cache.tokens is {tokens}, which cannot hold a model.context of {context}; raise the one or lower the other"
        ))),
        (Some(context), _) => Ok((context, "as set")),
        (None, Some(tokens)) if tokens < model_context => Ok((tokens, "all that cache.tokens holds")),
        (None, _) => Ok((model_context, "the model's own")),
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.total_bytes();
        let tokens = self.capacity.cache.full_pages * PAGE_TOKENS;
        writeln!(out, "  weights   {:>10}", Size(self.weights))?;
        writeln!(out, "  cache     {:>10}  for {tokens} tokens", Size(self.cache_bytes()))?;
        writeln!(out, "  working   {:>10}", Size(self.working_bytes_with(self.capacity.cache)))?;
        let apart =
            if self.backend.is_discrete() { "  of the system's memory, and not in the total" } else { "" };
        writeln!(out, "  requests  {:>10}{apart}", Size(self.requests))?;
        writeln!(out, "  total     {:>10}", Size(total))?;
        for other in &self.others {
            writeln!(
                out,
                "  claimed   {:>10}  is not counted as available: {other}",
                Size(other.unseen_bytes())
            )?;
        }
        write!(
            out,
            "  allowed   {:>10}  of {} {}, with a reserve of {}",
            Size(self.budget()),
            Size(self.available),
            self.backend.memory_name(),
            Size(self.reserve)
        )?;
        if let Some(limit) = self.limit {
            write!(out, " and a limit of {}", Size(limit))?;
        }
        match self.available.checked_sub(total) {
            Some(left) => write!(out, "\n  left      {:>10}", Size(left)),
            None => Ok(()),
        }
    }
}
