//! The few calls of the CUDA driver that we make, with owners for what they create.

use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytemuck::NoUninit;

use super::libcuda as sys;
use crate::DeviceError;

pub type Result<T> = std::result::Result<T, DeviceError>;
/// An address that kernels can use. Zero is null.
pub type Address = u64;

static HAS_FAULTED: AtomicBool = AtomicBool::new(false);

/// After a kernel's fault, CUDA works again only in a new process.
pub fn has_faulted() -> bool {
    HAS_FAULTED.load(Ordering::Relaxed)
}

pub fn check(status: sys::CUresult, doing: impl Display) -> Result<()> {
    if status == sys::CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    // The codes that cuda.h says leave the process in an inconsistent state.
    HAS_FAULTED.fetch_or(matches!(status as u32, 226 | 700 | 702 | 710 | 714..=719), Ordering::Relaxed);
    let mut meaning = null();
    // SAFETY: the result has a place. The driver leaves it null, or points it to a C string that it never frees.
    let meaning = unsafe {
        sys::cuGetErrorString(status, &mut meaning);
        if meaning.is_null() { c"unknown" } else { CStr::from_ptr(meaning) }
    };
    let message = format!("CUDA failed while {doing}: {} ({status:?})", meaning.to_string_lossy());
    Err(match status {
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => DeviceError::GpuOutOfMemory(message),
        _ => DeviceError::Driver(message),
    })
}

/// For a call whose first argument is where it puts its result.
pub fn fetch<T>(mut value: T, doing: &str, call: impl FnOnce(*mut T) -> sys::CUresult) -> Result<T> {
    check(call(&mut value), doing).map(|()| value)
}

/// A GPU's primary context, and the one stream on which all our work runs.
pub struct Context {
    device: sys::CUdevice,
    context: sys::CUcontext,
    stream: sys::CUstream,
    /// Copies from and to pinned memory are numbered from 1, in the stream's order. This is the last one's number.
    copies_queued: AtomicU64,
    /// The number of the last such copy that is known to have ended, which spares a second wait for it.
    copies_ended: AtomicU64,
}

// SAFETY: the driver's handles may be used from any thread that has made the context current.
unsafe impl Send for Context {}
// SAFETY: the driver locks them itself.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(index: usize) -> Result<Arc<Self>> {
        let doing = "opening the GPU";
        // SAFETY: each call gets a place for its result, and handles that the one before made.
        unsafe {
            let device = fetch(0, doing, |out| sys::cuDeviceGet(out, index as i32))?;
            let context = fetch(null_mut(), doing, |out| sys::cuDevicePrimaryCtxRetain(out, device))?;
            let mut opened = Self {
                device,
                context,
                stream: null_mut(),
                copies_queued: AtomicU64::new(0),
                copies_ended: AtomicU64::new(0),
            };
            opened.enter()?;
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            opened.stream = fetch(null_mut(), doing, |out| sys::cuStreamCreate(out, flags))?;
            Ok(Arc::new(opened))
        }
    }

    /// Must come before any other call from a thread.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained.
        check(unsafe { sys::cuCtxSetCurrent(self.context) }, "entering the GPU's context")
    }

    /// For NCCL, which queues its own kernels.
    pub fn stream(&self) -> sys::CUstream {
        self.stream
    }

    pub fn synchronize(&self) -> Result<()> {
        let last_copy = self.copies_queued.load(Ordering::Relaxed);
        // SAFETY: the stream is alive.
        check(unsafe { sys::cuStreamSynchronize(self.stream) }, "running kernels")?;
        self.copies_ended.fetch_max(last_copy, Ordering::Relaxed);
        Ok(())
    }

    /// Lets queued work end before something that it uses is freed. After a failure none is left.
    fn drain(&self) {
        let _ = self.enter().and_then(|()| self.synchronize());
    }

    pub fn free_memory(&self) -> Result<u64> {
        let mut total = 0;
        // SAFETY: both results have a place.
        fetch(0, "asking for free memory", |free| unsafe { sys::cuMemGetInfo_v2(free, &mut total) })
            .map(|free| free as u64)
    }

    pub fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the driver checks both ranges against its allocations.
        check(unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream) }, "copying on the GPU")
    }

    pub fn zero(&self, start: Address, bytes: usize) -> Result<()> {
        // SAFETY: the driver checks the range against its allocations.
        check(unsafe { sys::cuMemsetD8Async(start, 0, bytes, self.stream) }, "clearing memory")
    }

    /// With `dependent`, the kernel may start while the one before it still runs (programmatic dependent launch).
    ///
    /// # Safety
    /// `argument` must be the kernel's own struct, and all that it points to must outlive the launch.
    pub unsafe fn launch(&self, launch: Launch<'_>, argument: &impl NoUninit, dependent: bool) -> Result<()> {
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: 1,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.stream,
            attrs: if dependent { &mut attribute } else { null_mut() },
            numAttrs: dependent.into(),
        };
        let mut arguments = [std::ptr::from_ref(argument).cast_mut().cast()];
        let Function { handle, name, .. } = launch.function;
        // SAFETY: the driver copies the argument before it returns, and the caller vouches for its contents.
        let status = unsafe { sys::cuLaunchKernelEx(&config, *handle, arguments.as_mut_ptr(), null_mut()) };
        check(status, format_args!("launching {name}"))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made in the context holds it alive, and so is gone by now.
        unsafe {
            if !self.stream.is_null() {
                self.drain();
                sys::cuStreamDestroy_v2(self.stream);
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub function: &'a Function,
    pub grid: [usize; 2],
    pub threads: usize,
    /// The dynamic shared memory of each block.
    pub shared_bytes: usize,
}

pub struct Function {
    handle: sys::CUfunction,
    pub name: &'static str,
    /// The most dynamic shared memory that a launch may give a block.
    pub shared_bytes: usize,
}

// SAFETY: as for `Context`.
unsafe impl Send for Function {}

/// Defines an owner of one of the driver's handles.
macro_rules! owner {
    ($name:ident, $handle:ty, $free:ident) => {
        pub struct $name {
            context: Arc<Context>,
            handle: $handle,
        }

        // SAFETY: as for `Context`.
        unsafe impl Send for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                self.context.drain();
                // SAFETY: the handle is ours, and no work that uses it is left.
                unsafe { sys::$free(self.handle) };
            }
        }
    };
}

