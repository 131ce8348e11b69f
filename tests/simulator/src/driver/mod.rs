//! One GPU and its primary context.

mod capture;
mod clock;
mod collectives;
mod copies;
mod launch;
mod modules;
mod report;
mod streams;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

pub use capture::CaptureMode;
pub(crate) use collectives::Collective;
pub use launch::Launch;
use report::Log;

use crate::error::{Code, Error, Result, ensure};
use crate::mapping::{Mapping, host_ranges};
use crate::memory::{Kind, Memory, POISON};
use crate::model::Model;
use crate::settings::Settings;
use crate::timing::Picoseconds;

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(transparent)]
        pub struct $name(u64);
    )*};
}
handles!(Stream, Event, Module, Function, Graph);

impl Graph {
    pub(crate) const NULL: Self = Self(0);
}

/// A handle that was never used before, so that a stale one is always noticed.
pub(crate) fn fresh() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

fn stale(what: &str) -> Error {
    Code::InvalidHandle.because(format!("the {what} was destroyed, or is not of this context"))
}

pub struct Gpu {
    context: u64,
    settings: Settings,
    memory: Memory,
    /// The allocations that were made in stream order.
    pooled: HashSet<u64>,
    log: Log,
    /// The fault that has poisoned the context.
    sticky: Option<Error>,
    /// When the host makes its calls. Only a wait for a stream moves it on.
    host_time: Picoseconds,
    queues: BTreeMap<Stream, streams::Queue>,
    events: HashMap<Event, streams::Marker>,
    captures: Vec<capture::Capture>,
    graphs: HashMap<Graph, capture::Recording>,
    modules: HashMap<Module, modules::Loaded>,
    functions: HashMap<Function, modules::Entry>,
    transfers: copies::Transfers,
    launches: launch::Tally,
}

/// What outlasts a context in its process.
#[derive(Default)]
pub struct Aftermath {
    sticky: Option<Error>,
    launches: launch::Tally,
}

impl Gpu {
    pub fn end(self) -> Aftermath {
        Aftermath { sticky: self.sticky, launches: self.launches }
    }

