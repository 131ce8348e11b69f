//! Takes the ranks through a load together: their plans, their weights and self-tests, and NCCL's connections.

use std::time::Duration;

use gptoss_kernels::{DeviceError, Share};

use super::messages::{Answer, Job, Order, Planned};
use super::ranks::{Ranks, expect_each, out_of_turn};
use super::{GroupDevice, agreement, report};
use crate::options::{DeviceKind, Options, ParallelOptions, SpeculationOptions};
use crate::plan::{Holding, PlanError, PlanSummary};
use crate::progress::LoadStage;
use crate::source::{Load, LoadError, Opened, Purpose, Source};

/// NCCL can take a minute to set eight GPUs up. It waits for ever for a rank that it cannot reach.
const TIME_TO_CONNECT: Duration = Duration::from_secs(120);

/// Ranks that have each made a plan, and have taken no memory yet.
pub struct Survey {
    ranks: Ranks,
    planned: Vec<Planned>,
}

impl Survey {
    /// `freed` is the memory that another model will have given back.
    pub fn take(load: Load<'_>, freed: &[Holding]) -> Result<Self, LoadError> {
        let Load { source, purpose, options } = load;
        if options.device == Some(DeviceKind::Cpu) {
            let problem = "only GPUs can share a model, and device.kind is cpu; take out that setting, or \
                parallel.gpus and parallel.workers";
            return Err(PlanError::Setting(problem.into()).into());
        }
        let (checkpoint, random) = match source {
            Source::Checkpoint(checkpoint) => (Some(checkpoint.folder()), None),
            Source::Random { shape, context } => (None, Some((shape.clone(), context))),
        };
        let ranks = Ranks::start(options, checkpoint)?;
        if options.gpu.deterministic && purpose == Purpose::Serving && ranks.len() > 2 {
            let problem = "with more than two GPUs, NCCL adds in an order that depends on the batch; turn \
                kernels.deterministic off, or use two";
            return Err(PlanError::Setting(problem.into()).into());
        }

        let mut digest = None;
        if checkpoint.is_some() && !options.parallel.workers.is_empty() {
            digest = expect_each!(ranks.ask(&Order::Digest, None)?, Answer::Digest(digest) => digest)
                .into_iter()
                .next();
        }
        for share in Share::all(ranks.len()) {
            let options = options_of(share, load);
            let freed = freed.to_vec();
            let job = Job { options, purpose, random: random.clone(), digest: digest.clone(), freed };
            ranks.send(share.rank..share.rank + 1, &Order::Plan(Box::new(job)))?;
        }
        let planned = expect_each!(ranks.answers(ranks.len(), None)?, Answer::Planned(planned) => *planned);
        agreement::check_machines(&ranks.names(), &planned)?;
        Ok(Self { ranks, planned })
    }

    /// Each rank's plan, under its name.
    pub fn plans(&self) -> Vec<PlanSummary> {
        let named = |(rank, name): (&Planned, &str)| {
            rank.plan.clone().headed(&format!("{name}, GPU {}", rank.gpu.index))
        };
        self.planned.iter().zip(self.ranks.names()).map(named).collect()
    }

    /// Has each rank pack its share, if that is not there yet.
    pub fn pack(&self) -> Result<(), LoadError> {
        self.ranks.ask(&Order::Pack, None).map(drop)
    }
}

/// Only the first rank runs the draft model, and has the requests beside it in its machine's memory.
fn options_of(share: Share, load: Load<'_>) -> Options {
    let mut options = Options { share, ..load.options.clone() };
    if !share.is_first() {
        options.gpu.run_ahead &= !matches!(options.speculation.draft_folder(), Ok(Some(_)));
        options.speculation = SpeculationOptions::default();
        if load.purpose == Purpose::Serving {
            options.request_memory = Some(0);
        }
    }
    options
}

/// Gives the group as one device, described as its first rank is.
pub fn form(load: Load<'_>) -> Result<(GroupDevice, Opened), LoadError> {
    let survey = Survey::take(load, &[])?;
    let plans = survey.plans();
    plans.iter().try_for_each(PlanSummary::check)?;
    let Survey { ranks, planned } = survey;

    let pages = PlanSummary::common_pages(&plans);
    let answers = ranks.ask(&Order::Open { pages }, None)?;
    let (opened, ids): (Vec<Opened>, Vec<_>) =
        expect_each!(answers, Answer::Opened(opened, id) => (*opened, id)).into_iter().unzip();
    agreement::check_kernels(&ranks.names(), &opened)?;

    load.options.progress.report(LoadStage::ConnectingRanks);
    let join = Order::Join(ids[0].ok_or_else(out_of_turn)?);
    let answers = ranks
        .ask(&join, Some(ranks.timeout + TIME_TO_CONNECT))
        .map_err(|error| as_failure_to_connect(error, &load.options.parallel))?;
    let joined = expect_each!(answers, Answer::Joined(joined) => joined);

    let decisions = report::of_group(&load.options.parallel, &ranks.names(), &planned, &opened, &joined);
    let page_facts = opened.iter().flat_map(|rank| rank.page_facts.clone()).collect();
    let holdings = opened.iter().flat_map(|rank| rank.holdings.clone()).collect();
    let mut first = opened.into_iter().next().ok_or_else(out_of_turn)?;
    first.decisions.extend(decisions);
    let runs_ahead = joined.iter().all(|rank| rank.can_run_ahead);
    let device = GroupDevice::new(ranks, load.source.shape().clone(), first.capacity, runs_ahead);
    Ok((device, Opened { holdings, page_facts, ..first }))
}

/// Whichever rank reports it, a failure to connect is most often the network's, and may pass.
fn as_failure_to_connect(error: LoadError, parallel: &ParallelOptions) -> LoadError {
    let LoadError::Device(error) = error else { return error };
    let cure = match parallel.workers.is_empty() {
        true => "NCCL_DEBUG=INFO shows NCCL's own log",
        false => "let the firewall pass every port on the interface that joins the machines",
    };
    DeviceError::RankLost(format!("the ranks could not connect: {error}; {cure}")).into()
}
