//! Whether a model would fit where the options put it, on one device or on every rank of a group, without loading it.

use std::fmt;

use gptoss_kernels::{Decision, Share};

use crate::checkpoint::Checkpoint;
use crate::dense_choice::Choice;
use crate::group::Survey;
use crate::options::Options;
use crate::plan::{Holding, MemoryPlan, PlanError, PlanSummary};
use crate::source::{Load, LoadError, Purpose, Source};
use crate::stats::Footprint;

/// It displays as the sums of each plan.
pub struct Fit {
    /// One for each rank.
    plans: Vec<PlanSummary>,
    local_ranks: usize,
}

impl Fit {
    /// The plans are made even if they do not fit: `check` tells.
    pub fn of(checkpoint: &Checkpoint, options: &Options) -> Result<Self, LoadError> {
        Self::replacing(checkpoint, options, &[])
    }

    /// For when another model will have given back `freed`.
    pub fn replacing(
        checkpoint: &Checkpoint,
        options: &Options,
        freed: &[Holding],
    ) -> Result<Self, LoadError> {
        let local_ranks = options.parallel.gpus;
        if !options.parallel.is_split() {
            let plan = MemoryPlan::new(checkpoint, options, freed)?;
            return Ok(Self { plans: vec![plan.summary()], local_ranks });
        }
        let choice = Choice::recall(checkpoint, options);
        let mut plans = Survey::take(serving(checkpoint, &choice.applied_to(options)), freed)?.plans();
        plans[0].decisions.push(choice.decision);
        Ok(Self { plans, local_ranks })
    }

    /// Refuses a model that does not fit, and names the settings that would make it.
    pub fn check(&self) -> Result<(), PlanError> {
        self.plans.iter().try_for_each(PlanSummary::check)
    }

    /// Those of the first rank.
    pub fn decisions(&self) -> &[Decision] {
        &self.plans[0].decisions
    }

    /// That of the first rank.
    pub fn footprint(&self) -> Footprint {
        self.plans[0].footprint
    }

    /// The full-attention pages of the KV cache.
    pub fn pages(&self) -> usize {
        PlanSummary::common_pages(&self.plans)
    }

    /// The shares that this machine would hold.
    pub fn local_shares(&self) -> impl Iterator<Item = Share> + use<> {
        Share::all(self.plans.len()).take(self.local_ranks)
    }
}

impl fmt::Display for Fit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sums: Vec<&str> = self.plans.iter().map(|plan| plan.sums.as_str()).collect();
        out.write_str(&sums.join("\n\n"))
    }
}

/// Writes the kernel-ready files that a load would need, on every machine that would hold a part of the model.
pub fn pack_ahead(checkpoint: &Checkpoint, options: &Options, freed: &[Holding]) -> Result<(), LoadError> {
    let options = Choice::recall(checkpoint, options).applied_to(options);
    let load = serving(checkpoint, &options);
    if options.parallel.is_split() { Survey::take(load, freed)?.pack() } else { Ok(load.pack()?) }
}

fn serving<'a>(checkpoint: &'a Checkpoint, options: &'a Options) -> Load<'a> {
    Load { source: Source::Checkpoint(checkpoint), purpose: Purpose::Serving, options }
}
