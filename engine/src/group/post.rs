//! What a rank takes from its own machine, and how its process is started.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::transport;
use crate::options::{GpuOptions, Options, Placement};

/// Where a rank is to work. It is the argument of `gptoss rank`, in JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Post {
    /// `None` for random weights.
    pub(crate) checkpoint: Option<PathBuf>,
    /// Whether a worker has started it, and not the leader.
    pub(crate) is_remote: bool,
    pub(crate) timeout: Duration,
    pub(crate) shows_nccl_log: bool,
    first_gpu: Option<usize>,
    taken_gpus: usize,
    cache_folder: PathBuf,
    placement: Option<Placement>,
    tuning_limit: Duration,
    memory_limit: Option<u64>,
    memory_reserve: Option<u64>,
}

impl Post {
    /// For the leader's machine. `taken_gpus` of it go to earlier ranks.
    pub(super) fn local(options: &Options, checkpoint: Option<&Path>, taken_gpus: usize) -> Self {
        Self {
            checkpoint: checkpoint.map(Path::to_owned),
            is_remote: false,
            timeout: options.parallel.timeout,
            shows_nccl_log: transport::is_log_wanted(),
            first_gpu: options.gpu.index,
            taken_gpus,
            cache_folder: options.cache_folder.clone(),
            placement: options.gpu.placement,
            tuning_limit: options.gpu.tuning_limit,
            memory_limit: options.memory_limit,
            memory_reserve: options.memory_reserve,
        }
    }

    /// For a worker's machine, whose own `options` these are.
    pub fn remote(options: &Options, checkpoint: Option<&Path>, taken_gpus: usize) -> Self {
        Self { is_remote: true, ..Self::local(options, checkpoint, taken_gpus) }
    }

    pub(crate) fn laid_over(&self, leaders: Options) -> Options {
        let Self { first_gpu: index, taken_gpus: taken, placement, tuning_limit, .. } = *self;
        Options {
            cache_folder: self.cache_folder.clone(),
            gpu: GpuOptions { index, taken, placement, tuning_limit, ..leaders.gpu },
            memory_limit: self.memory_limit,
            memory_reserve: self.memory_reserve,
            ..leaders
        }
    }

    pub(crate) fn cache_folder(&self) -> &Path {
        &self.cache_folder
    }

    /// Starts the rank, with the `link` to its leader as its standard input. The other ranks reach this machine at
    /// `own_address`.
    pub fn start(&self, program: &Path, link: OwnedFd, own_address: IpAddr) -> io::Result<Child> {
        Command::new(program)
            .arg0("gptoss")
            .args(["rank", &serde_json::to_string(self)?])
            .envs(transport::log_variables())
            .envs(transport::interface_variable(own_address)?)
            .stdin(link)
            // Ctrl-C must reach only the leader, which lets the running requests end first.
            .process_group(0)
            .spawn()
    }
}
