//! The sources of drafts for speculative decoding, and their settings. A draft is a guess at a coming token, and one
//! batch of the target model verifies several. The module `speculator` uses these parts in the main loop.

pub(crate) mod calibration;
mod drafts;
pub mod eagle;
pub(crate) mod ngram;

use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use drafts::{Drafts, Guess, ProposerState};
use gptoss_kernels::{Decision, Subject};
use serde::{Deserialize, Serialize};

/// The most drafts that one sequence has in a batch.
pub const MAX_DRAFTS: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    Off,
    Ngram,
    Eagle3,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpeculationOptions {
    /// `None` uses every proposer that there is.
    pub method: Option<Method>,
    /// The folder of a draft model.
    pub draft: Option<PathBuf>,
    /// A fixed number of drafts. `None` lets the controller choose.
    pub length: Option<usize>,
}

/// What a loaded model takes its drafts from. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct Proposers {
    /// Drafts come from n-gram matches, and from the tokens that a grammar forces.
    pub ngram: bool,
    /// The draft model that the device has loaded.
    pub draft_model: Option<DraftModelInfo>,
    /// A fixed number of drafts. `None` lets the controller choose.
    pub length: Option<usize>,
}

impl Proposers {
    pub fn any(&self) -> bool {
        self.ngram || self.draft_model.is_some()
    }
}

/// What the main loop has to know about a draft model.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DraftModelInfo {
    /// One of its aux hidden states comes after the target model's last layer, which must then compute every row.
    pub reads_last_layer: bool,
    /// For a model that makes all drafts in one pass, the token that stands for those not yet known.
    pub mask_token: Option<u32>,
    /// The target model's id for each of the draft model's own, if its vocabulary is reduced.
    pub target_ids: Option<Arc<[u32]>>,
}

impl DraftModelInfo {
    /// Whether it makes all drafts in one pass, as P-EAGLE does.
    pub fn is_parallel(&self) -> bool {
        self.mask_token.is_some()
    }
}

impl SpeculationOptions {
    /// The folder of the draft model to load, if one is to be used.
    pub fn draft_folder(&self) -> Result<Option<&PathBuf>, String> {
        match self.method {
            Some(Method::Off | Method::Ngram) => Ok(None),
            Some(Method::Eagle3) if self.draft.is_none() => Err(
                "speculation.method is eagle3, which needs a draft model; set speculation.draft to its folder or name"
                    .into(),
            ),
            Some(Method::Eagle3) | None => Ok(self.draft.as_ref()),
        }
    }

    pub(crate) fn proposers(&self, draft_model: Option<DraftModelInfo>) -> Proposers {
        let ngram = matches!(self.method, None | Some(Method::Ngram));
        Proposers { ngram, draft_model, length: self.length }
    }

    pub(crate) fn decision(&self) -> Decision {
        let has_draft = self.draft.is_some();
        let without_draft = if has_draft { "as set, so speculation.draft is not loaded" } else { "as set" };
        let (value, reason) = match self.method {
            None if has_draft => ("ngram and eagle3", "every proposer that there is"),
            None => ("ngram", "it needs no weights, and speculation.draft names no draft model"),
            Some(Method::Eagle3) => ("eagle3", "as set"),
            Some(Method::Ngram) => ("ngram", without_draft),
            Some(Method::Off) => ("off", without_draft),
        };
        Decision::new(Subject::SpeculationMethod, value, reason)
    }
}
