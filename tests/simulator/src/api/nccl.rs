//! libnccl's C interface, under the names and with the arguments of NCCL 2.32's `nccl.h`.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{CURRENT, Out, park_for_ever, report, with_driver, with_gpu};
use crate::driver::{Collective, Gpu, Stream, fresh};
use crate::error::{Code, Result};
use crate::nccl::call::{Call, DataType, Operation};
use crate::nccl::communicator::{Communicator, Seat};
use crate::nccl::hub;
use crate::nccl::id::UniqueId;
use crate::nccl::status::{Failure, Outcome, Status, require};
use crate::settings::Settings;

/// `ncclSum`.
const SUM: u32 = 0;

/// The live communicators by handle. They have a lock of their own, so that one thread can ask for errors while
/// another waits in a collective with the driver's lock.
static COMMUNICATORS: Mutex<BTreeMap<u64, Arc<Communicator>>> = Mutex::new(BTreeMap::new());
/// The causes of failures, the last one last. None is freed, since a caller may still hold it.
static CAUSES: Mutex<Vec<CString>> = Mutex::new(Vec::new());

/// Exports functions that return an `ncclResult_t`. A pointer argument is null or as `nccl.h` describes it.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $ty),*) -> u32 {
            call(stringify!($name), || $body)
        }
    )*};
}

fn call(name: &str, body: impl FnOnce() -> Outcome) -> u32 {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(failure)) => fail(name, &failure),
        Err(_) => fail(name, &Status::InternalError.because("the simulator panicked")),
    }
}

/// Prints a failure, keeps its cause for `ncclGetLastError`, and gives its `ncclResult_t`.
fn fail(name: &str, failure: &Failure) -> u32 {
    report(name, failure, &failure.cause);
    let cause = CString::new(failure.cause.as_str()).unwrap_or_default();
    let mut causes = CAUSES.lock().unwrap_or_else(PoisonError::into_inner);
    if causes.last() != Some(&cause) {
        causes.push(cause);
    }
    failure.status as u32
}

fn communicators() -> MutexGuard<'static, BTreeMap<u64, Arc<Communicator>>> {
    COMMUNICATORS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn find(handle: u64) -> Outcome<Arc<Communicator>> {
    let communicator = communicators().get(&handle).cloned();
    communicator
        .ok_or_else(|| Status::InvalidArgument.because("the communicator was destroyed, or never made"))
}

/// Works on a communicator's context, whichever is current.
fn with_own_gpu<T>(communicator: &Communicator, work: impl FnOnce(&mut Gpu) -> Result<T>) -> Result<T> {
    with_driver(|driver| {
        let gpu = driver.devices[communicator.device()].gpu.as_mut();
        let gpu = gpu.filter(|gpu| gpu.context() == communicator.context);
        work(gpu.ok_or_else(|| Code::InvalidContext.because("the communicator's context was released"))?)
    })
}

/// Runs the collectives that other ranks have entered, as a GPU would without its host.
fn make_progress(communicator: &Communicator) {
    while let Some((stream, position)) = communicator.next_wanted() {
        match with_own_gpu(communicator, |gpu| gpu.run_in_background(stream, position)) {
            // The peers now wait for ever, and this rank's host may make no call that would print why.
            Err(error) if error.code != Code::NotReady => return report("a stream", &error, &error.cause),
            _ => {}
        }
    }
}

fn initialise(id: &UniqueId, rank: i32, ranks: i32) -> Outcome<u64> {
    require!((0..ranks).contains(&rank), InvalidArgument, "there is no rank {rank} among {ranks}");
    let context = with_gpu(|gpu| gpu.forbid_in_capture("making a communicator").map(|()| gpu.context()))?;
    let address = with_driver(|driver| Ok(driver.settings.nccl.address))?;
    let host = std::env::var("NCCL_HOSTID").unwrap_or_else(|_| address.to_string());
    let seat = Seat { host, device: CURRENT.get().unwrap_or_default() };
    let communicator = Communicator::join(id, rank as usize, ranks as usize, seat, context)?;
    let handle = fresh();
    communicators().insert(handle, Arc::clone(&communicator));
    std::thread::spawn(move || make_progress(&communicator));
    Ok(handle)
}

