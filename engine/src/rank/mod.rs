//! One rank of a split model: a process that holds its share on one GPU, and does as its [leader](crate::group) says.
//!
//! The process ends the moment that its link does, whatever it is doing. That frees its GPU even in the middle of a
//! collective, which no call of NCCL is sure to do.

mod calls;
mod joining;
mod nccl_log;

use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use gptoss_kernels::DeviceError;
use parking_lot::Mutex;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::group::Post;
use crate::group::link::{self, Frame, Link};
use crate::group::messages::{Answer, Fault, Order, Report};
use crate::progress::{Progress, disk_bytes_read};
use nccl_log::NcclLog;

/// How often the leader hears that a load is still reading.
const SIGN_OF_LIFE: Duration = Duration::from_secs(1);

/// The rank's side of the link to its leader. Clones are of the same link.
#[derive(Clone)]
pub struct Leader {
    link: Link,
    post: Arc<Post>,
}

pub struct Rank {
    leader: Leader,
    orders: Receiver<Order>,
    progress: Progress,
    nccl_log: NcclLog,
}

impl Rank {
    /// Takes over the link that is this process's standard input.
    pub fn at(post: Post) -> io::Result<Self> {
        if post.is_remote {
            // Nobody would watch the machine's memory for a rank that outlived its worker.
            set_parent_process_death_signal(Some(Signal::KILL))?;
        }
        let socket = io::stdin().as_fd().try_clone_to_owned()?.into();
        let (sender, orders) = channel();
        let Post { timeout, is_remote, .. } = post;
        let deliver = move |order: io::Result<Order>| match order {
            Ok(order) => drop(sender.send(order)),
            Err(error) => {
                if is_remote && error.kind() != io::ErrorKind::UnexpectedEof {
                    eprintln!("a rank ends, since its leader {}", link::describe(&error, timeout));
                }
                // SAFETY: `_exit` has no conditions. Unlike `exit` it runs none of CUDA's handlers, which may hang.
                unsafe { libc::_exit(0) }
            }
        };
        let (link, _) = Link::start(socket, timeout, deliver)?;
        let leader = Leader { link, post: Arc::new(post) };
        Ok(Self { orders, progress: leader.progress()?, nccl_log: NcclLog::capture(leader.clone())?, leader })
    }

    pub fn leader(&self) -> Leader {
        self.leader.clone()
    }

    pub fn follow(self) -> ! {
        let Err(fault) = joining::join_and_serve(&self);
        self.leader.give_up(fault)
    }

    fn next_order(&self) -> Result<Order, Fault> {
        self.orders.recv().map_err(|_| Fault::Other("its link has ended".into()))
    }
}

fn out_of_turn() -> Result<Infallible, Fault> {
    Err(DeviceError::Internal("a rank has been given an order out of turn".into()).into())
}

impl Leader {
    /// Puts a line in the leader's log.
    pub fn log(&self, is_warning: bool, text: String) {
        self.send(&Report::Log { is_warning, text });
    }

    fn answer(&self, answer: Answer) {
        self.send(&Report::Answer(answer));
    }

    /// Shows the leader each stage of the load. It is repeated while the disk is read, so a slow one is not taken to hang.
    fn progress(&self) -> io::Result<Progress> {
        let last_stage = Arc::new(Mutex::new(String::from("starting")));
        let (leader, stage) = (self.clone(), last_stage.clone());
        let repeat = move || {
            loop {
                let bytes_before = disk_bytes_read();
                thread::sleep(SIGN_OF_LIFE);
                if disk_bytes_read() != bytes_before {
                    leader.send(&Report::Stage(stage.lock().clone()));
                }
            }
        };
        thread::Builder::new().name("progress".into()).spawn(repeat)?;
        let leader = self.clone();
        Ok(Progress::new(move |stage| {
            *last_stage.lock() = stage.to_string();
            leader.send(&Report::Stage(stage.to_string()));
        }))
    }

    /// Reports `fault`, and waits for the leader to end this process.
    fn give_up(&self, fault: Fault) -> ! {
        if self.post.is_remote {
            eprintln!("a rank cannot go on: {fault}");
        }
        self.send(&Report::Failed(fault));
        loop {
            thread::park();
        }
    }

    fn send(&self, report: &Report) {
        // The leader sees the link close, and its end closes in turn.
        if Frame::of(report).and_then(|frame| self.link.send(&frame)).is_err() {
            self.link.close();
        }
    }
}
