//! Checks a launch when it is made, and runs it when its turn comes.

use std::sync::Arc;

use super::report::Report;
use super::streams::Work;
use super::{Function, Gpu, Stream};
use crate::error::{Code, Result, ensure};
use crate::machine::{self, Job};
use crate::memory::DEVICE_BASE;
use crate::model::{MAX_BLOCK, MAX_GRID, MAX_THREADS, Model, Room};
use crate::settings::Trigger;
use crate::timing::replay::Traced;
use crate::timing::{GRAPH_LAUNCH, LAUNCH};

/// How many earlier launches a dependent one is checked against.
const OVERLAP_DEPTH: usize = 8;
/// More blocks than this would take hours.
const MAX_BLOCKS: u64 = 1 << 26;

#[derive(Clone)]
pub struct Launch {
    pub function: Function,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: u32,
    /// The bytes of each parameter.
    pub arguments: Vec<Vec<u8>>,
    /// Programmatic stream serialization: it may start before the kernel before it has finished.
    pub dependent: bool,
}

impl Launch {
    /// The first eight bytes of the arguments. In a kernel that takes weights, they tell one layer from another.
    pub fn first_pointer(&self) -> u64 {
        let bytes = self.arguments.first().and_then(|argument| argument.first_chunk());
        bytes.map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }
}

/// The launches that have matched each injected fault's pattern.
#[derive(Default)]
pub struct Tally {
    corrupt: u64,
    fail: u64,
    hang: u64,
    hung: Option<Stream>,
    pub all_reduces: u64,
}

fn fires(trigger: Option<&Trigger>, kernel: &str, count: &mut u64) -> bool {
    trigger.filter(|trigger| trigger.pattern.matches(kernel)).is_some_and(|trigger| {
        *count += 1;
        *count >= trigger.launch
    })
}

impl Gpu {
    pub fn launch(&mut self, launch: Launch, stream: Stream) -> Result {
        self.check_stream(stream)?;
        self.validate(&launch, stream).map_err(|error| self.spoil(stream, error))?;
        self.submit(stream, Work::Kernel(Arc::new(launch), false))
    }

    fn validate(&mut self, launch: &Launch, stream: Stream) -> Result {
        let sm = self.model().sm;
        let follows_collective = self.follows_collective(stream);
        let entry = self.entry(launch.function)?;
        let name = &entry.kernel.name;
        let &Launch { grid, block, dynamic_shared, .. } = launch;
        let within =
            |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
        ensure!(
            within(grid, MAX_GRID),
            InvalidValue,
            "kernel {name}: the grid {grid:?} is empty or too large"
        );
        let blocks = grid.iter().map(|&size| u64::from(size)).product::<u64>();
        ensure!(
            blocks <= MAX_BLOCKS,
            NotSupported,
            "kernel {name}: {blocks} blocks are too many to simulate"
        );
        let fits = within(block, MAX_BLOCK) && block.iter().product::<u32>() <= MAX_THREADS;
        ensure!(fits, InvalidValue, "kernel {name}: the block {block:?} is empty or too large");
        let threads = block.iter().product::<u32>();
        let registers = entry.registers;
        let fits = threads.div_ceil(32) <= Model::warps_by_registers(registers);
        ensure!(
            fits,
            OutOfResources,
            "kernel {name}: {threads} threads of {registers} registers do not fit an SM"
        );
        let required = entry.kernel.source.routines[name].required_block;
        let allowed = threads <= entry.max_threads() && required.is_none_or(|required| required == block);
        ensure!(allowed, InvalidValue, "kernel {name}: the block {block:?} breaks its launch bounds");
        let limit = entry.max_dynamic_shared;
        ensure!(
            dynamic_shared <= limit,
            InvalidValue,
            "kernel {name}: {dynamic_shared} bytes of dynamic shared memory exceed its limit of {limit}, \
             which cuFuncSetAttribute raises"
        );
        let sizes = entry.kernel.parameters.iter().map(|range| range.len());
        ensure!(
            sizes.eq(launch.arguments.iter().map(Vec::len)),
            InvalidValue,
            "kernel {name}: the arguments do not fit"
        );
        ensure!(
            !launch.dependent || sm >= 90,
            NotSupported,
            "kernel {name}: dependent launch needs sm_90 or later"
        );
        ensure!(
            !(launch.dependent && follows_collective),
            NotSupported,
            "kernel {name}: a dependent launch cannot follow a collective"
        );
        Ok(())
    }

    pub(super) fn run_kernel(&mut self, stream: Stream, launch: &Launch, in_graph: bool) -> Result {
        let entry = self.entry(launch.function)?;
        let kernel = Arc::clone(&entry.kernel);
        let registers = entry.registers;
        entry.launches += 1;
        let backwards = entry.launches.is_multiple_of(2);
        let both_orders = kernel.takes_tickets && entry.compared.insert(launch.grid);
        let settings = &self.settings;
        let tally = &mut self.launches;
        let name = kernel.name.as_str();
        if tally.hung == Some(stream) || fires(settings.hang.as_ref(), name, &mut tally.hang) {
            if tally.hung.replace(stream).is_none() {
                eprintln!("GPU simulator: kernel {name} hangs, as GPUSIM_HANG asks");
            }
            return Err(Code::NotReady.because(format!("kernel {name} hangs")));
        }
        let fails = fires(settings.fail.as_ref(), name, &mut tally.fail);
        ensure!(!fails, IllegalAddress, "kernel {name} fails, as GPUSIM_FAIL asks");
        let is_spared = settings.corrupt_at.is_some_and(|pointer| pointer != launch.first_pointer());
        let is_corrupted = fires(settings.corrupt.as_ref(), name, &mut tally.corrupt) && !is_spared;
        let corruption = is_corrupted.then_some(settings.corruption);

        let mut parameters = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
        for (range, argument) in kernel.parameters.iter().zip(&launch.arguments) {
            parameters[range.clone()].copy_from_slice(argument);
        }
        let mut overlapping = std::mem::take(&mut self.queue(stream).overlapping);
        if !launch.dependent {
            overlapping.clear();
        }
        let job = Job {
            kernel: &kernel,
            grid: launch.grid,
            block: launch.block,
            dynamic_shared: launch.dynamic_shared,
            parameters: &parameters,
            predecessors: &overlapping,
            corruption,
            sm_count: self.model().sm_count,
            detailed: self.log.is_on(),
            traced: self.is_timed(),
            cache_bytes: self.model().cache_bytes(),
            backwards,
            both_orders: both_orders && corruption.is_none(),
        };
        let mut finished = machine::run(job, &mut self.memory)?;

        if job.traced {
            let threads = launch.block.iter().product();
            let room = Room::of_block(threads, registers, kernel.static_shared + launch.dynamic_shared);
            let counted =
                Report::new(self.model(), &kernel, registers, launch, in_graph, &finished).counted();
            let traced = Traced { blocks: std::mem::take(&mut finished.traces), room };
            self.queue(stream).clock.add_launch(
                traced,
                counted,
                if in_graph { GRAPH_LAUNCH } else { LAUNCH },
            );
        }
        for page in
            finished.footprint.pages.iter().filter(|page| page.writes.is_some() && page.address < DEVICE_BASE)
        {
            if let Some(region) = self.memory.region(page.allocation.start) {
                region.device_writes += 1;
            }
        }
        let kept = if finished.shields_predecessors { 0 } else { OVERLAP_DEPTH - 1 };
        overlapping.drain(..overlapping.len().saturating_sub(kept));
        finished.footprint.shrink();
        overlapping.push(finished.footprint);
        self.queue(stream).overlapping = overlapping;
        Ok(())
    }
}
