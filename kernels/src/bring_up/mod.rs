//! Takes a GPU from its discovery to a device that is ready to serve. See docs/gpu.md.
//!
//! 1. `gpus` chooses one GPU.
//! 2. `selection` chooses its families of kernels from a table.
//! 3. `placement` decides whether it reads the weights in their mapped files, or from a copy, and `run_ahead`
//!    does so for the embeddings.
//! 4. `tuning` has `tuner` time the tile configs, or recalls those of an earlier start.
//! 5. `self_test` proves the kernels on the model's own weights. A family that fails gives way to the next.
//!
//! The caller supplies only the files, through [`Host`].

mod gpus;
mod host;
mod placement;
mod placement_timing;
mod run_ahead;
mod selection;
mod self_test;
mod stored_tuning;
mod test_batch;
mod timing;
mod tuner;

use std::time::{Duration, Instant};

pub use gpus::{Cards, Found, choose_gpu};
pub use host::{BringUpStage, Host, TimingKey, TimingStore, WeightPages};
use selection::Selection;
pub use self_test::TEXT as SELF_TEST_TEXT;
use self_test::{Failure, FamilyFailure};
use serde::{Deserialize, Serialize};
pub use test_batch::with_room_for_tests;
use tuner::Tuning;

use crate::cuda::{CudaDevice, Family, Gpu, Placement};
use crate::{Capacity, Decision, DeviceError, Weights};

/// The settings that matter only on a GPU. `None` leaves a decision to the bring-up, which reports its reason.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuOptions {
    pub index: Option<usize>,
    /// How many usable GPUs, from that one on, go to earlier ranks of a split model.
    pub taken: usize,
    pub family: Option<Family>,
    /// Makes a token's result independent of its batch, as it always is on the CPU.
    pub deterministic: bool,
    /// Lets each kernel start while the one before it ends, where the GPU can.
    pub dependent_launch: bool,
    /// Lets the GPU start a step before the host has read the tokens of the last.
    pub run_ahead: bool,
    pub placement: Option<Placement>,
    /// The tuner starts no timing after this long.
    pub tuning_limit: Duration,
    /// Tunes even if results are stored, and fails if it cannot tune or store.
    pub tune_again: bool,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self {
            index: None,
            taken: 0,
            family: None,
            deterministic: false,
            dependent_launch: true,
            run_ahead: true,
            placement: None,
            tuning_limit: Duration::from_secs(10),
            tune_again: false,
        }
    }
}

/// A GPU with settings that it can follow, before anything is loaded on it.
#[derive(Clone, Debug)]
pub struct BringUp {
    gpu: Gpu,
    options: GpuOptions,
    selection: Selection,
}

pub struct ReadyDevice {
    pub device: CudaDevice,
    pub placement: Placement,
}

impl BringUp {
    /// Refuses settings that `gpu` cannot follow.
    pub fn new(gpu: Gpu, options: &GpuOptions) -> Result<Self, DeviceError> {
        let mut selection = Selection::new(&gpu, options.family, options.deterministic)?;
        selection.dependent_launch = options.dependent_launch;
        placement::check(&gpu, options.placement)?;
        stored_tuning::check(&selection.config(), options)?;
        Ok(Self { gpu, options: *options, selection })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The families that will run, unless they fail the self-test.
    pub fn decisions(&self) -> Vec<Decision> {
        self.selection.decisions()
    }

    /// What the driver counts as free.
    pub fn free_memory(&self) -> Result<u64, DeviceError> {
        self.gpu.free_memory().map_err(with_cure)
    }

    /// Places the weights, tunes the kernels and proves them.
    ///
    /// `report` holds `self.decisions()` among others. This logs and adds what only loading can decide, and takes out
    /// what the self-test has overturned.
    pub fn open(
        &self,
        weights: &Weights,
        capacity: Capacity,
        host: &Host<'_, impl TimingStore>,
        report: &mut Vec<Decision>,
    ) -> Result<ReadyDevice, DeviceError> {
        let Self { gpu, options, .. } = self;
        let config = self.selection.config();
        let (placement, decision) =
            placement::prepare(gpu, weights, config, options, host).map_err(with_cure)?;
        decision.add_to(report);
        let capacity = with_room_for_tests(capacity);
        let on_copied = |piece: &[u8]| host.pages.advance_copy(piece);
        let mut device =
            CudaDevice::with_copy_callback(gpu, weights.clone(), capacity, placement, config, &on_copied)
                .map_err(with_cure)?;

        run_ahead::prepare(&mut device, options, host.obstacle_to_running_ahead)?.add_to(report);

        let tuned = stored_tuning::recall_or_tune(&mut device, options, host, report)?;

        (host.on_stage)(BringUpStage::SelfTest);
        let mut selection = self.selection.clone();
        let self_test = prove(&mut device, &mut selection, &tuned.tuning)?;
        let tuning = tuned.keep(&device.config(), options, host.timings)?;
        if placement == Placement::Copied {
            // The CPU's side of the self-test has read some of the pages again.
            host.pages.release();
        }

        let planned = self.decisions();
        let proven = selection.decisions();
        report.retain(|decision| proven.contains(decision) || !planned.contains(decision));
        let changed = proven.into_iter().filter(|decision| !planned.contains(decision));
        for decision in changed.chain([tuning]).chain(self_test) {
            decision.add_to(report);
        }
        Ok(ReadyDevice { device, placement })
    }
}

/// Leaves `device` with the best of `selection`'s families that pass the self-test, with the tile configs of `tuning`
/// and its CUDA graphs captured. The KV cache's contents are lost.
fn prove(
    device: &mut CudaDevice,
    selection: &mut Selection,
    tuning: &Tuning,
) -> Result<Vec<Decision>, DeviceError> {
    let start = Instant::now();
    loop {
        let config = tuning.applied_to(selection.config());
        match self_test::run(device, config) {
            Ok(report) => {
                device.configure(config)?;
                device.capture_graphs()?;
                return Ok(report.decisions(start.elapsed()));
            }
            Err(FamilyFailure { family, failure: Failure::Wrong(fault) }) => {
                selection.give_up(family, &fault)?
            }
            Err(FamilyFailure { family, failure: Failure::Device(error) }) => {
                return Err(DeviceError::Failed(format!(
                    "the GPU failed in the self-test of the {} kernels: {error}; {}",
                    family.name(),
                    selection::cure(family)
                )));
            }
        }
    }
}

/// Adds a cure to an error that comes without one.
fn with_cure(error: DeviceError) -> DeviceError {
    let cure = match error {
        // A GB10's driver may fail to reclaim the page cache, which the memory plan counts as available.
        DeviceError::GpuOutOfMemory(_) => {
            "lower cache.tokens, or on a GB10 empty the page cache with `sync; sudo sysctl vm.drop_caches=1`; "
        }
        DeviceError::Driver(_) | DeviceError::Internal(_) => "",
        DeviceError::Refused(_) | DeviceError::Failed(_) | DeviceError::RankLost(_) => return error,
    };
    DeviceError::Failed(format!("cannot use the GPU: {error}; {cure}--device cpu runs without it"))
}
