//! One rank's end of a communicator: its connection to the hub, and how far its collectives have come.

use std::collections::VecDeque;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, PoisonError, mpsc};
use std::thread;

use super::call::Call;
use super::debug;
use super::id::{PROCESS_TOKEN, UniqueId};
use super::status::{Failure, Outcome, Status};
pub use super::wire::Seat;
use super::wire::{Join, Message};
use crate::driver::Stream;

/// A stream, and how many items it has completed once a collective in it has.
pub type Place = (Stream, u64);

#[derive(Default)]
struct State {
    /// The collectives that are queued and not finished, oldest first.
    queued: VecDeque<Place>,
    finished: u64,
    /// The number of the last collective that another rank has entered, counted from 1.
    wanted: u64,
    /// This rank's part of the collective that it is in.
    part: Option<Vec<u8>>,
    combined: Option<Vec<u8>>,
    disagreement: Option<String>,
    is_disconnected: bool,
    /// Whether a collective has finished without its peers.
    has_run_alone: bool,
    /// Whether running the wanted collectives may get further than it last did.
    may_progress: bool,
}

pub struct Communicator {
    pub rank: usize,
    /// Where each rank runs.
    pub seats: Vec<Seat>,
    /// The `Gpu::context` that was current when this rank joined.
    pub context: u64,
    socket: TcpStream,
    /// A thread sends the messages, so that a stopped hub blocks no query.
    outbox: mpsc::Sender<Message>,
    state: Mutex<State>,
    changed: Condvar,
    first_use: Once,
}

impl Communicator {
    /// Waits until all ranks have joined.
    pub fn join(id: &UniqueId, rank: usize, ranks: usize, seat: Seat, context: u64) -> Outcome<Arc<Self>> {
        let (hub, token) =
            id.read().ok_or_else(|| Status::InvalidArgument.because("the id is not from ncclGetUniqueId"))?;
        let unreachable =
            |error| Status::SystemError.because(format!("cannot reach the hub at {hub}: {error}"));
        let socket = TcpStream::connect(hub).map_err(unreachable)?;
        socket.set_nodelay(true).map_err(unreachable)?;
        let join = Join { token, rank, ranks, seat, owns_hub: token == *PROCESS_TOKEN };
        Message::Join(join).send(&socket).map_err(unreachable)?;
        let seats = match Message::receive(&socket) {
            Some(Message::Welcome(seats)) => seats,
            Some(Message::Refusal(cause)) => return Err(Status::InvalidUsage.because(cause)),
            _ => return Err(Status::RemoteError.because(format!("the hub at {hub} closed the connection"))),
        };
        let (outbox, outgoing) = mpsc::channel::<Message>();
        let writer = socket.try_clone().map_err(unreachable)?;
        thread::spawn(move || outgoing.iter().try_for_each(|message| message.send(&writer)));
        let communicator = Arc::new(Self {
            rank,
            seats,
            context,
            socket,
            outbox,
            state: Mutex::default(),
            changed: Condvar::new(),
            first_use: Once::new(),
        });
        let listener = Arc::clone(&communicator);
        thread::spawn(move || listener.listen());
        Ok(communicator)
    }

    pub fn ranks(&self) -> usize {
        self.seats.len()
    }

    pub fn device(&self) -> usize {
        self.seats[self.rank].device
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn state_when(&self, condition: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        self.changed
            .wait_while(self.state(), |state| !condition(state))
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        change(&mut state);
        state.may_progress = true;
        self.changed.notify_all();
    }

    fn listen(&self) {
        loop {
            match Message::receive(&self.socket) {
                Some(Message::Entered(number)) => self.update(|state| state.wanted = number),
                Some(Message::Combined(result)) => self.update(|state| state.combined = Some(result)),
                Some(Message::Refusal(cause)) => self.update(|state| state.disagreement = Some(cause)),
                _ => return self.update(|state| state.is_disconnected = true),
            }
        }
    }

    /// NCCL connects its channels at the first collective, and only then says how.
    pub fn connect(&self) {
        self.first_use.call_once(|| debug::describe_channel(self.rank, &self.seats));
    }

    pub fn note_queued(&self, place: Place) {
        self.update(|state| state.queued.push_back(place));
    }

    pub fn last_queued(&self) -> Option<Place> {
        self.state().queued.back().copied()
    }

    /// Waits until a queued collective that another rank has entered may get further. Gives nothing once the
    /// connection has closed, since no rank waits for this one then.
    pub fn next_wanted(&self) -> Option<Place> {
        loop {
            let mut state = self.state_when(|state| state.may_progress || state.is_disconnected);
            if state.is_disconnected {
                return None;
            }
            state.may_progress = false;
            let wanted = state.wanted.saturating_sub(state.finished) as usize;
            if let Some(&place) = state.queued.iter().take(wanted).next_back() {
                return Some(place);
            }
        }
    }

    pub fn has_entered(&self) -> bool {
        self.state().part.is_some()
    }

    /// Enters the oldest queued collective.
    pub fn enter(&self, call: Call, part: Vec<u8>) {
        self.state().part = Some(part.clone());
        // Sending fails only on a closed connection, which `listen` reports.
        let _ = self.outbox.send(Message::Part(call, part));
    }

    /// Waits until `finish` has an answer, which is never if a peer is silent.
    pub fn wait(&self) {
        drop(self.state_when(|state| {
            state.combined.is_some() || state.disagreement.is_some() || state.is_disconnected
        }));
    }

    /// What this rank receives from the collective that it has entered, or nothing while its peers are to come.
    pub fn finish(&self, call: &Call) -> Outcome<Option<Vec<u8>>> {
        let mut state = self.state();
        let result = if let Some(result) = state.combined.take() {
            result
        } else if let Some(cause) = &state.disagreement {
            return Err(Status::InvalidUsage.because(cause));
        } else if state.is_disconnected {
            state.has_run_alone = true;
            call.alone(state.part.as_deref().unwrap_or_default(), self.rank, self.ranks())
        } else {
            return Ok(None);
        };
        state.part = None;
        state.queued.pop_front();
        state.finished += 1;
        Ok(Some(result))
    }

    /// Like NCCL, this notices a lost peer only when a collective has needed it.
    pub fn async_error(&self) -> Option<Failure> {
        let state = self.state();
        if let Some(cause) = &state.disagreement {
            return Some(Status::InvalidUsage.because(cause));
        }
        let cause = "a peer's connection has closed, so collectives give wrong results";
        state.has_run_alone.then(|| Status::RemoteError.because(cause))
    }

    pub fn close(&self) {
        // A connection that cannot be shut down has closed already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
