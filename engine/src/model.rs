//! A model that is loaded on its device and ready for an engine.

use gptoss_kernels::{Capacity, Decision, Device, DeviceError, Shape, WeightDtype};

use crate::backend::{Backend, Chunks, Setup};
use crate::checkpoint::{Checkpoint, Config};
use crate::claims::Claim;
use crate::comparison::{ComparisonError, compare};
use crate::dense_choice::{Choice, WITHOUT_VERDICT};
use crate::disk_cache::Fingerprint;
use crate::draft_sources::Proposers;
use crate::options::{Options, Placement, Policy};
use crate::packed::{self, PackError, Packed, Seal};
use crate::plan::{DEFAULT_REQUEST_BYTES, MemoryPlan, PlanError};
use crate::progress::LoadStage;
use crate::random;
use crate::record::Record;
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

pub struct Model {
    pub device: Box<dyn Device>,
    pub shape: Shape,
    pub capacity: Capacity,
    /// The chunks of prefill unless the policy sets one.
    pub chunks: Chunks,
    pub policy: Policy,
    pub proposers: Proposers,
    /// The load report.
    pub decisions: Vec<Decision>,
    pub footprint: Footprint,
    /// They tell whether another program has written to the files of the weights.
    pub seals: Vec<Seal>,
    /// `None` for a device that was opened elsewhere.
    pub setup: Option<Setup>,
    /// Where the verdict on the known answers is kept. `None` for weights that come from no checkpoint.
    pub known_answers: Option<Record>,
    /// What its pages are filed under in the disk cache. `None` for weights that come from no checkpoint.
    pub fingerprint: Option<Fingerprint>,
    /// Keeps other processes from planning this model's memory. It comes last, to be dropped after the device.
    pub claim: Option<Claim>,
}

impl Model {
    pub fn load(checkpoint: &Checkpoint, options: &Options) -> Result<Self, LoadError> {
        let mut choice = Choice::recall(checkpoint, options);
        if !choice.is_settled {
            choice.decision.log();
            choice = measure_dense(checkpoint, options)?;
        }
        let options = &choice.applied_to(options);
        let (plan, claim) =
            MemoryPlan::claimed(&checkpoint.name(), options, |backend, memory, decisions| {
                MemoryPlan::within(
                    checkpoint.shape(),
                    checkpoint.context(),
                    options,
                    backend,
                    memory,
                    decisions,
                )
            })?;
        let plan = plan.with_decision(choice.decision);
        announce(&plan)?;
        let packed = packed::open(checkpoint, plan.dense, &options.cache_folder, &options.progress)?;
        let known_answers = Some(known_answers_record(checkpoint, plan.dense, options));
        let model = Self::open(&plan, claim, packed, options)?;
        let fingerprint =
            model.setup.as_ref().map(|setup| fingerprint(checkpoint, &plan, setup, &model.seals));
        Ok(Self { known_answers, fingerprint, ..model })
    }

    /// Random weights of `config`'s shapes, which are made in memory once the plan is known to fit.
    pub fn random(config: &Config, options: &Options) -> Result<Self, LoadError> {
        let Choice { dense, decision, .. } = Choice::for_random_weights(options);
        let is_copied = |backend: &Backend| {
            matches!(backend, Backend::Cuda(_)) && options.gpu.placement != Some(Placement::Mapped)
        };
        let (plan, claim) =
            MemoryPlan::claimed("random weights", options, |backend, mut memory, decisions| {
                if is_copied(&backend) && !backend.is_discrete() {
                    memory.available =
                        memory.available.saturating_sub(random::template_bytes(&config.shape, dense));
                }
                MemoryPlan::within(&config.shape, config.context, options, backend, memory, decisions)
            })?;
        let plan = plan.with_decision(decision);
        announce(&plan)?;
        options.progress.report(LoadStage::MakingRandomWeights);
        let layers = if is_copied(&plan.backend) { random::Layers::Shared } else { random::Layers::Distinct };
        let weights = random::make(&config.shape, dense, layers)?;
        Self::open(&plan, claim, Packed::in_memory(weights), options)
    }