owner!(Module, sys::CUmodule, cuModuleUnload);
owner!(Allocation, Address, cuMemFree_v2);
owner!(HostAllocation, *mut std::ffi::c_void, cuMemFreeHost);
owner!(Graph, sys::CUgraphExec, cuGraphExecDestroy);
owner!(Event, sys::CUevent, cuEventDestroy_v2);

impl Module {
    pub fn load(context: &Arc<Context>, fatbin: &'static [u8]) -> Result<Self> {
        // SAFETY: it is a whole fatbin, as nvcc wrote it.
        let load = |out| unsafe { sys::cuModuleLoadData(out, fatbin.as_ptr().cast()) };
        Ok(Self { handle: fetch(null_mut(), "loading the kernels", load)?, context: context.clone() })
    }

    /// A kernel that will be launched with at most `shared_bytes` of dynamic shared memory.
    pub fn function(&self, name: &'static str, shared_bytes: usize) -> Result<Function> {
        use sys::CUfunction_attribute::*;
        let doing = format!("loading {name}");
        let text = CString::new(name).expect("names hold no NUL");
        // SAFETY: the module is loaded, and the name ends with NUL.
        unsafe {
            let handle =
                fetch(null_mut(), &doing, |out| sys::cuModuleGetFunction(out, self.handle, text.as_ptr()))?;
            let set = |attribute, value: usize| {
                check(sys::cuFuncSetAttribute(handle, attribute, value as i32), &doing)
            };
            set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)?;
            // Kernels overlap on an SM only if they agree on how much of its L1 is shared memory.
            set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            Ok(Function { handle, name, shared_bytes })
        }
    }
}

impl Allocation {
    pub fn new(context: &Arc<Context>, bytes: usize, purpose: &str) -> Result<Self> {
        let doing = format!("allocating {} MiB for {purpose}", bytes.div_ceil(1 << 20));
        // SAFETY: the result has a place.
        let handle = fetch(0, &doing, |out| unsafe { sys::cuMemAlloc_v2(out, bytes.max(1)) })?;
        Ok(Self { handle, context: context.clone() })
    }

    pub fn address(&self) -> Address {
        self.handle
    }
}

/// Page-locked host memory, which copies use some time after they are queued.
pub struct Pinned {
    memory: HostAllocation,
    len: usize,
    /// The number of the last copy from or to this memory, and an event that follows it on the stream.
    last_copy: u64,
    copied: Event,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        // SAFETY: the result has a place.
        let allocate = |out| unsafe { sys::cuMemHostAlloc(out, len, 0) };
        let handle = fetch(null_mut(), "allocating pinned memory", allocate)?;
        let memory = HostAllocation { context: context.clone(), handle };
        // SAFETY: these are the bytes just allocated.
        unsafe { handle.cast::<u8>().write_bytes(0, len) };
        let copied = Event::new(context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        Ok(Self { memory, len, last_copy: 0, copied })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Waits for the last copy from or to this memory, but for nothing that was queued after it.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        let copies_ended = &self.memory.context.copies_ended;
        if self.last_copy > copies_ended.load(Ordering::Relaxed) {
            self.copied.wait()?;
            copies_ended.fetch_max(self.last_copy, Ordering::Relaxed);
        }
        // SAFETY: the memory is ours and initialised, and no copy uses it.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.handle.cast(), self.len) })
    }

