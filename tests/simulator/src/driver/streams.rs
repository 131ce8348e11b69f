//! Streams and events. Work runs as late as is legal: when the host waits for it, and no further.
//! Work also runs when another rank waits for one of its collectives.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};

use super::capture::Point;
use super::clock::StreamClock;
use super::collectives::Collective;
use super::copies::Transfer;
use super::launch::Launch;
use super::{Event, Gpu, Stream, fresh, stale};
use crate::error::{Code, Result, ensure};
use crate::machine::page::Footprint;
use crate::timing::{HOST_TURNAROUND, NANOSECOND, Picoseconds};

#[derive(Clone)]
pub enum Work {
    /// A kernel, and whether it is a graph's.
    Kernel(Arc<Launch>, bool),
    Transfer(Transfer),
    Collective(Collective),
    Free(u64),
    Record(Arc<OnceLock<u64>>),
    /// Until a stream has completed so many items.
    Wait(Stream, u64),
    /// The edge of a graph, which no launch overlaps.
    Boundary,
}

/// What makes a stream run.
#[derive(Clone, Copy, PartialEq)]
pub enum Runner {
    Wait,
    Query,
    /// Another rank has entered a collective. The host knows nothing of this run.
    Background,
}

#[derive(Default)]
pub struct Queue {
    /// Each item, and when the host submitted it.
    work: VecDeque<(Work, Picoseconds)>,
    completed: u64,
    non_blocking: bool,
    destroyed: bool,
    /// How far the stream has been asked whether it has come. The first asking is answered no.
    polled: u64,
    /// When the events and collectives that ran in the background ended, by position, until the host waits for them.
    unawaited: BTreeMap<u64, Picoseconds>,
    /// Whether the last work for the GPU that was submitted is a collective.
    pub ends_with_collective: bool,
    pub clock: StreamClock,
    /// The launches that a dependent launch could overlap.
    pub overlapping: Vec<Footprint>,
}

impl Queue {
    pub fn submitted(&self) -> u64 {
        self.completed + self.work.len() as u64
    }
}

#[derive(Clone)]
pub struct Marker {
    timed: bool,
    recorded: Option<Recorded>,
}

#[derive(Clone)]
enum Recorded {
    At(Stream, u64, Arc<OnceLock<u64>>),
    Captured(Point),
}

impl Stream {
    pub const LEGACY: Self = Self(0);

    /// `CU_STREAM_LEGACY` is another name for the null stream.
    pub(super) fn canonical(self) -> Self {
        if self.0 == 1 { Self::LEGACY } else { self }
    }
}

impl Gpu {
    pub(super) fn queue(&mut self, stream: Stream) -> &mut Queue {
        self.queues.entry(stream.canonical()).or_default()
    }

    pub(super) fn check_stream(&self, stream: Stream) -> Result {
        self.check()?;
        self.queues
            .get(&stream.canonical())
            .filter(|queue| !queue.destroyed)
            .map(drop)
            .ok_or_else(|| stale("stream"))
    }

    pub fn create_stream(&mut self, non_blocking: bool) -> Result<Stream> {
        self.check()?;
        let stream = Stream(fresh());
        self.queue(stream).non_blocking = non_blocking;
        Ok(stream)
    }

    pub fn destroy_stream(&mut self, stream: Stream) -> Result {
        self.forbid_on_capturing(stream, "destroying the stream")?;
        ensure!(stream.canonical() != Stream::LEGACY, InvalidHandle, "the legacy stream cannot be destroyed");
        self.queue(stream).destroyed = true;
        Ok(())
    }

    /// The streams whose earlier work this one waits for without being told to.
    pub(super) fn implicit_peers(&self, stream: Stream) -> Vec<Stream> {
        if stream.canonical() == Stream::LEGACY {
            let blocking =
                self.queues.iter().filter(|&(&other, queue)| other != Stream::LEGACY && !queue.non_blocking);
            blocking.map(|(&other, _)| other).collect()
        } else {
            self.queues
                .get(&stream)
                .filter(|queue| !queue.non_blocking)
                .map(|_| Stream::LEGACY)
                .into_iter()
                .collect()
        }
    }

    fn wait_for_peers(&mut self, stream: Stream) -> Result {
        for peer in self.implicit_peers(stream) {
            if self.capture_of(peer).is_some() {
                let cause = "the legacy stream was used while a blocking stream is being captured";
                return Err(self.spoil(peer, Code::CaptureImplicit.because(cause)));
            }
            if !self.queue(peer).work.is_empty() {
                let wait = Work::Wait(peer, self.queue(peer).submitted());
                self.push(stream, wait);
            }
        }
        Ok(())
    }

