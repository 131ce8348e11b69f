//! Runs a test as several ranks under `tests/simulate`, each a process, and gives short ways to call NCCL there.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUstream};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, result};

use crate::rig::Plain;

// The numbers of `nccl.h`.
pub const UINT8: u32 = 1;
pub const INT32: u32 = 2;
pub const FLOAT32: u32 = 7;
pub const BFLOAT16: u32 = 9;
pub const SUM: u32 = 0;
pub const SUCCESS: u32 = 0;
pub const INVALID_ARGUMENT: u32 = 4;
pub const INVALID_USAGE: u32 = 5;
pub const REMOTE_ERROR: u32 = 6;

/// Ends a rank that has deadlocked, so that a failing test leaves no process behind.
const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId([u8; 128]);

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: i32) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

fn symbol(name: &str) -> *mut c_void {
    const RTLD_NOW: i32 = 2;
    let name = format!("{name}\0");
    // SAFETY: both names end with a zero.
    let symbol = unsafe { dlsym(dlopen(c"libnccl.so.2".as_ptr(), RTLD_NOW), name.as_ptr().cast()) };
    assert!(!symbol.is_null(), "libnccl.so.2 lacks {name}");
    symbol
}

macro_rules! nccl {
    ($(fn $function:ident = $name:ident($($argument:ident: $ty:ty),*) -> $result:ty;)*) => {$(
        pub fn $function($($argument: $ty),*) -> $result {
            type Function = extern "C" fn($($ty),*) -> $result;
            // SAFETY: the signature is that of `nccl.h`. The stand-in checks handles and device addresses.
            let function = unsafe { std::mem::transmute::<*mut c_void, Function>(symbol(stringify!($name))) };
            function($($argument),*)
        }
    )*};
}

nccl! {
    fn get_version = ncclGetVersion(version: &mut i32) -> u32;
    fn get_unique_id = ncclGetUniqueId(id: &mut UniqueId) -> u32;
    fn init_rank = ncclCommInitRank(handle: &mut u64, ranks: i32, id: UniqueId, rank: i32) -> u32;
    fn destroy = ncclCommDestroy(handle: u64) -> u32;
    fn get_async_error = ncclCommGetAsyncError(handle: u64, status: &mut u32) -> u32;
    fn get_error_string = ncclGetErrorString(status: u32) -> *const c_char;
    fn get_last_error = ncclGetLastError(handle: u64) -> *const c_char;
    fn all_reduce = ncclAllReduce(send: u64, to: u64, count: usize, ty: u32, op: u32, handle: u64, on: CUstream) -> u32;
    fn all_gather = ncclAllGather(send: u64, to: u64, count: usize, ty: u32, handle: u64, on: CUstream) -> u32;
    fn broadcast = ncclBroadcast(send: u64, to: u64, count: usize, ty: u32, root: i32, handle: u64, on: CUstream) -> u32;
}

pub fn error_string(status: u32) -> String {
    // SAFETY: NCCL gives a static C string.
    unsafe { CStr::from_ptr(get_error_string(status)) }.to_string_lossy().into_owned()
}

#[track_caller]
pub fn assert_refused(status: u32, expected: u32, cause: &str) {
    // SAFETY: NCCL gives a C string that it never frees.
    let last = unsafe { CStr::from_ptr(get_last_error(0)) }.to_string_lossy();
    assert!(
        status == expected && last.contains(cause),
        "expected {expected} and `{cause}`, got {status}: {last}"
    );
}

/// The processes of one case of a test.
pub struct Job {
    variables: Vec<Vec<(&'static str, String)>>,
}

impl Job {
    pub fn new(ranks: usize) -> Self {
        Self { variables: vec![Vec::new(); ranks] }
    }

    /// Sets a variable for one rank. Ranks start in a folder that they share, so a path may be relative.
    pub fn set(mut self, rank: usize, name: &'static str, value: &str) -> Self {
        self.variables[rank].push((name, value.into()));
        self
    }

    pub fn set_all(self, name: &'static str, value: &str) -> Self {
        (0..self.variables.len()).fold(self, |job, rank| job.set(rank, name, value))
    }

    /// Runs `body` in each rank, once all have joined a communicator.
    pub fn run(self, body: impl FnOnce(&Rank)) -> Vec<String> {
        self.run_unjoined(|mut rank| {
            assert_eq!(rank.join(rank.number, rank.ranks), SUCCESS);
            body(&rank);
        })
    }