    pub fn upload(&mut self, bytes: usize, to: Address) -> Result<()> {
        assert!(bytes <= self.len);
        let HostAllocation { context, handle } = &self.memory;
        // SAFETY: the bytes are ours, and neither changed nor freed until the copy has run.
        let status = unsafe { sys::cuMemcpyHtoDAsync_v2(to, *handle, bytes, context.stream) };
        check(status, "copying to the GPU")?;
        self.record_copy()
    }

    pub fn download(&mut self, from: Address, bytes: usize) -> Result<()> {
        assert!(bytes <= self.len);
        let HostAllocation { context, handle } = &self.memory;
        // SAFETY: the bytes are ours, and neither read nor freed until the copy has run.
        let status = unsafe { sys::cuMemcpyDtoHAsync_v2(*handle, from, bytes, context.stream) };
        check(status, "copying from the GPU")?;
        self.record_copy()
    }

    fn record_copy(&mut self) -> Result<()> {
        self.last_copy = self.memory.context.copies_queued.fetch_add(1, Ordering::Relaxed) + 1;
        self.copied.record_again()
    }
}

impl Graph {
    /// Captures the launches that `queue` makes as a CUDA graph, without running them.
    pub fn capture(context: &Arc<Context>, queue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let doing = "capturing a CUDA graph";
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the capture ends whatever `queue` returns, and the template is destroyed once, after its use.
        unsafe {
            check(sys::cuStreamBeginCapture_v2(context.stream, mode), doing)?;
            let queued = queue();
            let template = fetch(null_mut(), doing, |out| sys::cuStreamEndCapture(context.stream, out));
            // A failed launch also fails the capture, and its error says more.
            let template = template.map_err(|error| queued.clone().err().unwrap_or(error))?;
            let handle = queued.and_then(|()| {
                fetch(null_mut(), doing, |out| sys::cuGraphInstantiateWithFlags(out, template, 0))
            });
            sys::cuGraphDestroy(template);
            let graph = Self { handle: handle?, context: context.clone() };
            // Otherwise the graph's first launch would pay for sending it to the GPU.
            check(sys::cuGraphUpload(graph.handle, context.stream), doing)?;
            Ok(graph)
        }
    }

    pub fn launch(&self) -> Result<()> {
        // SAFETY: whoever captured the launches vouched that what they point to outlives the graph.
        check(unsafe { sys::cuGraphLaunch(self.handle, self.context.stream) }, "replaying a graph")
    }
}

impl Event {
    fn new(context: &Arc<Context>, flags: sys::CUevent_flags) -> Result<Self> {
        // SAFETY: the result has a place.
        let create = |out| unsafe { sys::cuEventCreate(out, flags as u32) };
        Ok(Self { handle: fetch(null_mut(), "making an event", create)?, context: context.clone() })
    }

    /// Marks the end of what the stream holds now.
    pub fn record(context: &Arc<Context>) -> Result<Self> {
        let event = Self::new(context, sys::CUevent_flags::CU_EVENT_DEFAULT)?;
        event.record_again()?;
        Ok(event)
    }

    fn record_again(&self) -> Result<()> {
        // SAFETY: both handles are alive.
        check(unsafe { sys::cuEventRecord(self.handle, self.context.stream) }, "recording an event")
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        check(unsafe { sys::cuEventSynchronize(self.handle) }, "running kernels")
    }

    /// The seconds that the GPU spends on what `queue` gives it.
    pub fn time(context: &Arc<Context>, queue: impl FnOnce() -> Result<()>) -> Result<f64> {
        let start = Self::record(context)?;
        queue()?;
        Self::record(context)?.seconds_since(&start)
    }

    /// Waits for this event. `start` was recorded before it.
    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
        self.wait()?;
        // SAFETY: both events have happened.
        let elapsed = |out| unsafe { sys::cuEventElapsedTime_v2(out, start.handle, self.handle) };
        Ok(f64::from(fetch(0.0, "timing kernels", elapsed)?) / 1000.0)
    }
}
