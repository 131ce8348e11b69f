//! A plan among those of other processes: it allows for their [claims](crate::claims), and makes its own.

use gptoss_kernels::Decision;

use super::{MemoryPlan, PlanError};
use crate::backend::{Backend, Memory, Setup};
use crate::claims::{Claim, OtherClaims};
use crate::options::{Options, Placement};
use crate::packed;

impl MemoryPlan {
    /// Makes a plan with `plan_within`, and claims its memory for `model` if it fits.
    ///
    /// The claim is `None` for a plan that does not fit, and on a system that refuses its socket.
    pub(crate) fn claimed(
        model: &str,
        options: &Options,
        plan_within: impl Fn(Backend, Memory, Vec<Decision>) -> Result<Self, PlanError>,
    ) -> Result<(Self, Option<Claim>), PlanError> {
        let mut decisions = Vec::new();
        let backend = Backend::choose(options, &mut decisions)?;
        loop {
            let others = OtherClaims::of(backend.pool());
            let memory = backend.memory(others.unseen())?;
            let plan = plan_within(backend.clone(), memory, decisions.clone())?.beside(&others);
            if plan.check().is_err() {
                return Ok((plan, None));
            }
            match others.claim_beside(plan.total_bytes(), model) {
                Ok(Some(claim)) => return Ok((plan, Some(claim))),
                Ok(None) => {
                    tracing::debug!("another gptoss process planned at the same time; planning again")
                }
                Err(error) => {
                    tracing::warn!(
                        "cannot show this plan to other gptoss processes: {error}; give each a memory.limit"
                    );
                    return Ok((plan, None));
                }
            }
        }
    }

    /// Keeps the claims that the plan has allowed for, to name them.
    pub(super) fn beside(self, others: &OtherClaims) -> Self {
        Self { others: others.iter().cloned().collect(), ..self }
    }

    /// Names the other processes, if it is the machine that lacks room for `total` bytes.
    pub(super) fn cure_in_another_process(&self, total: u64) -> Option<String> {
        if self.others.is_empty() || total <= self.available.saturating_sub(self.reserve) {
            return None;
        }
        let processes: Vec<_> = self.others.iter().map(|other| other.process().to_string()).collect();
        Some(format!("stop gptoss process {} or lower its cache.tokens", processes.join(" or ")))
    }

    /// The part of the plan that a GPU's driver holds once the model is loaded. The system subtracts it from the
    /// available memory, but does not show it among the process's own.
    pub(crate) fn device_bytes(&self, setup: &Setup) -> u64 {
        let (Backend::Cuda(cuda), Setup::Gpu { placement, .. }) = (&self.backend, setup) else { return 0 };
        if self.backend.is_discrete() {
            return self.total_bytes();
        }
        let weights = match placement {
            Placement::Copied => packed::bytes_before_embedding(&self.shape, self.dense, self.share),
            Placement::Mapped => 0,
        };
        weights + self.cache_bytes() + cuda.working_bytes(&self.shape, self.share, self.capacity)
    }
}