    pub(super) fn submit(&mut self, stream: Stream, mut work: Work) -> Result {
        self.check_stream(stream)?;
        if self.capture_of(stream).is_some() {
            return self.capture(stream, work);
        }
        self.wait_for_peers(stream)?;
        if let Work::Transfer(transfer) = &mut work {
            self.announce(transfer)?;
        }
        match work {
            Work::Collective(collective) => self.queue_collective(stream, collective),
            work => self.push(stream, work),
        }
        Ok(())
    }

    pub(super) fn push(&mut self, stream: Stream, work: Work) {
        let submitted = self.host_time;
        let queue = self.queue(stream);
        if !matches!(work, Work::Free(_) | Work::Record(_) | Work::Wait(..)) {
            queue.ends_with_collective = matches!(work, Work::Collective(_));
        }
        queue.work.push_back((work, submitted));
    }

    /// The end of all that the stream has run. No later launch overlaps that.
    pub(super) fn time(&mut self, stream: Stream) -> &mut Picoseconds {
        self.queues.entry(stream.canonical()).or_default().clock.settle(&self.settings, &self.log)
    }

    fn delay_until(&mut self, stream: Stream, earliest: Picoseconds) {
        let time = self.time(stream);
        *time = earliest.max(*time);
    }

    /// The cost model slows the simulator, so it runs only if the log or an event will show its times.
    pub(super) fn is_timed(&self) -> bool {
        self.log.is_on() || self.events.values().any(|marker| marker.timed && marker.recorded.is_some())
    }

    /// Runs a stream until it has completed so many items. A fault poisons the context.
    pub(super) fn drain(&mut self, stream: Stream, until: u64, runner: Runner) -> Result {
        self.check()?;
        let queue = self.queue(stream);
        let ended_in_background = queue.unawaited.remove(&until);
        queue.unawaited.retain(|&position, _| position > until);
        if queue.completed >= until && ended_in_background.is_none() {
            return Ok(());
        }
        let outcome = self.run(stream, until, runner);
        // Taking the time logs the launches that have run, which is wanted before a fault too.
        let now = *self.time(stream);
        outcome?;
        // The host's time must not depend on which thread happened to run the work.
        let end = ended_in_background.unwrap_or(now);
        self.host_time = self.host_time.max(end) + HOST_TURNAROUND;
        Ok(())
    }

    /// Runs a stream for a peer's sake. That is no call of the host's, so it spoils no capture and takes no time.
    pub(crate) fn run_in_background(&mut self, stream: Stream, until: u64) -> Result {
        self.check()?;
        if self.queue(stream).completed >= until {
            return Ok(());
        }
        self.run(stream, until, Runner::Background)
    }

    fn run(&mut self, stream: Stream, until: u64, runner: Runner) -> Result {
        self.transfers.uncover();
        let outcome = self.advance(stream, until, runner);
        match &outcome {
            Err(error) if error.code != Code::NotReady => self.sticky = Some(error.clone()),
            _ => self.transfers.cover(),
        }
        outcome
    }

    fn advance(&mut self, stream: Stream, until: u64, runner: Runner) -> Result {
        while self.queue(stream).completed < until {
            let Some((work, submitted)) = self.queue(stream).work.front().cloned() else { break };
            if self.queue(stream).clock.is_behind(submitted) {
                self.delay_until(stream, submitted);
            }
            if !matches!(&work, Work::Kernel(launch, _) if launch.dependent) {
                self.time(stream);
            }
            if matches!(work, Work::Transfer(_) | Work::Collective(_) | Work::Boundary) {
                self.queue(stream).overlapping.clear();
            }
            let may_be_awaited = matches!(work, Work::Record(_) | Work::Collective(_));
            match work {
                Work::Kernel(launch, in_graph) => self.run_kernel(stream, &launch, in_graph)?,
                Work::Transfer(transfer) => *self.time(stream) += self.run_transfer(&transfer)? * NANOSECOND,
                Work::Collective(collective) => self.run_collective(stream, &collective, runner)?,
                Work::Free(address) => self.release(address)?,
                Work::Record(time) => drop(time.set(*self.time(stream))),
                Work::Wait(other, position) => {
                    self.advance(other, position, runner)?;
                    let awaited = *self.time(other);
                    self.delay_until(stream, awaited);
                }
                Work::Boundary => {}
            }
            let queue = self.queue(stream);
            queue.work.pop_front();
            queue.completed += 1;
            if runner == Runner::Background && may_be_awaited {
                let end = *self.time(stream);
                let queue = self.queue(stream);
                queue.unawaited.insert(queue.completed, end);
            }
        }
        // Nothing launched from now on can overlap work that is known to be complete.
        let queue = self.queue(stream);
        if queue.work.is_empty() && runner != Runner::Background {
            queue.overlapping.clear();
            self.time(stream);
            self.queue(stream).clock.empty_cache();
        }
        Ok(())
    }

