//! libcuda's C interface, under the names and with the arguments of CUDA 13.0's `cuda.h`.

mod context;
mod memory;
mod modules;
mod nccl;
mod streams;

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use crate::driver::{Aftermath, Gpu};
use crate::error::{Code, Result, ensure};
use crate::settings::Settings;

/// Exports functions that return a `CUresult`. A pointer argument is null or as `cuda.h` describes it.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $ty),*) -> u32 {
            $crate::api::call(stringify!($name), || $body)
        }
    )*};
}
use exports;

/// Where the caller wants a result.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn put(&self, value: T) -> Result {
        ensure!(!self.0.is_null(), InvalidValue, "a null pointer for a result");
        // SAFETY: only C callers make an `Out`, and they promise a valid place.
        unsafe { self.0.write(value) };
        Ok(())
    }

    fn put_if_wanted(&self, value: T) -> Result {
        if self.0.is_null() { Ok(()) } else { self.put(value) }
    }
}

#[derive(Default)]
struct Device {
    /// The primary context, while it is retained.
    gpu: Option<Gpu>,
    aftermath: Aftermath,
    retained: u32,
    flags: u32,
}

struct Driver {
    settings: Settings,
    devices: Vec<Device>,
    _nodes: Vec<File>,
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);

thread_local! {
    /// The device whose primary context is current.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

fn with_driver<T>(work: impl FnOnce(&mut Driver) -> Result<T>) -> Result<T> {
    let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
    work(driver.as_mut().ok_or_else(|| Code::NotInitialized.because("cuInit has not succeeded"))?)
}

fn with_gpu<T>(work: impl FnOnce(&mut Gpu) -> Result<T>) -> Result<T> {
    with_driver(|driver| {
        let gpu = CURRENT.get().and_then(|device| driver.devices[device].gpu.as_mut());
        work(gpu.ok_or_else(|| Code::InvalidContext.because("this thread has no current context"))?)
    })
}

fn check_flags(flags: u32, known: u32) -> Result {
    ensure!(flags & !known == 0, InvalidValue, "the flags {flags:#x} are invalid or not simulated");
    Ok(())
}

/// Prints an error. A sticky one comes back from every call, and is told once.
fn report(name: &str, error: &impl Display, cause: &str) {
    static LAST_CAUSE: Mutex<String> = Mutex::new(String::new());
    let mut last = LAST_CAUSE.lock().unwrap_or_else(PoisonError::into_inner);
    if *last != cause {
        eprintln!("GPU simulator: {name}: {error}");
        *last = cause.into();
    }
}

fn park_for_ever() -> ! {
    loop {
        std::thread::park();
    }
}

fn call(name: &str, body: impl FnOnce() -> Result) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    let Err(error) = outcome.unwrap_or_else(|_| Err(Code::Unknown.because("the simulator panicked"))) else {
        return 0;
    };
    if error.code == Code::NotReady {
        // Only a hung kernel leaves a blocking call not ready. No lock is held, so other threads go on.
        if !name.contains("Query") && !name.contains("Elapsed") {
            park_for_ever();
        }
    } else {
        report(name, &error, &error.cause);
    }
    error.code as u32
}
