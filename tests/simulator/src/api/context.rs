//! Initialisation, devices and primary contexts.

use std::ffi::c_char;
use std::sync::PoisonError;

use super::{CURRENT, DRIVER, Device, Driver, Out, check_flags, exports, with_driver, with_gpu};
use crate::driver::Gpu;
use crate::error::{Code, Result, ensure};
use crate::nodes;
use crate::settings::Settings;

const VERSION: i32 = 13_000;
/// A context's handle is this plus its device's ordinal.
const FIRST_CONTEXT: usize = 0x100;

fn initialise() -> Result {
    let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
    if driver.is_some() {
        return Ok(());
    }
    let settings = Settings::from_environment()?;
    if let Some(code) = settings.init_error {
        return Err(code.because("cuInit fails, as GPUSIM_FAIL_INIT asks"));
    }
    ensure!(settings.devices > 0, NoDevice, "GPUSIM_DEVICES is 0");
    let _nodes = if settings.opens_nodes { nodes::open()? } else { Vec::new() };
    let devices = (0..settings.devices).map(|_| Device::default()).collect();
    *driver = Some(Driver { settings, devices, _nodes });
    Ok(())
}

fn with_device<T>(ordinal: i32, work: impl FnOnce(&mut Device, &Settings) -> Result<T>) -> Result<T> {
    with_driver(|driver| {
        let device = driver.devices.get_mut(ordinal as usize);
        work(
            device.ok_or_else(|| Code::InvalidDevice.because(format!("there is no device {ordinal}")))?,
            &driver.settings,
        )
    })
}

fn current_device() -> Result<i32> {
    with_gpu(|_| Ok(CURRENT.get().unwrap_or_default() as i32))
}

fn describe(code: u32, text: &Out<*const c_char>, want_name: bool) -> Result {
    let described = Code::describe(code).map(|(name, meaning)| if want_name { name } else { meaning });
    text.put(described.map_or(std::ptr::null(), |text| text.as_ptr()))?;
    ensure!(described.is_some(), InvalidValue, "{code} is not a known error");
    Ok(())
}

exports! {
    fn cuInit(flags: u32) {
        check_flags(flags, 0).and_then(|()| initialise())
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.put(VERSION)
    }

    fn cuGetErrorName(code: u32, text: Out<*const c_char>) {
        describe(code, &text, true)
    }

    fn cuGetErrorString(code: u32, text: Out<*const c_char>) {
        describe(code, &text, false)
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        count.put(with_driver(|driver| Ok(driver.devices.len() as i32))?)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        with_device(ordinal, |_, _| device.put(ordinal))
    }

    fn cuDeviceGetName(name: Out<u8>, len: i32, device: i32) {
        let text = with_device(device, |_, settings| Ok(format!("{} (simulated)", settings.model.name)))?;
        ensure!(len > 0, InvalidValue, "no room for the name");
        let mut bytes = text.bytes().take(len as usize - 1).chain([0]).enumerate();
        bytes.try_for_each(|(index, byte)| Out(name.0.wrapping_add(index)).put(byte))
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) {
        let mut bytes = *b"simulated GPU \0\0";
        [bytes[14], bytes[15]] = [with_device(device, |_, settings| Ok(settings.model.sm as u8))?, device as u8];
        uuid.put(bytes)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) {
        with_device(device, |_, settings| bytes.put(settings.total_memory()))
    }

    fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) {
        let known = with_device(device, |_, settings| Ok(settings.model.attribute(attribute)))?;
        value.put(known.ok_or_else(|| Code::InvalidValue.because(format!("device attribute {attribute} is not simulated")))?)
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, ordinal: i32) {
        with_device(ordinal, |device, settings| {
            if device.gpu.is_none() {
                device.gpu = Some(Gpu::after(&mut device.aftermath, settings.clone())?);
            }
            device.retained += 1;
            context.put(FIRST_CONTEXT + ordinal as usize)
        })
    }

    fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) {
        with_device(ordinal, |device, _| {
            ensure!(device.retained > 0, InvalidContext, "the primary context is not retained");
            device.retained -= 1;
            if let Some(gpu) = device.gpu.take_if(|_| device.retained == 0) {
                device.aftermath = gpu.end();
            }
            Ok(())
        })
    }

    fn cuDevicePrimaryCtxSetFlags_v2(ordinal: i32, flags: u32) {
        check_flags(flags, 0xFF)?;
        with_device(ordinal, |device, _| {
            device.flags = flags;
            Ok(())
        })
    }

    fn cuCtxSetFlags(flags: u32) {
        check_flags(flags, 0xFF)?;
        with_device(current_device()?, |device, _| {
            device.flags = flags;
            Ok(())
        })
    }

    fn cuCtxGetFlags(flags: Out<u32>) {
        with_device(current_device()?, |device, _| flags.put(device.flags))
    }

    fn cuCtxGetCurrent(context: Out<usize>) {
        with_driver(|_| context.put(CURRENT.get().map_or(0, |device| FIRST_CONTEXT + device)))
    }

    fn cuCtxSetCurrent(context: usize) {
        let count = with_driver(|driver| Ok(driver.devices.len()))?;
        let device = context.wrapping_sub(FIRST_CONTEXT);
        ensure!(context == 0 || device < count, InvalidContext, "{context:#x} is not a context");
        CURRENT.set((context != 0).then_some(device));
        Ok(())
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        device.put(current_device()?)
    }

    fn cuCtxSynchronize() {
        with_gpu(Gpu::synchronize_all)
    }

    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        with_gpu(|_| least.put_if_wanted(0).and(greatest.put_if_wanted(-5)))
    }
}
