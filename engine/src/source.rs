//! What a load reads and what it is for, and the steps that it takes in any process: the daemon's, or a rank's.

use gptoss_kernels::{Capacity, Decision, DeviceError, DraftWeights, ReplaceDense, Shape, WeightDtype};
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, Chunks, Memory, Setup};
use crate::checkpoint::Checkpoint;
use crate::claims::Claim;
use crate::dense_choice::WITHOUT_VERDICT;
use crate::draft_sources::DraftModelInfo;
use crate::options::{Options, Placement};
use crate::packed::{self, PackError, Packed, Seal};
use crate::plan::{Holding, MemoryPlan, PlanError};
use crate::progress::LoadStage;
use crate::random;
use crate::stats::Footprint;
use crate::units::Size;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    MemoryPlan(#[from] PlanError),
    #[error(transparent)]
    Pack(#[from] PackError),
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// Where the weights come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Checkpoint(&'a Checkpoint),
    /// They are made in memory, once the plan is known to fit.
    Random {
        shape: &'a Shape,
        context: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Serving,
    /// The dense weights take turns in several dtypes.
    Comparing,
}

/// One load of a model, or of the share of it that `options` name.
#[derive(Clone, Copy)]
pub struct Load<'a> {
    pub source: Source<'a>,
    pub purpose: Purpose,
    /// Their `dense` has been settled.
    pub options: &'a Options,
}

/// What the engine must know of a device that has been opened.
#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub capacity: Capacity,
    pub chunks: Chunks,
    pub footprint: Footprint,
    /// One for each rank.
    pub holdings: Vec<Holding>,
    pub decisions: Vec<Decision>,
    pub setup: Setup,
    pub draft_model: Option<DraftModelInfo>,
    /// All about the device and its files that changes the values or the layout of a page of the KV cache.
    pub page_facts: Vec<String>,
}

/// A device that has been opened in this process.
pub struct Local<Device> {
    pub device: Device,
    pub opened: Opened,
    pub packed: Packed,
    /// It comes last, to be dropped after the device.
    pub claim: Option<Claim>,
}

impl<'a> Source<'a> {
    pub fn shape(self) -> &'a Shape {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.shape(),
            Self::Random { shape, .. } => shape,
        }
    }

    fn name(self) -> String {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.name(),
            Self::Random { .. } => "random weights".into(),
        }
    }
}

