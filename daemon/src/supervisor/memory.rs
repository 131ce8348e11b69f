//! How much memory the machine and the container have left, and giving a model's memory back.

use std::fs;

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::container::ContainerMemory;
use gptoss_engine::packed;
use gptoss_engine::units::Size;
use rustix::fs::{Advice, fadvise};

use crate::models::Installed;
use crate::settings::{Bytes, Settings};

const MAX_DEFAULT_FLOOR: u64 = 2 << 30;

/// Whose memory can run out. Each has its own floor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Scope {
    Machine,
    Container,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub scope: Scope,
    pub available: u64,
    /// The model is unloaded when less than this is available.
    pub floor: u64,
}

impl Memory {
    /// The machine's memory, and the container's if that has a limit. It is empty if `/proc/meminfo` cannot be read.
    pub fn now(settings: &Settings) -> Vec<Self> {
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let Some((total, available)) = total_and_available(&meminfo) else { return Vec::new() };
        let mut scopes = vec![Self { scope: Scope::Machine, available, floor: floor(total, settings) }];
        if let Some(ContainerMemory { limit, available }) = ContainerMemory::now(total) {
            scopes.push(Self { scope: Scope::Container, available, floor: floor(limit, settings) });
        }
        scopes
    }

    /// Whether taking `bytes` would leave 1.5 times the floor. Without that margin, a model would be loaded and
    /// unloaded by turns.
    pub fn has_room_for(self, bytes: u64) -> bool {
        self.available.saturating_sub(bytes) >= self.floor + self.floor / 2
    }
}

fn total_and_available(meminfo: &str) -> Option<(u64, u64)> {
    let bytes_of = |name: &str| {
        let figure = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        let kibibytes: u64 = figure.trim().strip_suffix(" kB")?.parse().ok()?;
        Some(kibibytes * 1024)
    };
    Some((bytes_of("MemTotal:")?, bytes_of("MemAvailable:")?))
}

/// The floor of a machine or a container that has `total` bytes of memory.
fn floor(total: u64, settings: &Settings) -> u64 {
    let default = (total / 50).min(MAX_DEFAULT_FLOOR);
    match (settings.memory.floor, settings.memory.reserve) {
        (Some(Bytes(floor)), _) => floor,
        // The floor stays well under the reserve, so that a model whose plan fits does not unload itself.
        (None, Some(Bytes(reserve))) => default.min(reserve / 2),
        (None, None) => default,
    }
}

/// The state of the memory, if less than the floor is available.
pub fn shortage(settings: &Settings) -> Option<Memory> {
    Memory::now(settings).into_iter().find(|memory| memory.available < memory.floor)
}

/// A load cannot begin or go on.
#[derive(Debug, thiserror::Error)]
#[error(
    "the {} has only {} of memory available, below the memory.floor of {}; stop other jobs, or lower \
     memory.floor",
    .0.scope,
    Size(.0.available),
    Size(.0.floor)
)]
pub struct BelowFloor(pub Memory);

/// A model that was loaded now would be unloaded at once.
pub fn check_floor(settings: &Settings) -> Result<(), BelowFloor> {
    shortage(settings).map_or(Ok(()), |memory| Err(BelowFloor(memory)))
}

/// The memory that an unload gave back. Any rise beyond the model's plan comes from another program that ended
/// meanwhile, and does not count.
pub fn given_back(available_before: u64, available_after: u64, planned: u64) -> u64 {
    available_after.saturating_sub(available_before).min(planned)
}

/// Gives the system the memory that a freed model still occupies: free pages of the heap, and the page cache of
/// its kernel-ready weights. On a GB10, CUDA reports the page cache as memory in use. Experts that the `next` model
/// shares stay, which makes a switch between a base and its adapters quick.
pub fn return_to_system(model: Option<&Installed>, next: Option<&Installed>, settings: &Settings) {
    crate::heap::trim();
    let Some(model) = model else { return };
    let Ok(checkpoint_folder) = model.folder.canonicalize() else { return };
    let Ok(cache_folder) = settings.cache_folder() else { return };
    let experts_of = |model: &Installed| {
        let checkpoint = Checkpoint::open(&model.folder);
        checkpoint.map(|checkpoint| packed::files_of_experts(&cache_folder, &checkpoint)).unwrap_or_default()
    };
    let kept = next.map(experts_of).unwrap_or_default();
    let own_files =
        fs::read_dir(packed::folder(&cache_folder, &checkpoint_folder)).into_iter().flatten().flatten();
    for path in own_files.map(|entry| entry.path()).chain(experts_of(model)) {
        if !kept.contains(&path) {
            // A failure does no harm: pages that stay are still the first that the system takes back.
            let _ = fs::File::open(path).map(|file| fadvise(file, 0, None, Advice::DontNeed));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_other_programs_free_or_take_during_an_unload_is_not_waited_for() {
        assert_eq!([50, 120, 0].map(|after| given_back(1, after, 70)), [49, 70, 0]);
    }

    #[test]
    fn the_default_floor_is_2_gib_on_a_spark_and_never_over_half_the_reserve() {
        let spark = "MemTotal:       126877696 kB\nMemFree:  5 kB\nMemAvailable:   1048576 kB\n";
        let (total, available) = total_and_available(spark).unwrap();
        assert_eq!(available, 1 << 30);
        let mut settings = Settings::defaults(Default::default());
        assert_eq!(floor(total, &settings), 2 << 30);
        settings.memory.reserve = Some(Bytes(1 << 30));
        assert_eq!(floor(total, &settings), 512 << 20);
        settings.memory.floor = Some(Bytes(0));
        assert_eq!(floor(total, &settings), 0);
    }
}