fn destroy(handle: u64) -> Outcome {
    let communicator = find(handle)?;
    let is_captured = with_own_gpu(&communicator, |gpu| {
        gpu.flush_collectives(&communicator)?;
        Ok(gpu.has_captured(&communicator))
    });
    match is_captured {
        Ok(true) => {
            let cause =
                "a graph still holds one of the communicator's collectives, and NCCL would wait for ever";
            return Err(Status::InvalidUsage.because(cause));
        }
        Err(ref error) if error.code == Code::NotReady => park_for_ever(),
        _ => {}
    }
    communicators().remove(&handle);
    communicator.close();
    is_captured?;
    Ok(())
}

fn describe(operation: Operation, count: u64, data_type: u32) -> Outcome<Call> {
    let unknown = || Status::InvalidArgument.because(format!("{data_type} is not an ncclDataType_t"));
    let data_type = DataType::from_number(data_type).ok_or_else(unknown)?;
    Ok(Call { operation, data_type, count, in_graph: false })
}

fn enqueue(collective: Collective, stream: Stream) -> Outcome {
    let communicator = &collective.communicator;
    // A lost peer fails no call: only `ncclCommGetAsyncError` tells of it.
    if let Some(failure) = communicator.async_error().filter(|failure| failure.status != Status::RemoteError)
    {
        return Err(failure);
    }
    let is_current = with_gpu(|gpu| Ok(gpu.context()))? == communicator.context;
    let device = communicator.device();
    require!(is_current, InvalidUsage, "the communicator's context, on device {device}, is not current");
    Ok(with_gpu(|gpu| gpu.collective(collective, stream))?)
}

exports! {
    fn ncclGetVersion(version: Out<i32>) {
        Ok(version.put(Settings::from_environment()?.nccl.version)?)
    }

    fn ncclGetUniqueId(id: Out<UniqueId>) {
        let address = Settings::from_environment()?.nccl.address;
        let unusable = |error| Status::SystemError.because(format!("cannot listen on {address}: {error}"));
        Ok(id.put(hub::start(address).map_err(unusable)?)?)
    }

    fn ncclCommInitRank(handle: Out<u64>, ranks: i32, id: UniqueId, rank: i32) {
        handle.put(0)?;
        Ok(handle.put(initialise(&id, rank, ranks)?)?)
    }

    fn ncclCommDestroy(handle: u64) {
        if handle == 0 { Ok(()) } else { destroy(handle) }
    }

    fn ncclCommGetAsyncError(handle: u64, status: Out<u32>) {
        let failure = find(handle)?.async_error();
        Ok(status.put(failure.map_or(0, |failure| fail("ncclCommGetAsyncError", &failure)))?)
    }

    fn ncclAllReduce(send: u64, receive: u64, count: u64, data_type: u32, reduction: u32, handle: u64, stream: Stream) {
        let call = describe(Operation::AllReduce, count, data_type)?;
        require!(reduction == SUM, InvalidArgument, "reduction {reduction} is not simulated, only ncclSum");
        let is_simulated = [DataType::BFLOAT16, DataType::FLOAT32].contains(&call.data_type);
        require!(is_simulated, InvalidArgument, "a sum of {} is not simulated", call.data_type.name());
        enqueue(Collective { communicator: find(handle)?, call, send, receive }, stream)
    }

    fn ncclAllGather(send: u64, receive: u64, count: u64, data_type: u32, handle: u64, stream: Stream) {
        let call = describe(Operation::AllGather, count, data_type)?;
        enqueue(Collective { communicator: find(handle)?, call, send, receive }, stream)
    }

    fn ncclBroadcast(send: u64, receive: u64, count: u64, data_type: u32, root: i32, handle: u64, stream: Stream) {
        let communicator = find(handle)?;
        let ranks = communicator.ranks();
        require!((0..ranks as i32).contains(&root), InvalidArgument, "there is no root {root} among {ranks} ranks");
        let call = describe(Operation::Broadcast { root: root as usize }, count, data_type)?;
        enqueue(Collective { communicator, call, send, receive }, stream)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: u32) -> *const c_char {
    Status::describe(status).as_ptr()
}

/// As in NCCL, the last error is the process's, whichever communicator is named.
#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_handle: u64) -> *const c_char {
    let causes = CAUSES.lock().unwrap_or_else(PoisonError::into_inner);
    causes.last().map_or(c"".as_ptr(), |cause| cause.as_ptr())
}
