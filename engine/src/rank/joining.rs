//! A rank's part in a load, from its plan to its place in the group.

use std::convert::Infallible;
use std::fs;
use std::path::Path;

use gptoss_kernels::DeviceError;
use gptoss_kernels::cuda::{self, NcclVersion, UniqueId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::calls::Member;
use super::{Rank, out_of_turn};
use crate::backend::{Backend, CudaBackend};
use crate::checkpoint::{Checkpoint, CheckpointError};
use crate::group::messages::{Answer, Fault, Job, Joined, Order, Planned};
use crate::options::Options;
use crate::packed;
use crate::plan::{Holding, MemoryPlan};
use crate::progress::{LoadStage, Progress};
use crate::record::Record;
use crate::source::{Load, Local, Source};

pub fn join_and_serve(rank: &Rank) -> Result<Infallible, Fault> {
    let leader = &rank.leader;
    let progress = rank.progress.clone();
    let checkpoint = leader.post.checkpoint.as_deref().map(Checkpoint::open).transpose()?;
    let mut own_digest = None;
    let job = loop {
        match (rank.next_order()?, &checkpoint) {
            (Order::Digest, Some(checkpoint)) => {
                let digest = recall_or_digest(checkpoint, leader.post.cache_folder(), &progress)?;
                leader.answer(Answer::Digest(own_digest.insert(digest).clone()));
            }
            (Order::Plan(job), _) => break *job,
            _ => return out_of_turn(),
        }
    };

    let Job { options, purpose, random, digest, freed } = job;
    let source = match (&checkpoint, &random) {
        (Some(checkpoint), None) if own_digest != digest => return Err(other_checkpoint(checkpoint)),
        (Some(checkpoint), None) => Source::Checkpoint(checkpoint),
        (None, Some((shape, context))) => Source::Random { shape, context: *context },
        _ => return out_of_turn(),
    };
    let options = Options { progress, ..leader.post.laid_over(options) };
    let load = Load { source, purpose, options: &options };
    leader.answer(Answer::Planned(Box::new(plan(load, &freed)?)));

    let pages = loop {
        match rank.next_order()? {
            Order::Pack => leader.answer(load.pack().map(|()| Answer::Done)?),
            Order::Open { pages } => break pages,
            _ => return out_of_turn(),
        }
    };
    let (plan, claim) = load.claim(|plan| plan.with_pages(pages))?;
    let cuda = cuda_of(&plan)?;
    let Local { device, opened, packed, claim: _claim } =
        load.open(&plan, claim, |packed, draft, decisions| {
            cuda.open(packed, draft, plan.capacity, &options, decisions)
        })?;
    let mut member = Member::new(device, packed, load);
    let id = options.share.is_first().then(UniqueId::new).transpose()?;
    leader.answer(Answer::Opened(Box::new(opened), id));

    // An error from here on must not drop the device, which would wait for collectives that may never end.
    let Err(fault) = connect_and_serve(rank, &mut member);
    // The leader ends this process on hearing of the fault, so NCCL's warnings must go first.
    rank.nccl_log.catch_up();
    leader.give_up(fault)
}

fn connect_and_serve(rank: &Rank, member: &mut Member<'_>) -> Result<Infallible, Fault> {
    let Order::Join(id) = rank.next_order()? else { return out_of_turn() };
    let (speed, can_run_ahead) = member.join(id)?;
    rank.leader.answer(Answer::Joined(Joined { speed, transports: rank.nccl_log.catch_up(), can_run_ahead }));
    loop {
        match rank.next_order()? {
            Order::Call(call) => {
                member.carry_out(call)?.into_iter().for_each(|answer| rank.leader.answer(answer))
            }
            Order::Audit => member.start_audit(rank.leader())?,
            _ => return out_of_turn(),
        }
    }
}

fn plan(load: Load<'_>, freed: &[Holding]) -> Result<Planned, Fault> {
    let plan = MemoryPlan::unclaimed(load.options, freed, |backend, memory, decisions| {
        load.plan_within(backend, memory, decisions)
    })?;
    let gpu = cuda_of(&plan)?.gpu().clone();
    let kernels_digest =
        format!("{:x}", Sha256::digest(gpu.target().and_then(cuda::image).unwrap_or_default()));
    Ok(Planned { plan: plan.summary(), gpu, nccl: NcclVersion::installed()?, kernels_digest })
}

fn cuda_of(plan: &MemoryPlan) -> Result<&CudaBackend, DeviceError> {
    match &plan.backend {
        Backend::Cuda(cuda) => Ok(cuda),
        Backend::Cpu { .. } => Err(DeviceError::Internal("a rank has planned for a CPU".into())),
    }
}

fn other_checkpoint(checkpoint: &Checkpoint) -> Fault {
    Fault::Other(format!(
        "{} in {} is not the same checkpoint as the leader's; remove it with `gptoss rm`, and fetch or import it again",
        checkpoint.name(),
        checkpoint.folder().display()
    ))
}

#[derive(Serialize, Deserialize)]
struct Digested {
    digest: String,
}

/// The digest lies beside the kernel-ready weights, so a checkpoint is read for it only once.
fn recall_or_digest(
    checkpoint: &Checkpoint,
    cache_folder: &Path,
    progress: &Progress,
) -> Result<String, CheckpointError> {
    let folder = packed::folder(cache_folder, checkpoint.folder());
    let record = Record { path: folder.join("digest.json"), key: vec![Record::key_of(checkpoint)] };
    if let Ok(Some(Digested { digest })) = record.read() {
        return Ok(digest);
    }
    let found =
        Digested { digest: checkpoint.digest(|percent| progress.report(LoadStage::Digesting { percent }))? };
    if let Err(error) = fs::create_dir_all(folder).and_then(|()| record.write(&found)) {
        tracing::warn!(
            "cannot keep the checkpoint's digest in {:?}, so the next start reads it again: {error}",
            record.path
        );
    }
    Ok(found.digest)
}
