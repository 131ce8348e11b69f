//! The few calls of NVIDIA's collective library that we make, as `nccl.h` describes them.
//!
//! The library is loaded when a split model first needs it, so one GPU runs without it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock};

use libloading::Library;
use serde::{Deserialize, Serialize};

use super::driver::{Address, Context, Result};
use super::libcuda::CUstream;
use crate::{DeviceError, Share};

/// The first release that was built for CUDA 13.
const MIN_VERSION: NcclVersion = NcclVersion(22_707);
const HOW_TO_INSTALL: &str = "install libnccl2 for CUDA 13 from NVIDIA's apt repository, or add the folder \
    that holds libnccl.so.2 to LD_LIBRARY_PATH";

/// Values of `ncclResult_t`, `ncclDataType_t` and `ncclRedOp_t`.
const SUCCESS: c_int = 0;
const UINT8: c_int = 1;
const BFLOAT16: c_int = 9;
const SUM: c_int = 0;

type Comm = *mut c_void;

/// What the ranks of a group find each other by. The first rank makes it.
#[repr(C)]
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct UniqueId([[u8; 32]; 4]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub struct NcclVersion(c_int);

/// Defines `Functions`, with a field for each of the library's functions.
macro_rules! functions {
    ($($name:ident($($kind:ty),*) -> $result:ty;)+) => {
        #[expect(non_snake_case, reason = "the library's own names")]
        struct Functions {
            $($name: unsafe extern "C" fn($($kind),*) -> $result,)+
            _library: Library,
        }

        impl Functions {
            fn load() -> std::result::Result<Self, libloading::Error> {
                // SAFETY: loading NVIDIA's library runs only its own initialisers, each symbol has the signature that
                // nccl.h gives it, and the library stays loaded beside the pointers.
                unsafe {
                    let library = Library::new("libnccl.so.2")?;
                    Ok(Self { $($name: *library.get(stringify!($name))?,)+ _library: library })
                }
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRank(*mut Comm, c_int, UniqueId, c_int) -> c_int;
    ncclCommGetAsyncError(Comm, *mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Comm) -> *const c_char;
    ncclAllReduce(Address, Address, usize, c_int, c_int, Comm, CUstream) -> c_int;
    ncclAllGather(Address, Address, usize, c_int, Comm, CUstream) -> c_int;
    ncclBroadcast(Address, Address, usize, c_int, c_int, Comm, CUstream) -> c_int;
}

fn functions() -> Result<&'static Functions> {
    static FUNCTIONS: LazyLock<std::result::Result<Functions, libloading::Error>> =
        LazyLock::new(Functions::load);
    FUNCTIONS.as_ref().map_err(|error| {
        // The loader's own words are in the source of the error.
        let cause = std::error::Error::source(error).unwrap_or(error);
        DeviceError::Refused(format!(
            "a split model needs NCCL, which does not load ({cause}); {HOW_TO_INSTALL}"
        ))
    })
}

impl Functions {
    fn check(&self, status: c_int, doing: &str) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: both give C strings that the library owns, and the last error is asked for without a communicator.
        let [meaning, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(DeviceError::Failed(format!("NCCL failed while {doing}: {meaning} ({})", detail.trim())))
    }
}

impl NcclVersion {
    /// Loads the library, and refuses one that is missing or too old.
    pub fn installed() -> Result<Self> {
        let nccl = functions()?;
        let mut version = Self(0);
        // SAFETY: the result has a place.
        nccl.check(unsafe { (nccl.ncclGetVersion)(&mut version.0) }, "giving its version")?;
        if version < MIN_VERSION {
            return Err(DeviceError::Refused(format!(
                "a split model needs NCCL {MIN_VERSION} or later, and this is {version}; {HOW_TO_INSTALL}"
            )));
        }
        Ok(version)
    }
}

impl fmt::Display for NcclVersion {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Before 2.9 the minor version had one digit.
        let major = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(out, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

impl UniqueId {
    /// The library starts to listen for the other ranks, on a port of its own choice.
    pub fn new() -> Result<Self> {
        let nccl = functions()?;
        let mut id = Self([[0; 32]; 4]);
        // SAFETY: the result has a place.
        nccl.check(unsafe { (nccl.ncclGetUniqueId)(&mut id) }, "opening a port for the other ranks")?;
        Ok(id)
    }
}

/// One rank's end of its group. Its collectives are queued on the context's stream, and all work in place.
///
/// It is never destroyed. That can wait for ever for a rank that is gone, so a rank leaves by ending its process.
pub struct Communicator {
    nccl: &'static Functions,
    comm: Comm,
    context: Arc<Context>,
    rank: usize,
}

// SAFETY: NCCL lets any thread use a communicator, if only one does at a time.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Returns once every rank has called it. `context` must be current.
    pub fn join(context: &Arc<Context>, id: UniqueId, share: Share) -> Result<Self> {
        let nccl = functions()?;
        let mut comm = null_mut();
        // SAFETY: the result has a place.
        let status =
            unsafe { (nccl.ncclCommInitRank)(&mut comm, share.ranks as c_int, id, share.rank as c_int) };
        nccl.check(status, "connecting the ranks")?;
        Ok(Self { nccl, comm, context: context.clone(), rank: share.rank })
    }

    /// Leaves every rank the sums of all ranks' `count` values of BF16.
    ///
    /// # Safety
    /// The values must be in the GPU's memory until the work has run, as must those of the other collectives.
    pub unsafe fn all_reduce(&self, values: Address, count: usize) -> Result<()> {
        let stream = self.context.stream();
        // SAFETY: the handles are alive, and the caller vouches for the memory.
        let status =
            unsafe { (self.nccl.ncclAllReduce)(values, values, count, BFLOAT16, SUM, self.comm, stream) };
        self.nccl.check(status, "summing the ranks' results")
    }

    /// `parts` has `part_bytes` for each rank. Each rank has filled its own part, and gets the others.
    ///
    /// # Safety
    /// As for `all_reduce`.
    pub unsafe fn all_gather(&self, parts: Address, part_bytes: usize) -> Result<()> {
        let own = parts + (self.rank * part_bytes) as u64;
        let stream = self.context.stream();
        // SAFETY: the handles are alive, and the caller vouches for the memory.
        let status = unsafe { (self.nccl.ncclAllGather)(own, parts, part_bytes, UINT8, self.comm, stream) };
        self.nccl.check(status, "gathering the ranks' results")
    }

    /// Gives every rank the first rank's bytes.
    ///
    /// # Safety
    /// As for `all_reduce`.
    pub unsafe fn broadcast(&self, start: Address, bytes: usize) -> Result<()> {
        let stream = self.context.stream();
        // SAFETY: the handles are alive, and the caller vouches for the memory.
        let status = unsafe { (self.nccl.ncclBroadcast)(start, start, bytes, UINT8, 0, self.comm, stream) };
        self.nccl.check(status, "sending to the other ranks")
    }

    /// Fails if a link has broken. The stream shows no such error, and its collectives may have ended with any values.
    pub fn check(&self) -> Result<()> {
        let doing = "exchanging results with the other ranks";
        let mut status = SUCCESS;
        // SAFETY: the communicator is alive, and the result has a place.
        self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(self.comm, &mut status) }, doing)?;
        self.nccl.check(status, doing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_the_version_code_are_read() {
        assert_eq!([23_207, 2708].map(|code| NcclVersion(code).to_string()), ["2.32.7", "2.7.8"]);
    }
}