    /// Runs this test again in each rank, and gives what each wrote to stderr. In a rank, runs `body` if this is
    /// the case that the rank was started for, and gives nothing.
    pub fn run_unjoined(self, body: impl FnOnce(Rank)) -> Vec<String> {
        thread_local!(static CASES: Cell<usize> = const { Cell::new(0) });
        let case = CASES.replace(CASES.get() + 1).to_string();
        let ranks = self.variables.len();
        if let Ok(number) = std::env::var("TEST_RANK") {
            if std::env::var("TEST_CASE").unwrap() == case {
                body(Rank::new(number.parse().unwrap(), ranks));
            }
            return Vec::new();
        }
        let folder = tempfile::tempdir().unwrap();
        let start = |(number, variables): (usize, Vec<_>)| {
            let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../simulate"));
            command.arg("sm_90").arg(std::env::current_exe().unwrap());
            command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
            command.env("TEST_RANK", number.to_string()).env("TEST_CASE", &case);
            command.env("GPUSIM_DEVICES", "4").envs(variables).current_dir(folder.path());
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let children: Vec<_> = self.variables.into_iter().enumerate().map(start).collect();
        let outputs: Vec<_> = children.into_iter().map(|child| child.wait_with_output().unwrap()).collect();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let stderrs: Vec<_> = outputs.iter().map(|output| text(&output.stderr)).collect();
        let passed =
            outputs.iter().all(|output| output.status.success() && text(&output.stdout).contains("1 passed"));
        assert!(passed, "case {case}:\n{}", stderrs.join("\n--- the next rank ---\n"));
        stderrs
    }
}

/// One process of a job. It uses the device of its own number, unless `TEST_DEVICE` names another.
pub struct Rank {
    pub number: usize,
    pub ranks: usize,
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    pub handle: u64,
}

impl Rank {
    fn new(number: usize, ranks: usize) -> Self {
        std::thread::spawn(|| {
            std::thread::sleep(DEADLINE);
            eprintln!("the rank has deadlocked");
            std::process::exit(1);
        });
        let device = std::env::var("TEST_DEVICE").map_or(number, |device| device.parse().unwrap());
        let context = CudaContext::new(device).unwrap();
        let stream = context.new_stream().unwrap();
        Self { number, ranks, context, stream, handle: 0 }
    }

    /// Calls `ncclCommInitRank` with the id that the first process makes.
    pub fn join(&mut self, rank: usize, ranks: usize) -> u32 {
        let mut id = UniqueId([0; _]);
        if self.number == 0 {
            assert_eq!(get_unique_id(&mut id), SUCCESS);
            std::fs::write("id", id.0).unwrap();
            signal("id is written");
        }
        wait_for("id is written");
        id.0.copy_from_slice(&std::fs::read("id").unwrap());
        init_rank(&mut self.handle, ranks as i32, id, rank as i32)
    }

    /// Waits until all ranks have come here, without a call to CUDA or NCCL.
    pub fn meet(&self, place: &str) {
        signal(&format!("{place} {}", self.number));
        (0..self.ranks).for_each(|rank| wait_for(&format!("{place} {rank}")));
    }

    pub fn allocate(&self, len: usize) -> u64 {
        // SAFETY: the memory is only ever reached through CUDA.
        unsafe { result::malloc_sync(len) }.unwrap()
    }

    pub fn write<T: Plain>(&self, address: u64, values: &[T]) {
        // SAFETY: CUDA copies pageable memory before it returns.
        unsafe { result::memcpy_htod_async(address, values, self.stream.cu_stream()) }.unwrap();
    }

    pub fn upload<T: Plain>(&self, values: &[T]) -> u64 {
        let address = self.allocate(size_of_val(values));
        self.write(address, values);
        address
    }

    pub fn download<T: Plain>(&self, address: u64, count: usize) -> Vec<T> {
        let mut values = vec![T::default(); count];
        // SAFETY: a copy to pageable memory has finished when the call returns, and any bytes are a `T`.
        unsafe { result::memcpy_dtoh_async(&mut values, address, self.stream.cu_stream()) }.unwrap();
        values
    }

    pub fn sum(&self, send: u64, to: u64, count: usize, ty: u32) -> u32 {
        all_reduce(send, to, count, ty, SUM, self.handle, self.stream.cu_stream())
    }

    pub fn gather(&self, send: u64, to: u64, count: usize, ty: u32) -> u32 {
        all_gather(send, to, count, ty, self.handle, self.stream.cu_stream())
    }

    pub fn broadcast(&self, send: u64, to: u64, count: usize, root: i32) -> u32 {
        broadcast(send, to, count, UINT8, root, self.handle, self.stream.cu_stream())
    }

    /// Queues a sum of one float32 in place, and gives its address.
    pub fn queue_sum(&self, value: f32) -> u64 {
        let address = self.upload(&[value]);
        assert_eq!(self.sum(address, address, 1, FLOAT32), SUCCESS);
        address
    }

    pub fn sum_of(&self, value: f32) -> f32 {
        self.download(self.queue_sum(value), 1)[0]
    }

    pub fn async_error(&self) -> u32 {
        let mut status = u32::MAX;
        assert_eq!(get_async_error(self.handle, &mut status), SUCCESS);
        status
    }

    pub fn capture(&self, work: impl FnOnce()) -> CudaGraph {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        work();
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        self.stream.end_capture(flags).unwrap().unwrap()
    }
}

pub fn signal(name: &str) {
    std::fs::write(name, "").unwrap();
}

pub fn wait_for(name: &str) {
    wait_until(|| PathBuf::from(name).exists());
}

pub fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(2));
    }
}
