//! Which changes to the engine's options the model in memory can take, so that nobody waits for a load.

use std::path::PathBuf;

use gptoss_engine::Engine;
use gptoss_engine::backend::Setup;
use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::fit::Fit;
use gptoss_engine::options::{Options, Policy};
use gptoss_engine::plan::Holding;
use gptoss_engine::stats::Footprint;
use gptoss_kernels::{Decision, Subject};

use crate::models::Installed;

/// What a plan decides from the options that [`InMemory::would_be_loaded_by`] leaves to it.
const PLANNED_SUBJECTS: [Subject; 6] = [
    Subject::DeviceKind,
    Subject::CpuKernels,
    Subject::Threads,
    Subject::Dense,
    Subject::Context,
    Subject::SpeculationMethod,
];

/// Whether `next` differs from `loaded` in nothing but the policy and the limits on a load's time.
pub fn differs_only_in_policy(loaded: &Options, next: &Options) -> bool {
    let mut next = Options { policy: loaded.policy, ..next.clone() };
    next.parallel.longest_stall = loaded.parallel.longest_stall;
    // Tuning happens once, so its limit matters again only if it was skipped.
    if !loaded.gpu.tuning_limit.is_zero() {
        next.gpu.tuning_limit = loaded.gpu.tuning_limit;
    }
    next == *loaded
}

/// A description of the loaded model, for a thread that must not keep its engine alive.
pub struct InMemory {
    folder: PathBuf,
    options: Options,
    is_on_cpu: bool,
    footprint: Footprint,
    pages: usize,
    holdings: Vec<Holding>,
    decisions: Vec<Decision>,
}

impl InMemory {
    pub fn new(model: &Installed, options: &Options, engine: &Engine) -> Self {
        Self {
            folder: model.folder.clone(),
            options: options.clone(),
            is_on_cpu: matches!(engine.setup(), Some(Setup::Cpu { .. })),
            footprint: engine.footprint(),
            pages: engine.stats().pages,
            holdings: engine.holdings().to_vec(),
            decisions: engine.decisions(),
        }
    }

    /// Whether loading `model` under `next` would give what is in memory now, apart from the policy. That is so
    /// after `memory.limit` has changed and the plan has not, or when a setting only spells out what `auto` chose.
    pub fn would_be_loaded_by(&self, model: &Installed, next: &Options) -> anyhow::Result<bool> {
        let loaded = &self.options;
        if model.folder != self.folder {
            return Ok(false);
        }
        if differs_only_in_policy(loaded, next) {
            return Ok(true);
        }
        let mut rest = Options {
            device: loaded.device,
            cpu_path: loaded.cpu_path,
            threads: loaded.threads,
            dense: loaded.dense,
            context: loaded.context,
            cache_tokens: loaded.cache_tokens,
            memory_limit: loaded.memory_limit,
            memory_reserve: loaded.memory_reserve,
            request_memory: loaded.request_memory,
            ..next.clone()
        };
        rest.speculation.method = loaded.speculation.method;
        if self.is_on_cpu {
            rest.gpu = loaded.gpu;
        }
        if !differs_only_in_policy(loaded, &rest) {
            return Ok(false);
        }
        let next = Options { policy: loaded.policy, ..next.clone() };
        let plan = Fit::replacing(&Checkpoint::open(&model.folder)?, &next, &self.holdings)?;
        let is_decided_alike =
            |subject| value_of(plan.decisions(), subject) == value_of(&self.decisions, subject);
        // The rest of the footprint follows from the pages, of which the first rank may plan more than the group gets.
        let without_pages = |footprint: Footprint| (footprint.weights, footprint.requests);
        let has_same_memory =
            without_pages(plan.footprint()) == without_pages(self.footprint) && plan.pages() == self.pages;
        Ok(has_same_memory && PLANNED_SUBJECTS.into_iter().all(is_decided_alike))
    }
}

fn value_of(decisions: &[Decision], subject: Subject) -> Option<&str> {
    decisions.iter().find(|decision| decision.subject == subject).map(|decision| decision.value.as_str())
}

/// Gives `engine` as much of `wanted` as its workspace has room for. `loaded` is the policy that it was loaded
/// with. Returns a warning if something is left for the next load.
pub fn apply_policy(engine: &Engine, wanted: Policy, loaded: Policy) -> Option<String> {
    let needs_load = engine.set_policy(wanted).err()?;
    let running = Policy { running: loaded.running, ..wanted };
    let chunk = Policy { chunk: loaded.chunk, ..wanted };
    let both = Policy { running: loaded.running, ..chunk };
    let is_applied = [running, chunk, both].into_iter().any(|policy| engine.set_policy(policy).is_ok());
    debug_assert!(is_applied, "an engine has room for the sizes that it was loaded with");
    Some(format!(
        "{needs_load}, so that setting waits for the next load; reload while no request runs, or unload and load"
    ))
}
