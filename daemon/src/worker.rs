//! A worker admits a leader that holds their secret, and starts a [rank](gptoss_engine::rank) for each of its connections.
//!
//! It holds no GPU itself. A rank ends when its leader's connection does, and the worker kills one that is stuck.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::group::handshake::{self, Greeting, HandshakeError, Request, TIME_TO_GREET};
use gptoss_engine::group::{Post, Secret};
use gptoss_engine::options::Options;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockRef, TcpKeepalive};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::models::{self, InUse, Installed};
use crate::settings::Settings;
use crate::supervisor::{check_floor, return_to_system};

/// Connections that have proved nothing yet. Each holds a thread, so further ones are closed at once.
const MAX_STRANGERS: usize = 64;
/// A rank ends by itself when its leader is gone. One that is stuck gets this long, and is then killed.
const TIME_TO_END: Duration = Duration::from_secs(1);
/// How often to look at a rank's process, and at the machine's memory.
const POLL: Duration = Duration::from_millis(50);

struct Worker<'a> {
    settings: &'a Settings,
    options: Options,
    /// A leader that waits asks again every few seconds, and the log has each reason once.
    last_refusal: Mutex<String>,
}

/// A rank that is about to start.
struct Admitted {
    post: Post,
    /// `None` for random weights.
    model: Option<Installed>,
    /// Keeps `gptoss rm` from the model for as long as the rank runs.
    _in_use: InUse,
}

/// Runs until the process is ended, which also ends its ranks.
pub fn serve(listener: TcpListener, settings: &Settings) -> anyhow::Result<()> {
    let worker = Worker { settings, options: settings.engine_options(None)?, last_refusal: Mutex::default() };
    let strangers = Semaphore::new(MAX_STRANGERS);
    listener.set_nonblocking(false)?;
    let gpus = worker.options.parallel.gpus;
    tracing::info!("ready: offering {gpus} of this machine's GPUs to a leader on {}", listener.local_addr()?);
    thread::scope(|scope| {
        loop {
            let attend = |(stream, _)| {
                let Ok(place) = strangers.try_acquire() else { return Ok(()) };
                thread::Builder::new().spawn_scoped(scope, || worker.attend(stream, place)).map(drop)
            };
            if let Err(error) = listener.accept().and_then(attend) {
                tracing::warn!("cannot take a connection: {error}");
                thread::sleep(TIME_TO_GREET);
            }
        }
    })
}

impl Worker<'_> {
    /// The stream stays open until the rank's process is gone, which tells the leader that its memory is free.
    fn attend(&self, stream: TcpStream, place: SemaphorePermit<'_>) {
        let Ok(leader) = stream.peer_addr().map(|address| address.ip().to_canonical()) else { return };
        let admitted = match self.greet(&stream) {
            Ok(admitted) => admitted,
            Err(HandshakeError::Link(error)) => return tracing::debug!("{leader} is no leader: {error}"),
            Err(HandshakeError::Refused(reason)) => {
                return self.log_once(format!("refused {leader}: {reason}"));
            }
        };
        drop(place);
        let description = admitted.model.as_ref().map_or("random weights".into(), Installed::to_string);
        tracing::info!("starting a rank for {leader}, with {description}");
        let outcome = self.run_rank(&admitted.post, &stream);
        if !outcome.as_ref().is_ok_and(ExitStatus::success) {
            // The leader's requests must fail now, and a large share takes seconds to leave the page cache.
            // This fails only if the link has ended already.
            let _ = stream.shutdown(Shutdown::Both);
        }
        match outcome {
            Ok(status) if status.success() => tracing::info!("the rank for {leader} has ended"),
            Ok(status) => tracing::warn!("the rank for {leader} has ended with {status}"),
            Err(error) => tracing::error!("the rank for {leader} was ended: {error:#}"),
        }
        return_to_system(admitted.model.as_ref(), None, self.settings);
    }

    fn greet(&self, stream: &TcpStream) -> Result<Admitted, HandshakeError> {
        stream.set_nodelay(true)?;
        // The file is read each time, so a new secret needs no restart.
        let path = self.settings.secret_path().map_err(|error| HandshakeError::Refused(error.to_string()))?;
        let secret = Secret::read(&path).map_err(HandshakeError::Refused)?;
        let admit = |request| self.admit(request).map_err(|error| format!("{error:#}"));
        handshake::answer(Greeting::on(stream), &secret, self.options.parallel.gpus, admit)
    }

    fn admit(&self, Request { checkpoint, taken_gpus }: Request) -> anyhow::Result<Admitted> {
        anyhow::ensure!(taken_gpus < self.options.parallel.gpus, "it offers no further GPU");
        check_floor(self.settings)?;
        let model = checkpoint.map(|folder| models::counterpart(&folder, self.settings)).transpose()?;
        let mut in_use = InUse::default();
        if let Some(model) = &model {
            in_use.add_checkpoint(&Checkpoint::open(&model.folder)?);
        }
        Ok(Admitted {
            post: Post::remote(&self.options, model.as_ref().map(|model| model.folder.as_path()), taken_gpus),
            model,
            _in_use: in_use,
        })
    }

    fn run_rank(&self, post: &Post, stream: &TcpStream) -> anyhow::Result<ExitStatus> {
        end_when_cut_off(stream, self.options.parallel.timeout + TIME_TO_END)?;
        let link = stream.try_clone()?.into();
        let own_address = stream.local_addr()?.ip();
        let mut process =
            post.start(&self.options.parallel.program, link, own_address).context("it did not start")?;
        let outcome = self.watch(&mut process, stream);
        // Neither fails for a process that has been waited for.
        let status = process.kill().and_then(|()| process.wait())?;
        outcome.map(|()| status)
    }

    /// Returns when the rank has ended, or has to be.
    fn watch(&self, process: &mut Child, stream: &TcpStream) -> anyhow::Result<()> {
        let mut last_connected = Instant::now();
        while process.try_wait()?.is_none() && last_connected.elapsed() < TIME_TO_END {
            // Low memory waits for no leader: on a GB10 the host hangs before the OOM killer acts.
            check_floor(self.settings)?;
            thread::sleep(POLL);
            if is_connected(stream)? {
                last_connected = Instant::now();
            }
        }
        Ok(())
    }

    fn log_once(&self, refusal: String) {
        let mut last = self.last_refusal.lock();
        if *last != refusal {
            tracing::warn!("{refusal}");
            *last = refusal;
        }
    }
}

/// Has the kernel end the connection once the leader's machine has not answered for `timeout`, even if the rank is stuck.
fn end_when_cut_off(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    let socket = SockRef::from(stream);
    let second = Duration::from_secs(1);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second))?;
    socket.set_tcp_user_timeout(Some(timeout))
}

/// It reads nothing, since the stream's bytes are the rank's.
fn is_connected(stream: &TcpStream) -> io::Result<bool> {
    let hang_ups = || poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], Some(&Timespec::default()));
    Ok(rustix::io::retry_on_intr(hang_ups)? == 0)
}
