//! A plan in words and figures, which another process can be told.

use gptoss_kernels::Decision;
use serde::{Deserialize, Serialize};

use super::{MemoryPlan, PlanError};
use crate::stats::Footprint;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlanSummary {
    pub decisions: Vec<Decision>,
    pub footprint: Footprint,
    /// The full-attention pages of the KV cache.
    pub pages: usize,
    pub sums: String,
    /// Set if the plan does not fit.
    cure: Option<String>,
}

impl MemoryPlan {
    pub fn summary(&self) -> PlanSummary {
        PlanSummary {
            decisions: self.decisions.clone(),
            footprint: self.footprint(),
            pages: self.capacity.cache.full_pages,
            sums: self.to_string(),
            cure: self.cure(),
        }
    }
}

impl PlanSummary {
    /// The pages that every rank gets, which are those that fit the tightest.
    pub(crate) fn common_pages(plans: &[Self]) -> usize {
        plans.iter().map(|plan| plan.pages).min().unwrap_or(0)
    }

    /// Says whose plan it is, above its sums.
    pub(crate) fn headed(self, heading: &str) -> Self {
        Self { sums: format!("{heading}:\n{}", self.sums), ..self }
    }

    /// Refuses a plan that does not fit, and names the settings that would make it.
    pub fn check(&self) -> Result<(), PlanError> {
        match self.cure.clone() {
            Some(cure) => Err(PlanError::DoesNotFit { sums: self.sums.clone(), cure }),
            None => Ok(()),
        }
    }
}
