//! Finds the GPUs, and says what each is and whether this build can use it.

use std::ffi::c_char;

use serde::{Deserialize, Serialize};

use super::driver::{Context, Result, check, fetch};
use super::images::{built_targets, image, target_for};
use super::libcuda::{self as sys, CUdevice_attribute::*, CUresult};
use crate::DeviceError;

/// The kernels are compiled with CUDA 13.0, which came with driver 580.
const MIN_DRIVER: u32 = 13_000;

#[derive(Clone, Debug)]
pub enum Discovery {
    /// There is no `libcuda`.
    NoDriver,
    /// What the loader found under the driver's name is the CUDA toolkit's stub for linking.
    Stub,
    /// The driver sees no GPU.
    NoGpu,
    /// The driver is there and does not work.
    Broken(DeviceError),
    /// In the driver's order. Any of them may still be `unusable`.
    Found(Vec<Gpu>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: usize,
    pub name: String,
    /// The compute capability without its point: 121 on a GB10.
    pub sm: u32,
    pub sm_count: usize,
    pub memory: u64,
    /// Whether it shares the host's memory.
    pub integrated: bool,
    /// Whether it can read any page of the process, which `Placement::Mapped` needs.
    pub pageable_access: bool,
    /// The newest CUDA that the driver runs: 13000 for 13.0.
    pub driver_version: u32,
}

/// Works in a build without kernels too, so that such a build can say what it is missing.
pub fn discover() -> Discovery {
    if !sys::is_installed() {
        return Discovery::NoDriver;
    }
    // SAFETY: the library is there, and zero is the only flag.
    let started = match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => return Discovery::NoGpu,
        CUresult::CUDA_ERROR_STUB_LIBRARY => return Discovery::Stub,
        status => check(status, "starting the driver"),
    };
    // SAFETY: the result has a place.
    let count = started.and_then(|()| fetch(0, "counting GPUs", |out| unsafe { sys::cuDeviceGetCount(out) }));
    match count.and_then(|count| (0..count).map(describe).collect::<Result<Vec<_>>>()) {
        Ok(gpus) if gpus.is_empty() => Discovery::NoGpu,
        Ok(gpus) => Discovery::Found(gpus),
        Err(error) => Discovery::Broken(error),
    }
}

fn describe(index: i32) -> Result<Gpu> {
    let doing = "asking about a GPU";
    // SAFETY: each result has a place, and the name's is longer than the driver is told.
    unsafe {
        let device = fetch(0, doing, |out| sys::cuDeviceGet(out, index))?;
        let attribute = |which| fetch(0, doing, |out| sys::cuDeviceGetAttribute(out, which, device));
        let name = fetch([0u8; 256], doing, |out| sys::cuDeviceGetName(out.cast::<c_char>(), 255, device))?;
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(Gpu {
            index: index as usize,
            name: String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default()).into(),
            sm: (10 * major + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32,
            sm_count: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            memory: fetch(0, doing, |out| sys::cuDeviceTotalMem_v2(out, device))? as u64,
            integrated: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            pageable_access: attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)? != 0,
            driver_version: fetch(0, doing, |out| sys::cuDriverGetVersion(out))? as u32,
        })
    }
}

impl Gpu {
    /// The chip of a DGX Spark.
    pub fn is_gb10(&self) -> bool {
        self.sm == 121
    }

    /// The build target whose kernels it runs, such as `120f`.
    pub fn target(&self) -> Option<&'static str> {
        target_for(self.sm)
    }

    /// Why this build cannot use it, and the cure.
    pub fn unusable(&self) -> Option<String> {
        let Self { name, sm, driver_version, .. } = self;
        let Some(target) = self.target() else {
            return Some(format!("{name} is sm_{sm}, and the kernels need sm_80 or later"));
        };
        if built_targets().next().is_none() {
            Some("this build has no CUDA kernels; build it again with nvcc 13 at hand".into())
        } else if image(target).is_none() {
            Some(format!("this build has no kernels for sm_{sm}; build it again without CUDA_TARGETS"))
        } else if *driver_version < MIN_DRIVER {
            let major = driver_version / 1000;
            let minor = driver_version % 1000 / 10;
            Some(format!(
                "the driver runs CUDA {major}.{minor}, and the kernels need 13.0; install driver 580 or later"
            ))
        } else {
            None
        }
    }

    /// Whether a kernel can start while the one before it ends.
    pub fn has_dependent_launch(&self) -> bool {
        matches!(self.target(), Some("90a" | "100a" | "120f"))
    }

    /// What the driver counts as free. On an integrated GPU that leaves out the page cache.
    pub fn free_memory(&self) -> Result<u64> {
        Context::open(self.index)?.free_memory()
    }
}
