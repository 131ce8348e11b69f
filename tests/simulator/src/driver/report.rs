//! The log of what was counted.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::fmt::{self, Display};
use std::fs::File;
use std::io::Write;
use std::path::Path;

use super::{Gpu, Launch};
use crate::decode::Kernel;
use crate::error::{Code, Result};
use crate::machine::Finished;
use crate::machine::counters::BlockCounts;
use crate::memory::PageBits;
use crate::model::{BUS_RATE, Model};
use crate::nccl::call::Call;
use crate::timing::replay::Times;
use crate::timing::{NANOSECOND, Picoseconds, SCHEDULERS, SM_BYTES_PER_CYCLE};

/// Nanoseconds.
const TRANSFER_TIME: u64 = 1500;

impl Gpu {
    pub(super) fn transfer_time(&self, len: u64, with_host: bool) -> u64 {
        let model = self.model();
        let rate = if with_host && !model.integrated() {
            BUS_RATE
        } else {
            u64::from(model.gigabytes_per_second) / 2
        };
        TRANSFER_TIME + len / rate
    }
}

/// What a launch did to one allocation.
#[derive(Default)]
struct Traffic {
    len: u64,
    read: u64,
    written: u64,
    sectors: u64,
    missed: u64,
}

#[derive(Clone, Copy, Default)]
struct Sm {
    bytes: u64,
    copied: u64,
    /// Averaged over the whole launch, the time in which it stands idle included.
    in_flight: u64,
}

/// Each SM has `occupancy` places. Blocks fill one place of every SM, then the next, and then whichever is free first.
fn schedule(model: &Model, blocks: &[BlockCounts], warps: u32, occupancy: u32) -> Vec<Sm> {
    let mut sms = vec![Sm::default(); model.sm_count as usize];
    let places = (sms.len() * occupancy.max(1) as usize).min(blocks.len());
    let mut free_at: BinaryHeap<_> = (0..places).map(|place| Reverse((0, place))).collect();
    let mut end = 1;
    for block in blocks {
        let issue = block.instructions / (SCHEDULERS as u64).min(warps.into());
        let cycles = issue.max(block.mma * u64::from(model.mma_cycles)).max(block.bytes / SM_BYTES_PER_CYCLE);
        let Reverse((time, place)) = &mut *free_at.peek_mut().expect("a block has a place");
        *time += cycles;
        end = end.max(*time);
        let sm = &mut sms[*place % model.sm_count as usize];
        sm.bytes += block.bytes;
        sm.copied += block.copied;
        sm.in_flight += block.in_flight * cycles;
    }
    sms.into_iter().map(|sm| Sm { in_flight: sm.in_flight / end, ..sm }).collect()
}

/// What the log says of a launch, apart from its times.
pub struct Counted {
    members: String,
    /// How many of its blocks the GPU holds at once.
    places: u64,
}

pub struct Report<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    finished: &'a Finished,
    in_graph: bool,
    registers: u32,
    occupancy: u32,
    traffic: BTreeMap<u64, Traffic>,
    sms: Vec<Sm>,
}

impl<'a> Report<'a> {
    pub fn new(
        model: &Model,
        kernel: &'a Kernel,
        registers: u32,
        launch: &'a Launch,
        in_graph: bool,
        finished: &'a Finished,
    ) -> Self {
        let count = |bits: PageBits| bits.iter().map(|word| u64::from(word.count_ones())).sum::<u64>();
        let mut traffic = BTreeMap::<u64, Traffic>::new();
        for page in &finished.footprint.pages {
            let traffic = traffic.entry(page.allocation.start).or_default();
            traffic.len = page.allocation.end - page.allocation.start;
            traffic.read += count(page.read);
            traffic.written += count(page.written());
            if let Some(sectors) = finished.counters.sectors.get(&page.address) {
                traffic.sectors += sectors.asked;
                traffic.missed += sectors.missed;
            }
        }
        let threads = launch.block.iter().product::<u32>();
        let occupancy = model.occupancy(threads, registers, kernel.static_shared + launch.dynamic_shared);
        let sms = schedule(model, &finished.counters.blocks, threads.div_ceil(32), occupancy);
        Self { kernel, launch, finished, in_graph, registers, occupancy, traffic, sms }
    }

    pub fn counted(&self) -> Counted {
        Counted { members: self.to_string(), places: self.sms.len() as u64 * u64::from(self.occupancy) }
    }
}

