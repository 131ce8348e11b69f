//! A model that is loaded on its device and ready for an engine.

use std::sync::Arc;

use gptoss_kernels::{Capacity, Decision, Device, Shape, Share, WeightDtype};

use crate::backend::{Chunks, Setup};
use crate::checkpoint::{Checkpoint, Config};
use crate::claims::Claim;
use crate::comparison::{ComparisonError, compare};
use crate::dense_choice::{Choice, WITHOUT_VERDICT};
use crate::disk_cache::Fingerprint;
use crate::draft_sources::Proposers;
use crate::fit::Fit;
use crate::group::{self, GroupHealth};
use crate::options::{Options, Policy};
use crate::packed::{self, Auditable, PackError, Seal};
use crate::plan::{DEFAULT_REQUEST_BYTES, Holding, PlanError};
use crate::record::Record;
use crate::source::{Load, LoadError, Local, Opened, Purpose, Source};
use crate::stats::Footprint;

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
    pub holdings: Vec<Holding>,
    /// It tells whether the files of the weights are damaged, or another program has written to them.
    pub copy: Arc<dyn Auditable>,
    /// `None` for a device that was opened elsewhere.
    pub setup: Option<Setup>,
    /// Where the verdict on the known answers is kept. `None` for weights that come from no checkpoint.
    pub known_answers: Option<Record>,
    /// What its pages are filed under in the disk cache. `None` for weights that come from no checkpoint.
    pub fingerprint: Option<Fingerprint>,
    /// Set for a model that is split over several GPUs.
    pub group: Option<GroupHealth>,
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
        let known_answers = Some(known_answers_record(checkpoint, choice.dense, options));
        Ok(Self { known_answers, ..Self::of(Source::Checkpoint(checkpoint), choice, options)? })
    }

    /// Random weights of `config`'s shapes.
    pub fn random(config: &Config, options: &Options) -> Result<Self, LoadError> {
        let source = Source::Random { shape: &config.shape, context: config.context };
        Self::of(source, Choice::for_random_weights(options), options)
    }

    fn of(source: Source<'_>, choice: Choice, options: &Options) -> Result<Self, LoadError> {
        let load = Load { source, purpose: Purpose::Serving, options: &choice.applied_to(options) };
        if options.parallel.is_split() {
            choice.decision.log();
            let (device, mut opened) = group::form(load)?;
            opened.decisions.push(choice.decision);
            let group = Some(device.health());
            let copy = device.copies();
            return Ok(Self { group, copy, ..Self::on(Box::new(device), opened, load) });
        }
        let Local { device, opened, packed, claim } = load.in_this_process(&choice.decision)?;
        Ok(Self { copy: Arc::new(packed.seals), claim, ..Self::on(device, opened, load) })
    }

    fn on(device: Box<dyn Device>, opened: Opened, load: Load<'_>) -> Self {
        let Opened { capacity, chunks, footprint, holdings, decisions, setup, draft_model, page_facts } =
            opened;
        let fingerprint = match load.source {
            Source::Checkpoint(checkpoint) => Some(fingerprint(checkpoint, page_facts)),
            Source::Random { .. } => None,
        };
        Self {
            chunks,
            policy: load.options.policy,
            proposers: load.options.speculation.proposers(draft_model),
            decisions,
            footprint,
            holdings,
            setup: Some(setup),
            fingerprint,
            ..Self::with_device(device, load.source.shape().clone(), capacity)
        }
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
            holdings: Vec::new(),
            copy: Arc::new(Vec::<Seal>::new()),
            setup: None,
            known_answers: None,
            fingerprint: None,
            group: None,
            claim: None,
        }
    }
}

/// Measures int8 and int6 for `model.dense = auto`, and stores the verdict. An error is one that would also stop the
/// load. After any other, the choice is int8 with a warning.
fn measure_dense(checkpoint: &Checkpoint, options: &Options) -> Result<Choice, LoadError> {
    // A model that cannot be served is refused before the work.
    let fit = Fit::of(checkpoint, options)?;
    fit.check()?;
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
        let remove =
            |share: Share| packed::remove_dense(checkpoint, WITHOUT_VERDICT, share, &options.cache_folder);
        fit.local_shares().for_each(remove);
    }
    Ok(Choice::of(&verdict))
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
fn fingerprint(checkpoint: &Checkpoint, page_facts: Vec<String>) -> Fingerprint {
    let version = format!("gptoss {}, {}", env!("CARGO_PKG_VERSION"), packed::FORMAT);
    Fingerprint::of(&[vec![version, Record::key_of(checkpoint)], page_facts].concat())
}