    pub(super) fn drain_stream(&mut self, stream: Stream) -> Result {
        self.wait_for_peers(stream)?;
        let until = self.queue(stream).submitted();
        self.drain(stream, until, Runner::Wait)
    }

    pub(super) fn drain_all(&mut self) -> Result {
        let ends: Vec<_> = self.queues.iter().map(|(&stream, queue)| (stream, queue.submitted())).collect();
        // The newest first: the order least likely to hide a missing dependency.
        ends.into_iter().rev().try_for_each(|(stream, until)| self.drain(stream, until, Runner::Wait))
    }

    pub fn synchronize(&mut self, stream: Stream) -> Result {
        self.forbid_on_capturing(stream, "synchronising")?;
        self.forbid_in_capture("synchronising")?;
        self.log.synchronisation("stream");
        self.drain_stream(stream)
    }

    pub fn synchronize_all(&mut self) -> Result {
        let streams: Vec<_> =
            self.queues.keys().copied().filter(|&stream| self.capture_of(stream).is_some()).collect();
        streams
            .into_iter()
            .try_for_each(|stream| self.forbid_on_capturing(stream, "synchronising the context"))?;
        self.quiesce("context")
    }

    fn poll(&mut self, stream: Stream, until: u64) -> Result {
        self.forbid_in_capture("querying")?;
        let queue = self.queue(stream);
        if queue.completed < until && queue.polled < until {
            queue.polled = until;
            return Err(Code::NotReady.because("the work has not finished"));
        }
        self.drain(stream, until, Runner::Query)
    }

    pub fn query(&mut self, stream: Stream) -> Result {
        self.forbid_on_capturing(stream, "querying")?;
        self.wait_for_peers(stream)?;
        let until = self.queue(stream).submitted();
        self.poll(stream, until)
    }

    pub fn create_event(&mut self, timed: bool) -> Result<Event> {
        self.check()?;
        let event = Event(fresh());
        self.events.insert(event, Marker { timed, recorded: None });
        Ok(event)
    }

    pub fn destroy_event(&mut self, event: Event) -> Result {
        self.check()?;
        self.events.remove(&event).map(drop).ok_or_else(|| stale("event"))
    }

    fn marker(&self, event: Event) -> Result<Marker> {
        self.check()?;
        self.events.get(&event).cloned().ok_or_else(|| stale("event"))
    }

    pub fn record(&mut self, event: Event, stream: Stream) -> Result {
        let marker = self.marker(event)?;
        let recorded = if let Some(point) = self.capture_point(stream) {
            Recorded::Captured(point)
        } else {
            let time = Arc::new(OnceLock::new());
            self.submit(stream, Work::Record(Arc::clone(&time)))?;
            Recorded::At(stream, self.queue(stream).submitted(), time)
        };
        self.events.insert(event, Marker { recorded: Some(recorded), ..marker });
        Ok(())
    }

    pub fn wait_event(&mut self, stream: Stream, event: Event) -> Result {
        self.check_stream(stream)?;
        match self.marker(event)?.recorded {
            None => Ok(()),
            Some(Recorded::Captured(point)) => self.join_capture(stream, &point),
            Some(Recorded::At(..)) if self.capture_of(stream).is_some() => {
                let cause = "a stream being captured waits for an event from outside the capture";
                Err(self.spoil(stream, Code::CaptureIsolation.because(cause)))
            }
            Some(Recorded::At(other, position, _)) => self.submit(stream, Work::Wait(other, position)),
        }
    }

    fn event_position(&mut self, event: Event) -> Result<(Stream, u64)> {
        match self.marker(event)?.recorded {
            None => Ok((Stream::LEGACY, 0)),
            Some(Recorded::At(stream, position, _)) => Ok((stream, position)),
            Some(Recorded::Captured(point)) => Err(self.spoil(
                point.stream,
                Code::CapturedEvent.because("the event was last recorded in a capture"),
            )),
        }
    }

    pub fn synchronize_event(&mut self, event: Event) -> Result {
        let (stream, until) = self.event_position(event)?;
        self.forbid_in_capture("synchronising")?;
        self.log.synchronisation("event");
        self.drain(stream, until, Runner::Wait)
    }

    pub fn query_event(&mut self, event: Event) -> Result {
        let (stream, until) = self.event_position(event)?;
        self.poll(stream, until)
    }

    /// Milliseconds between two events, by the cost model.
    pub fn elapsed(&self, start: Event, end: Event) -> Result<f32> {
        let time =
            |event| match self.marker(event)? {
                Marker { timed: true, recorded: Some(Recorded::At(_, _, time)) } => time
                    .get()
                    .map(|&time| time as f64)
                    .ok_or_else(|| Code::NotReady.because("the event has not completed")),
                _ => Err(Code::InvalidHandle
                    .because("the event has no timing, or was not recorded outside a capture")),
            };
        Ok(((time(end)? - time(start)?) / 1e9) as f32)
    }
}
