//! Checks a collective when it is called, and runs it when its turn comes in the stream.

use std::ops::Range;
use std::sync::Arc;

use super::streams::{Runner, Work};
use super::{Gpu, Stream};
use crate::error::{Code, Error, Result, ensure};
use crate::memory::{Backing, Kind};
use crate::nccl::call::{Call, Operation};
use crate::nccl::communicator::Communicator;
use crate::timing::NANOSECOND;

/// What NCCL reaches on a link of 200 Gb/s.
const LINK_GIGABITS_PER_SECOND: u64 = 190;

#[derive(Clone)]
pub struct Collective {
    pub communicator: Arc<Communicator>,
    pub call: Call,
    pub send: u64,
    pub receive: u64,
}

impl Collective {
    fn send_buffer(&self) -> Range<u64> {
        let len = if self.call.sends(self.communicator.rank) { self.call.send_bytes() } else { 0 };
        self.send..self.send.saturating_add(len)
    }

    fn receive_buffer(&self) -> Range<u64> {
        self.receive..self.receive.saturating_add(self.call.receive_bytes(self.communicator.ranks()))
    }

    /// The collective's buffer was valid when it was queued, and is not when it runs.
    fn late(&self, error: Error) -> Error {
        Code::IllegalAddress.because(format!("a queued {}: {}", self.call, error.cause))
    }
}

impl Gpu {
    pub(crate) fn collective(&mut self, mut collective: Collective, stream: Stream) -> Result {
        self.check_stream(stream)?;
        self.validate_buffers(&collective).map_err(|error| self.spoil(stream, error))?;
        collective.call.in_graph = self.capture_of(stream).is_some();
        collective.communicator.connect();
        self.submit(stream, Work::Collective(collective))
    }

    fn validate_buffers(&mut self, collective: &Collective) -> Result {
        let call = &collective.call;
        let send = collective.send_buffer();
        let receive = collective.receive_buffer();
        for (name, buffer) in [("send", &send), ("receive", &receive)] {
            if buffer.is_empty() {
                continue;
            }
            let named = |error: Error| error.code.because(format!("the {name} buffer: {}", error.cause));
            self.device_bytes(buffer).map_err(named)?;
            let is_aligned = buffer.start.is_multiple_of(call.data_type.size());
            ensure!(
                is_aligned,
                InvalidValue,
                "the {name} buffer is misaligned for {}",
                call.data_type.name()
            );
        }
        let overlap = send.start.max(receive.start)..send.end.min(receive.end);
        let is_in_place = send.start == receive.start + call.own_offset(collective.communicator.rank);
        ensure!(overlap.is_empty() || is_in_place, InvalidValue, "the buffers overlap, and are not in place");
        Ok(())
    }

    /// The allocation that holds the whole of a buffer, and the buffer's place in it.
    fn device_bytes(&mut self, buffer: &Range<u64>) -> Result<(&mut Backing, Range<usize>)> {
        let region = self.memory.holding(buffer.start, buffer.end - buffer.start)?;
        let range = region.index(buffer.start)..region.index(buffer.end);
        match &mut region.kind {
            Kind::Device(backing) => Ok((backing, range)),
            _ => Err(Code::InvalidValue.because(format!("{:#x} is not device memory", buffer.start))),
        }
    }

    /// Like NCCL, runs a communicator's collectives in the order of their calls, whatever their streams.
    pub(super) fn queue_collective(&mut self, stream: Stream, collective: Collective) {
        let communicator = Arc::clone(&collective.communicator);
        if let Some((other, position)) = communicator.last_queued().filter(|&(other, _)| other != stream) {
            self.push(stream, Work::Wait(other, position));
        }
        self.push(stream, Work::Collective(collective));
        communicator.note_queued((stream, self.queue(stream).submitted()));
    }

    /// Waits for the collectives that are queued on a communicator.
    pub(crate) fn flush_collectives(&mut self, communicator: &Communicator) -> Result {
        match communicator.last_queued() {
            Some((stream, position)) => self.drain(stream, position, Runner::Wait),
            None => self.check(),
        }
    }

    /// Only a host that waits is kept waiting for the peers. Other runners hear "not ready", and come back.
    pub(super) fn run_collective(
        &mut self,
        stream: Stream,
        collective: &Collective,
        runner: Runner,
    ) -> Result {
        let Collective { communicator, call, .. } = collective;
        if !communicator.has_entered() {
            communicator.enter(*call, self.read_part(collective)?);
        }
        if runner == Runner::Wait {
            communicator.wait();
        }
        let result =
            communicator.finish(call).map_err(|failure| Code::LaunchFailed.because(failure.cause))?;
        let mut result = result.ok_or_else(|| Code::NotReady.because("a collective waits for its peers"))?;
        if call.operation == Operation::AllReduce {
            self.launches.all_reduces += 1;
            if self.settings.nccl.corrupt.is_some_and(|first| self.launches.all_reduces >= first) {
                call.corrupt(&mut result);
            }
        }
        self.write_result(collective, &result)?;

        let latency = self.settings.nccl.microseconds * 1000 * NANOSECOND;
        let link_bits = 8 * call.link_bytes(communicator.ranks());
        let added = latency + link_bits * NANOSECOND / LINK_GIGABITS_PER_SECOND;
        let end = *self.time(stream) + added;
        *self.time(stream) = end;
        self.log.collective(call, added, end);
        Ok(())
    }

    fn read_part(&mut self, collective: &Collective) -> Result<Vec<u8>> {
        let buffer = collective.send_buffer();
        if buffer.is_empty() {
            return Ok(Vec::new());
        }
        let (backing, range) = self.device_bytes(&buffer).map_err(|error| collective.late(error))?;
        if let Some(run) = backing.unwritten(range.clone()).first() {
            let cause = format!("{}: nothing wrote byte {} of the send buffer", collective.call, run.start);
            return Err(Code::LaunchFailed.because(cause));
        }
        Ok(backing.data.bytes()[range].to_vec())
    }

    fn write_result(&mut self, collective: &Collective, result: &[u8]) -> Result {
        let buffer = collective.receive_buffer();
        if buffer.is_empty() {
            return Ok(());
        }
        let (backing, range) = self.device_bytes(&buffer).map_err(|error| collective.late(error))?;
        backing.data.bytes()[range.clone()].copy_from_slice(result);
        backing.mark_written(range);
        Ok(())
    }
}