impl Load<'_> {
    fn dense(self) -> WeightDtype {
        self.options.dense.unwrap_or(WITHOUT_VERDICT)
    }

    /// Whether the device gives each layer's random weights a copy of their own.
    fn copies_random_weights(self, backend: &Backend) -> bool {
        matches!(backend, Backend::Cuda(_)) && self.options.gpu.placement != Some(Placement::Mapped)
    }

    pub fn plan_within(
        self,
        backend: Backend,
        mut memory: Memory,
        decisions: Vec<Decision>,
    ) -> Result<MemoryPlan, PlanError> {
        let context = match self.source {
            Source::Checkpoint(checkpoint) => checkpoint.context(),
            Source::Random { shape, context } => {
                if self.copies_random_weights(&backend) && !backend.is_discrete() {
                    let templates = random::template_bytes(shape, self.dense(), self.options.share);
                    memory.available = memory.available.saturating_sub(templates);
                }
                context
            }
        };
        let plan =
            MemoryPlan::within(self.source.shape(), context, self.options, backend, memory, decisions)?;
        Ok(if self.purpose == Purpose::Comparing { plan.for_comparing() } else { plan })
    }

    /// Plans the memory, has `amend` change the plan, and claims it. A plan that does not fit is refused.
    pub fn claim(
        self,
        amend: impl Fn(MemoryPlan) -> MemoryPlan,
    ) -> Result<(MemoryPlan, Option<Claim>), PlanError> {
        let (plan, claim) =
            MemoryPlan::claimed(&self.source.name(), self.options, |backend, memory, decisions| {
                self.plan_within(backend, memory, decisions).map(&amend)
            })?;
        let is_logged = self.purpose == Purpose::Serving;
        if is_logged {
            plan.decisions().iter().for_each(Decision::log);
        }
        plan.check()?;
        if is_logged {
            plan.to_string().lines().for_each(|line| tracing::info!("memory:{line}"));
        }
        Ok((plan, claim))
    }

    /// Maps the kernel-ready weights, and packs them first if it must. Random weights are made.
    fn weights(self, backend: &Backend) -> Result<Packed, LoadError> {
        let Options { share, cache_folder, progress, .. } = self.options;
        match self.source {
            Source::Checkpoint(checkpoint) => {
                Ok(packed::open(checkpoint, self.dense(), *share, cache_folder, progress)?)
            }
            Source::Random { shape, .. } => {
                progress.report(LoadStage::MakingRandomWeights);
                let is_copied = self.copies_random_weights(backend);
                let layers = if is_copied { random::Layers::Shared } else { random::Layers::Distinct };
                Ok(Packed::in_memory(random::make(shape, self.dense(), *share, layers)?, *share))
            }
        }
    }

    /// Writes the kernel-ready files, if they are not there yet.
    pub fn pack(self) -> Result<(), PackError> {
        let Source::Checkpoint(checkpoint) = self.source else { return Ok(()) };
        let Options { share, cache_folder, progress, .. } = self.options;
        packed::open(checkpoint, self.dense(), *share, cache_folder, progress).map(drop)
    }

    /// Carries `plan` out. `open_device` gets the weights, those of the draft model, and the decisions to add to.
    pub fn open<Device>(
        self,
        plan: &MemoryPlan,
        claim: Option<Claim>,
        open_device: impl FnOnce(
            &Packed,
            Option<DraftWeights>,
            &mut Vec<Decision>,
        ) -> Result<(Device, Setup), DeviceError>,
    ) -> Result<Local<Device>, LoadError> {
        let packed = self.weights(&plan.backend)?;
        let draft_model = plan.draft_model.as_ref();
        let draft =
            draft_model.map(|draft| draft.weights(&packed.weights, &packed.lm_head_scales(), plan.dense));
        let draft = draft.transpose().map_err(PlanError::Draft)?;
        self.options.progress.report(LoadStage::ReadingWeights { size: Size(plan.footprint().weights) });
        let mut decisions = plan.decisions().to_vec();
        let (device, setup) = open_device(&packed, draft, &mut decisions)?;
        if let Some(claim) = &claim {
            claim.set_loaded(plan.device_bytes(&setup));
        }

        let mut page_facts = vec![
            format!("dense {}, cache {:?}", plan.dense.name(), plan.capacity.cache.dtype),
            setup.arithmetic(),
        ];
        // Two checkpoints can have the same sizes and dates, and a copy that was packed again may have been damaged.
        page_facts.extend(packed.seals.iter().map(Seal::fingerprint));
        page_facts.extend(draft_model.map(|draft| draft.fingerprint()));
        let opened = Opened {
            capacity: plan.capacity,
            chunks: plan.chunks,
            footprint: plan.footprint(),
            holdings: vec![plan.holding()],
            decisions,
            setup,
            draft_model: draft_model.map(|draft| draft.info()),
            page_facts,
        };
        Ok(Local { device, opened, packed, claim })
    }

    /// Takes every step, on whichever device the options choose. `decision` joins those of the plan.
    pub fn in_this_process(self, decision: &Decision) -> Result<Local<Box<dyn ReplaceDense>>, LoadError> {
        let (plan, claim) = self.claim(|plan| plan.with_decision(decision.clone()))?;
        self.open(&plan, claim, |packed, draft, decisions| {
            plan.backend.open(packed, draft, plan.capacity, self.options, decisions)
        })
    }
}
