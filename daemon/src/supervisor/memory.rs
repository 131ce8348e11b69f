//! How much memory the machine has left, and giving a model's memory back to it.

use std::fs;

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::packed;
use gptoss_engine::units::Size;
use rustix::fs::{Advice, fadvise};

use crate::models::Installed;
use crate::settings::{Bytes, Settings};

const MAX_DEFAULT_FLOOR: u64 = 2 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub available: u64,
    /// The model is unloaded when less than this is available.
    pub floor: u64,
}

impl Memory {
    /// Returns `None` if `/proc/meminfo` cannot be read.
    pub fn now(settings: &Settings) -> Option<Self> {
        let floor = settings.memory.floor.map(|Bytes(bytes)| bytes);
        let reserve = settings.memory.reserve.map(|Bytes(bytes)| bytes);
        Self::parse(&fs::read_to_string("/proc/meminfo").ok()?, floor, reserve)
    }

    fn parse(meminfo: &str, floor: Option<u64>, reserve: Option<u64>) -> Option<Self> {
        let bytes_of = |name: &str| {
            let figure = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
            let kibibytes: u64 = figure.trim().strip_suffix(" kB")?.parse().ok()?;
            Some(kibibytes * 1024)
        };
        let mut default_floor = (bytes_of("MemTotal:")? / 50).min(MAX_DEFAULT_FLOOR);
        if let Some(reserve) = reserve {
            // The floor stays well under the reserve, so that a model whose plan fits does not unload itself.
            default_floor = default_floor.min(reserve / 2);
        }
        Some(Self { available: bytes_of("MemAvailable:")?, floor: floor.unwrap_or(default_floor) })
    }

    /// Whether taking `bytes` would leave 1.5 times the floor. Without that margin, a model would be loaded and
    /// unloaded by turns.
    pub fn has_room_for(self, bytes: u64) -> bool {
        self.available.saturating_sub(bytes) >= self.floor + self.floor / 2
    }
}

/// The state of the memory, if less than the floor is available.
pub fn shortage(settings: &Settings) -> Option<Memory> {
    Memory::now(settings).filter(|memory| memory.available < memory.floor)
}

/// A load cannot begin or go on.
#[derive(Debug, thiserror::Error)]
#[error(
    "the machine has only {} of memory available, below the memory.floor of {}; stop other jobs, or lower \
     memory.floor",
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
        assert_eq!(Memory::parse(spark, None, None), Some(Memory { available: 1 << 30, floor: 2 << 30 }));
        assert_eq!(Memory::parse(spark, None, Some(1 << 30)).unwrap().floor, 512 << 20);
        assert_eq!(Memory::parse(spark, Some(0), None).unwrap().floor, 0);
    }
}
