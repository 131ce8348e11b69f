//! A rank that has loaded its share, and carries out the leader's calls on its GPU.

use std::thread;

use gptoss_kernels::cuda::{CudaDevice, LinkSpeed, UniqueId};
use gptoss_kernels::{Device, DeviceError, Inspect, NonFinite, ReplaceDense, Sample, Span};
use serde_bytes::ByteBuf;

use super::Leader;
use crate::group::messages::{Answer, Call, Fault, OwnedSpan, Report, Sampled};
use crate::packed::{Auditable, Packed, yield_to_all_other_work};
use crate::source::{Load, Source};

pub struct Member<'a> {
    device: CudaDevice,
    packed: Packed,
    load: Load<'a>,
}

fn batch_of(spans: &[OwnedSpan]) -> Vec<Span<'_>> {
    spans.iter().map(OwnedSpan::as_span).collect()
}

impl<'a> Member<'a> {
    pub fn new(device: CudaDevice, packed: Packed, load: Load<'a>) -> Self {
        Self { device, packed, load }
    }

    /// Starts to check the share's files against their digests, for `leader`.
    pub fn start_audit(&self, leader: Leader) -> Result<(), Fault> {
        let seals = self.packed.seals.clone();
        let audit = move || {
            yield_to_all_other_work();
            leader.send(&Report::Audited(seals.find_damage(&|| true)));
        };
        let started = thread::Builder::new().name("audit".into()).spawn(audit);
        started.map(drop).map_err(|error| Fault::Other(format!("cannot start a thread: {error}")))
    }

    /// Gives the link's speed, and whether the device can run ahead.
    pub fn join(&mut self, id: UniqueId) -> Result<(LinkSpeed, bool), Fault> {
        match self.device.join(id, self.load.source.shape(), self.load.options.share) {
            Ok(speed) => Ok((speed, self.device.can_run_ahead())),
            // The collectives have given wrong values. No retry mends that, and NCCL's settings may.
            Err(DeviceError::Refused(problem)) => Err(Fault::Setting(problem)),
            Err(error) => Err(error.into()),
        }
    }

    /// Gives the answer, if the call has one.
    pub fn carry_out(&mut self, call: Call) -> Result<Option<Answer>, Fault> {
        let answer = self.dispatch(call)?;
        if answer.is_some() {
            // No result may come from a broken link, or from weights that another program has written to.
            self.device.check_links()?;
            self.packed.seals.check_seals()?;
        }
        Ok(answer)
    }

    fn dispatch(&mut self, call: Call) -> Result<Option<Answer>, Fault> {
        let device = &mut self.device;
        match call {
            Call::Forward { spans, pending: None } => device.forward(&batch_of(&spans))?,
            Call::Forward { spans, pending: Some(pending) } => {
                device.forward_ahead(&batch_of(&spans), &pending)?
            }
            Call::Sample { rounds } => {
                device.sample_rounds(&rounds.iter().map(Vec::as_slice).collect::<Vec<_>>())?
            }
            Call::Draft { spans, states } => device.draft(&batch_of(&spans), states.as_states())?,
            Call::CopyPage { pool, from, to } => device.copy_page(pool, from, to)?,
            Call::WritePage { pool, page, contents } => device.write_page(pool, page, &contents)?,
            Call::Profile(true) => device.profiler().start(),
            Call::Profile(false) => drop(device.profiler().stop()),
            waiting => return self.wait_for(waiting).map(Some),
        }
        Ok(None)
    }

    fn wait_for(&mut self, call: Call) -> Result<Answer, Fault> {
        let Load { source, options, .. } = self.load;
        let device = &mut self.device;
        Ok(match (call, source) {
            (Call::Collect, _) => {
                let samples = device.collect()?;
                self.sampled(samples)
            }
            (Call::SampleDrafts(requests), _) => {
                let samples = device.sample_drafts(&requests)?;
                self.sampled(samples)
            }
            (Call::ReadPage { pool, page }, _) => Answer::Page(ByteBuf::from(device.read_page(pool, page)?)),
            (Call::MeasureBandwidth, _) => Answer::Bandwidth(device.measure_bandwidth()?),
            (Call::Logits(outputs), _) if options.share.is_first() => Answer::Logits(device.logits(outputs)?),
            (Call::Logits(_), _) => Answer::Logits(Vec::new()),
            (Call::ReplaceDense(dense), Source::Checkpoint(checkpoint)) => {
                device.replace_dense(self.packed.with_dense(checkpoint, dense, &options.progress)?)?;
                Answer::Done
            }
            _ => return Err(DeviceError::Internal("a rank cannot answer that call".into()).into()),
        })
    }

    fn sampled(&self, samples: Vec<Result<Sample, NonFinite>>) -> Answer {
        let device = &self.device;
        let profile = device.profiler().take();
        Answer::Sampled(Sampled {
            samples,
            bytes_read: device.bytes_read(),
            experts_read: device.experts_read(),
            profile,
        })
    }
}
