//! A plan for one rank's share of a model.

use gptoss_kernels::{Decision, PAGE_TOKENS, Shape, Share, Subject};

use super::{MemoryPlan, PlanError};
use crate::backend::Backend;

pub(super) fn check_ranks(shape: &Shape, ranks: usize) -> Result<(), PlanError> {
    let max = Share::max_ranks(shape);
    if ranks <= max {
        return Ok(());
    }
    Err(PlanError::Setting(format!(
        "this model has {} KV heads and experts {} wide, so it splits over at most {max} of the {ranks} GPUs; lower \
         parallel.gpus, or name fewer parallel.workers",
        shape.kv_heads, shape.intermediate
    )))
}

impl MemoryPlan {
    /// Gives the KV cache the size that the ranks have agreed on, since the leader numbers its pages for all of them.
    pub(crate) fn with_pages(mut self, pages: usize) -> Self {
        if pages != self.capacity.cache.full_pages {
            self.capacity.cache = self.cache_of(pages);
            self.decisions.retain(|decision| decision.subject != Subject::KvCacheTokens);
            let reason = "all that fits on every rank";
            self.decisions.push(Decision::new(Subject::KvCacheTokens, pages * PAGE_TOKENS, reason));
        }
        self
    }

    /// Names the fewest of this machine's GPUs that would hold the model, if each is as free as this one.
    pub(super) fn cure_in_more_gpus(&self) -> Option<String> {
        let Backend::Cuda(cuda) = &self.backend else { return None };
        let weights_of = |share| self.backend.weight_bytes(&self.shape, self.dense, share);
        let fits = |share| {
            let weights = self.weights - weights_of(self.share) + weights_of(share);
            Self { share, weights, ..self.clone() }.total_bytes() <= self.budget()
        };
        let possible = self.share.ranks + 1..=cuda.alike_gpus.min(Share::max_ranks(&self.shape));
        let mut counts = possible.filter(|count| count.is_power_of_two());
        let count = counts.find(|&count| Share::all(count).all(fits))?;
        Some(format!("split it over this machine's GPUs with parallel.gpus = {count}"))
    }
}