    fn open(
        plan: &MemoryPlan,
        claim: Option<Claim>,
        packed: Packed,
        options: &Options,
    ) -> Result<Self, LoadError> {
        let draft = plan
            .draft_model
            .as_ref()
            .map(|draft| draft.weights(&packed.weights, &packed.lm_head_scales(), plan.dense));
        let draft = draft.transpose().map_err(PlanError::Draft)?;
        options.progress.report(LoadStage::ReadingWeights { size: Size(plan.footprint().weights) });
        let mut decisions = plan.decisions().to_vec();
        let (device, setup) = plan.backend.open(&packed, draft, plan.capacity, options, &mut decisions)?;
        if let Some(claim) = &claim {
            claim.set_loaded(plan.device_bytes(&setup));
        }
        Ok(Self {
            device,
            claim,
            setup: Some(setup),
            known_answers: None,
            fingerprint: None,
            shape: packed.weights.shape.clone(),
            capacity: plan.capacity,
            chunks: plan.chunks,
            footprint: plan.footprint(),
            policy: options.policy,
            proposers: options.speculation.proposers(plan.draft_model.as_ref().map(|draft| draft.info())),
            decisions,
            seals: packed.seals,
        })
    }

    /// Wraps a device that is already open, with chunks as large as it can take and no drafts.
    pub fn with_device(device: Box<dyn Device>, shape: Shape, capacity: Capacity) -> Self {
        let chunk = capacity.tokens.saturating_sub(capacity.spans).max(1);
        let chunks = Chunks { alone: chunk, shared: chunk };
        Self {
            device,
            shape,
            capacity,
            chunks,
            policy: Policy { running: capacity.spans, ..Policy::default() },
            proposers: Proposers::default(),
            decisions: Vec::new(),
            footprint: Footprint { requests: DEFAULT_REQUEST_BYTES, ..Footprint::default() },
            seals: Vec::new(),
            setup: None,
            known_answers: None,
            fingerprint: None,
            claim: None,
        }
    }
}

/// Measures int8 and int6 for `model.dense = auto`, and stores the verdict. An error is one that would also stop the
/// load. After any other, the choice is int8 with a warning.
fn measure_dense(checkpoint: &Checkpoint, options: &Options) -> Result<Choice, LoadError> {
    // A model that cannot be served is refused before the work.
    MemoryPlan::new(checkpoint, options)?.check()?;
    let comparison = match compare(checkpoint, options, &[WeightDtype::Int8, WeightDtype::Int6]) {
        Ok(comparison) => comparison,
        Err(ComparisonError::Pack(error)) if !matches!(error, PackError::Memory(_)) => {
            return Err(error.into());
        }
        Err(ComparisonError::Open(error)) => return Err(error.into()),
        Err(ComparisonError::MemoryPlan(PlanError::DoesNotFit { .. })) => {
            return Ok(Choice::unmeasured("there is no room for the bf16 weights beside the model"));
        }
        Err(obstacle) => return Ok(Choice::unmeasured(obstacle)),
    };
    let verdict = comparison.verdict().expect("both dtypes were measured");
    if let Err(error) = verdict.store(checkpoint, options) {
        tracing::warn!("cannot keep the verdict on model.dense, so the next start measures again: {error}");
    } else if verdict.dense() != WITHOUT_VERDICT {
        packed::remove_dense(checkpoint, WITHOUT_VERDICT, &options.cache_folder);
    }
    Ok(Choice::of(&verdict))
}

/// Logs the plan, and refuses one that does not fit.
fn announce(plan: &MemoryPlan) -> Result<(), PlanError> {
    for decision in plan.decisions() {
        decision.log();
    }
    plan.check()?;
    for line in plan.to_string().lines() {
        tracing::info!("memory:{line}");
    }
    Ok(())
}

/// The verdict on the known answers lies beside the kernel-ready weights, and holds until anything changes that it depends on.
fn known_answers_record(checkpoint: &Checkpoint, dense: WeightDtype, options: &Options) -> Record {
    let key = vec![
        format!("gptoss {}", env!("CARGO_PKG_VERSION")),
        Record::key_of(checkpoint),
        format!("dense {}, cache {:?}", dense.name(), options.kv_dtype),
    ];
    Record {
        path: packed::folder(&options.cache_folder, checkpoint.folder()).join(packed::KNOWN_ANSWERS_VERDICT),
        key,
    }
}

/// All that changes the values or the layout of a page of the KV cache.
fn fingerprint(checkpoint: &Checkpoint, plan: &MemoryPlan, setup: &Setup, seals: &[Seal]) -> Fingerprint {
    let mut facts = vec![
        format!("gptoss {}, {}", env!("CARGO_PKG_VERSION"), packed::FORMAT),
        Record::key_of(checkpoint),
        format!("dense {}, cache {:?}", plan.dense.name(), plan.capacity.cache.dtype),
        setup.arithmetic(),
    ];
    // Two checkpoints can have the same sizes and dates, and a copy that was packed again may have been damaged.
    facts.extend(seals.iter().map(Seal::fingerprint));
    facts.extend(plan.draft_model.as_ref().map(|draft| draft.fingerprint()));
    Fingerprint::of(&facts)
}