/// JSON members. Kernel names are PTX identifiers, which need no escapes.
impl Display for Report<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernel = self.kernel;
        let launch = self.launch;
        let counters = &self.finished.counters;
        let by_block = |field: fn(&BlockCounts) -> u64| counters.blocks.iter().map(field).collect::<Vec<_>>();
        let by_sm = |field: fn(&Sm) -> u64| self.sms.iter().map(field).collect::<Vec<_>>();
        let total = |field: fn(&Traffic) -> u64| self.traffic.values().map(field).sum::<u64>();
        let in_loops = counters.conflicts.iter().filter(|&(&step, _)| kernel.is_in_loop(step));
        let mut by_line = BTreeMap::<String, u64>::new();
        for (&step, &count) in &counters.conflicts {
            *by_line.entry(kernel.steps[step].line.to_string()).or_default() += count;
        }
        let members: [(&str, &dyn fmt::Debug); 23] = [
            ("kernel", &kernel.name),
            ("first_pointer", &launch.first_pointer()),
            ("grid", &launch.grid),
            ("block", &launch.block),
            ("shared_bytes", &(kernel.static_shared + launch.dynamic_shared)),
            ("registers", &self.registers),
            ("blocks_per_sm", &self.occupancy),
            ("dependent", &launch.dependent),
            ("in_graph", &self.in_graph),
            ("instructions", &by_block(|block| block.instructions).iter().sum::<u64>()),
            ("mma", &by_block(|block| block.mma).iter().sum::<u64>()),
            ("bytes_read", &total(|traffic| traffic.read)),
            ("bytes_written", &total(|traffic| traffic.written)),
            ("sectors", &total(|traffic| traffic.sectors)),
            ("sectors_missed", &total(|traffic| traffic.missed)),
            ("bank_conflicts", &counters.conflicts.values().sum::<u64>()),
            ("bank_conflicts_in_loops", &in_loops.map(|(_, count)| count).sum::<u64>()),
            ("bank_conflicts_by_line", &by_line),
            ("sm_bytes", &by_sm(|sm| sm.bytes)),
            ("sm_bytes_copied", &by_sm(|sm| sm.copied)),
            ("sm_bytes_in_flight", &by_sm(|sm| sm.in_flight)),
            ("block_bytes", &by_block(|block| block.bytes)),
            ("block_mma", &by_block(|block| block.mma)),
        ];
        for (name, value) in members {
            write!(out, "\"{name}\": {value:?}, ")?;
        }
        let allocations =
            self.traffic.iter().map(|(address, Traffic { len, read, written, sectors, missed })| {
                format!(
                    "{{\"address\": \"{address:#x}\", \"bytes\": {len}, \"bytes_read\": {read}, \
                 \"bytes_written\": {written}, \"sectors\": {sectors}, \"sectors_missed\": {missed}}}"
                )
            });
        write!(out, "\"allocations\": [{}]", allocations.collect::<Vec<_>>().join(", "))
    }
}

pub struct Log(Option<File>);

impl Log {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            let file = File::options().create(true).append(true).open(path);
            file.map_err(|error| {
                Code::OperatingSystem.because(format!("GPUSIM_LOG={}: {error}", path.display()))
            })
        };
        path.map(open).transpose().map(Self)
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    fn write(&self, event: &str, members: impl Display) {
        if let Some(mut file) = self.0.as_ref() {
            let line = format!("{{\"event\": \"{event}\", {members}}}\n");
            file.write_all(line.as_bytes()).expect("GPUSIM_LOG cannot be written");
        }
    }

    /// `earlier_end` is when the work before the launch ended.
    pub fn launch(&self, counted: &Counted, earlier_end: Picoseconds, times: Times) {
        let when_full = (times.in_blocks / counted.places).max(times.memory);
        let [end, added, memory, when_full] =
            [times.end, times.end - earlier_end, times.memory, when_full].map(|time| time / NANOSECOND);
        self.write(
            "launch",
            format_args!(
                "\"ends_at\": {end}, \"nanoseconds\": {added}, \"memory_nanoseconds\": {memory}, \
                 \"nanoseconds_when_full\": {when_full}, {}",
                counted.members
            ),
        );
    }

    pub fn collective(&self, call: &Call, added: Picoseconds, end: Picoseconds) {
        self.write(
            "collective",
            format_args!(
                "\"kind\": \"{}\", \"bytes\": {}, \"in_graph\": {}, \"nanoseconds\": {}, \"ends_at\": {}",
                call.kind(),
                call.send_bytes(),
                call.in_graph,
                added / NANOSECOND,
                end / NANOSECOND
            ),
        );
    }

    pub fn graph_launch(&self, kernels: usize) {
        self.write("graph_launch", format_args!("\"kernels\": {kernels}"));
    }

    pub fn synchronisation(&self, call: &str) {
        self.write("synchronize", format_args!("\"call\": \"{call}\""));
    }

    pub fn allocation(&self, kind: &str, address: u64, len: u64) {
        self.write(
            "allocate",
            format_args!("\"kind\": \"{kind}\", \"address\": \"{address:#x}\", \"bytes\": {len}"),
        );
    }

    pub fn transfer(&self, len: u64) {
        self.write("copy", format_args!("\"bytes\": {len}"));
    }
}
