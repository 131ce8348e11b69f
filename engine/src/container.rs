//! The memory limit of the container that this process runs in.
//!
//! A container sees its own control group at the root of `/sys/fs/cgroup`, but `/proc/meminfo` is its host's.

use std::fs;
use std::path::Path;

/// The lists of pages that the kernel cannot drop to make room: the heap, shared memory and locked files. The rest
/// of a group's usage is page cache, which `MemAvailable` counts as available too.
const HELD_PAGES: [&str; 3] = ["active_anon", "inactive_anon", "unevictable"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContainerMemory {
    pub limit: u64,
    pub available: u64,
}

impl ContainerMemory {
    /// Returns `None` unless there is a limit below `machine_bytes`, the memory of the whole machine.
    pub fn now(machine_bytes: u64) -> Option<Self> {
        Self::read(Path::new("/sys/fs/cgroup"), machine_bytes)
    }

    fn read(root: &Path, machine_bytes: u64) -> Option<Self> {
        let read = |name: &str| fs::read_to_string(root.join(name)).ok();
        let (limit_file, statistics_file, prefix) = if root.join("memory.max").exists() {
            ("memory.max", "memory.stat", "")
        } else {
            // In cgroup v1, only the figures with this prefix include the groups below.
            ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_")
        };
        // Without a limit, v2 has the word `max` here and v1 a huge number.
        let limit: u64 = read(limit_file)?.trim().parse().ok()?;
        if limit >= machine_bytes {
            return None;
        }
        let held_bytes = |line: &str| {
            let (name, bytes) = line.strip_prefix(prefix)?.split_once(' ')?;
            if HELD_PAGES.contains(&name) { bytes.parse::<u64>().ok() } else { None }
        };
        let held = read(statistics_file)?.lines().filter_map(held_bytes).sum();
        Some(Self { limit, available: limit.saturating_sub(held) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE_BYTES: u64 = 1 << 30;

    fn read(files: [(&str, &str); 2]) -> Option<ContainerMemory> {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("memory")).unwrap();
        for (name, text) in files {
            fs::write(root.path().join(name), text).unwrap();
        }
        ContainerMemory::read(root.path(), MACHINE_BYTES)
    }

    #[test]
    fn in_cgroup_v2_the_page_cache_is_available_and_locked_or_shared_pages_are_not() {
        let statistics = "anon 100\nfile 890\nshmem 20\ninactive_anon 90\nactive_anon 30\n\
                          inactive_file 500\nactive_file 70\nunevictable 300\n";
        let under = |limit| read([("memory.max", limit), ("memory.stat", statistics)]);
        assert_eq!(under("1000\n"), Some(ContainerMemory { limit: 1000, available: 580 }));
        assert_eq!(under("400\n"), Some(ContainerMemory { limit: 400, available: 0 }));
        assert_eq!(under("max\n"), None);
    }

    #[test]
    fn in_cgroup_v1_the_groups_below_count_too() {
        let statistics = "inactive_anon 1\nactive_anon 2\nunevictable 3\ntotal_inactive_anon 90\n\
                          total_active_anon 30\ntotal_inactive_file 500\ntotal_unevictable 300\n";
        let under =
            |limit| read([("memory/memory.limit_in_bytes", limit), ("memory/memory.stat", statistics)]);
        assert_eq!(under("1000\n"), Some(ContainerMemory { limit: 1000, available: 580 }));
        assert_eq!(under("9223372036854771712\n"), None);
    }
}
