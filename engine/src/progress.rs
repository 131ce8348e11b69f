//! How far a load has got, for the log and for whoever watches the load.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gptoss_kernels::WeightDtype;

use crate::units::Size;

/// What a load is doing now. It displays as the line that the log shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LoadStage {
    /// Another process holds the lock on the folder of kernel-ready weights.
    WaitingToPack {
        folder: PathBuf,
    },
    StartingToPack {
        size: Size,
        folder: PathBuf,
    },
    Packing {
        file_name: String,
        percent: usize,
    },
    /// The model writes replies in BF16, or they are scored in another dtype.
    Comparing {
        dense: WeightDtype,
        percent: usize,
    },
    MakingRandomWeights,
    ReadingWeights {
        size: Size,
    },
    TimingPlacements,
    Tuning {
        limit: Duration,
    },
    SelfTest,
    ScoringKnownAnswer {
        name: &'static str,
    },
    /// The whole checkpoint is read, to compare it with a worker's.
    Digesting {
        percent: usize,
    },
    ConnectingRanks,
    /// A stage of one rank of a split model, in that rank's words.
    OfRank {
        rank: usize,
        stage: String,
    },
}

impl fmt::Display for LoadStage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WaitingToPack { folder } => {
                write!(out, "waiting for another gptoss to finish packing {folder:?}")
            }
            Self::StartingToPack { size, folder } => {
                write!(out, "packing {size} of kernel-ready weights into {folder:?}; later starts reuse them")
            }
            Self::Packing { file_name, percent } => write!(out, "packing {file_name}: {percent}%"),
            Self::Comparing { dense, percent } => {
                write!(out, "measuring the accuracy of model.dense = {}: {percent}%", dense.name())
            }
            Self::MakingRandomWeights => write!(out, "making random weights"),
            Self::ReadingWeights { size } => write!(out, "reading {size} of weights"),
            Self::TimingPlacements => {
                write!(out, "timing mapped weights against a copy; later starts reuse the verdict")
            }
            Self::Tuning { limit } => {
                let seconds = limit.as_secs();
                write!(
                    out,
                    "timing the kernels' tile configs for up to {seconds} s; later starts reuse the winners"
                )
            }
            Self::SelfTest => write!(out, "testing the kernels"),
            Self::ScoringKnownAnswer { name } => write!(out, "scoring a known answer: {name}"),
            Self::Digesting { percent } => {
                write!(out, "reading the checkpoint once, to compare it between the machines: {percent}%")
            }
            Self::ConnectingRanks => write!(out, "connecting the ranks with NCCL"),
            Self::OfRank { rank, stage } => write!(out, "rank {rank}: {stage}"),
        }
    }
}

/// The bytes that this process has read from disks, which includes page faults in mapped weights.
pub fn disk_bytes_read() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/self/io").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("read_bytes:"))?.trim().parse().ok()
}

type Callback = dyn Fn(&LoadStage) + Send + Sync;

/// Where a load reports its stages, and learns that it is to stop. The default only logs them.
#[derive(Clone, Default)]
pub struct Progress {
    callback: Option<Arc<Callback>>,
    is_cancelled: Arc<AtomicBool>,
}

impl Progress {
    /// Logs each stage and then calls `callback`, on whichever thread does the work.
    pub fn new(callback: impl Fn(&LoadStage) + Send + Sync + 'static) -> Self {
        Self { callback: Some(Arc::new(callback)), ..Self::default() }
    }

    /// Makes the load fail at its next window of packing or batch of a comparison, or else before it opens the device.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    pub(crate) fn report(&self, stage: LoadStage) {
        tracing::info!("{stage}");
        self.pass_on(stage);
    }

    /// For a stage that another process has logged.
    pub(crate) fn pass_on(&self, stage: LoadStage) {
        if let Some(callback) = &self.callback {
            callback(&stage);
        }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Progress").finish_non_exhaustive()
    }
}

/// Two are equal if they report to the same place.
impl PartialEq for Progress {
    fn eq(&self, other: &Self) -> bool {
        match (&self.callback, &other.callback) {
            (Some(own), Some(other)) => Arc::ptr_eq(own, other),
            (own, other) => own.is_none() && other.is_none(),
        }
    }
}