    /// A later context of the same process.
    pub fn after(aftermath: &mut Aftermath, settings: Settings) -> Result<Self> {
        aftermath.sticky.clone().map_or(Ok(()), Err)?;
        let fresh = Self::new(settings)?;
        Ok(Self { launches: std::mem::take(&mut aftermath.launches), ..fresh })
    }

    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self {
            context: fresh(),
            memory: Memory::new(settings.total_memory(), settings.model.integrated()),
            log: Log::open(settings.log.as_deref())?,
            settings,
            pooled: HashSet::new(),
            sticky: None,
            host_time: 0,
            queues: BTreeMap::from([(Stream::LEGACY, streams::Queue::default())]),
            events: HashMap::new(),
            captures: Vec::new(),
            graphs: HashMap::new(),
            modules: HashMap::new(),
            functions: HashMap::new(),
            transfers: copies::Transfers::default(),
            launches: launch::Tally::default(),
        })
    }

    /// Tells this context from all others of the process, earlier ones on the same device included.
    pub(crate) fn context(&self) -> u64 {
        self.context
    }

    fn model(&self) -> &'static Model {
        self.settings.model
    }

    pub fn check(&self) -> Result {
        self.sticky.clone().map_or(Ok(()), Err)
    }

    /// The free and the total bytes.
    pub fn memory_info(&self) -> Result<(u64, u64)> {
        self.check().and(Ok((self.memory.capacity - self.memory.used, self.memory.capacity)))
    }

    pub fn allocate(&mut self, len: u64) -> Result<u64> {
        self.forbid_in_capture("allocating")?;
        self.reserve(len)
    }

    pub fn allocate_async(&mut self, len: u64, stream: Stream) -> Result<u64> {
        self.forbid_on_capturing(stream, "allocating")?;
        let address = if len == 0 { 0 } else { self.reserve(len)? };
        self.pooled.insert(address);
        Ok(address)
    }

    fn reserve(&mut self, len: u64) -> Result<u64> {
        ensure!(len > 0, InvalidValue, "an allocation of no bytes");
        if len > self.memory.capacity - self.memory.used {
            // Queued frees may make room.
            self.drain_all()?;
        }
        let address = self.memory.allocate(len)?;
        self.log.allocation("device", address, len);
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Result {
        if address == 0 {
            return self.check();
        }
        // CUDA promises that freeing stream-ordered memory waits for nothing.
        if self.pooled.contains(&address) { self.forbid_in_capture("free") } else { self.quiesce("free") }?;
        self.release(address)
    }

    pub fn free_async(&mut self, address: u64, stream: Stream) -> Result {
        self.forbid_on_capturing(stream, "freeing")?;
        if address == 0 {
            return Ok(());
        }
        self.memory.holding(address, 1)?;
        self.submit(stream, streams::Work::Free(address))
    }

    fn release(&mut self, address: u64) -> Result {
        self.pooled.remove(&address);
        let found = self.memory.remove(address, |kind| matches!(kind, Kind::Device(_)));
        ensure!(found, InvalidValue, "{address:#x} is not the start of a live allocation");
        Ok(())
    }

    /// Waits for all work, as the calls that unmap memory do.
    fn quiesce(&mut self, call: &str) -> Result {
        self.forbid_in_capture(call)?;
        self.log.synchronisation(call);
        self.drain_all()
    }

    pub fn allocate_pinned(&mut self, len: u64) -> Result<u64> {
        self.forbid_in_capture("allocating")?;
        ensure!(len > 0, InvalidValue, "an allocation of no bytes");
        let mut memory = Mapping::new(len as usize)?;
        // Poisoning commits the pages, so a huge buffer has only its start poisoned.
        memory.bytes()[..len.min(64 << 20) as usize].fill(POISON);
        let address = memory.start() as u64;
        self.memory.insert(address..address + len, Kind::Pinned { _memory: memory }, true);
        self.log.allocation("pinned", address, len);
        Ok(address)
    }

    pub fn free_pinned(&mut self, address: u64) -> Result {
        self.quiesce("free")?;
        let found = address == 0 || self.memory.remove(address, |kind| matches!(kind, Kind::Pinned { .. }));
        ensure!(found, InvalidValue, "{address:#x} is not the start of a live pinned allocation");
        Ok(())
    }

    /// # Safety
    /// The range must stay mapped, and be the GPU's to use, until it is unregistered.
    pub unsafe fn register(&mut self, address: u64, len: u64, read_only: bool) -> Result {
        self.forbid_in_capture("registering memory")?;
        let addresses = address..address.saturating_add(len);
        ensure!(len > 0, InvalidValue, "a range of no bytes");
        ensure!(!self.memory.overlaps(&addresses), AlreadyRegistered, "part of the range is pinned already");
        let mut covered = address;
        let mut writable = true;
        for range in host_ranges() {
            if covered < addresses.end && range.addresses.contains(&covered) {
                (covered, writable) = (range.addresses.end, writable && range.writable);
            }
        }
        ensure!(covered >= addresses.end, InvalidValue, "{covered:#x} is not mapped");
        let allowed = writable || read_only || self.model().integrated();
        ensure!(allowed, InvalidValue, "read-only memory needs CU_MEMHOSTREGISTER_READ_ONLY");
        self.memory.insert(addresses, Kind::Registered, writable && !read_only);
        self.log.allocation("registered", address, len);
        Ok(())
    }

    pub fn unregister(&mut self, address: u64) -> Result {
        self.quiesce("unregister")?;
        let found = self.memory.remove(address, |kind| matches!(kind, Kind::Registered));
        ensure!(found, NotRegistered, "{address:#x} is not the start of a registered range");
        Ok(())
    }

    /// The address at which kernels see pinned memory, which is the host's own.
    pub fn device_pointer(&mut self, address: u64) -> Result<u64> {
        self.check()?;
        let pinned = !matches!(self.memory.holding(address, 1)?.kind, Kind::Device(_));
        ensure!(pinned, InvalidValue, "{address:#x} is device memory");
        Ok(address)
    }
}
