//! Chooses one GPU among those that the driver reports, or says why there is none.

use std::fs;
use std::path::Path;

use super::GpuOptions;
use crate::cuda::{Discovery, Gpu};
use crate::{Decision, DeviceError, Subject};

const WAY_OUT: &str = "or use --device cpu to run without it";
/// Left by Docker, Podman, systemd and Kubernetes.
const CONTAINER_MARKS: [&str; 4] =
    ["/.dockerenv", "/run/.containerenv", "/run/systemd/container", "/run/secrets/kubernetes.io"];

/// What the system shows of NVIDIA GPUs without the help of `libcuda`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cards {
    None,
    /// A container sees its host's bus, and this one was not given the card.
    KeptByTheHost,
    Present,
}

impl Cards {
    pub fn of_this_machine() -> Self {
        // NVIDIA's PCI vendor id, and the class of display controllers.
        let is_gpu = |device: fs::DirEntry| {
            let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
            read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
        };
        if Path::new("/dev/nvidiactl").exists() {
            Self::Present
        } else if !fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(is_gpu) {
            Self::None
        } else if CONTAINER_MARKS.iter().any(|mark| Path::new(mark).exists()) {
            Self::KeptByTheHost
        } else {
            Self::Present
        }
    }
}

#[derive(Debug)]
pub enum Found {
    /// `decisions` name this GPU, and any others that go unused.
    Gpu {
        gpu: Gpu,
        /// The usable GPUs of its kind from it on, which a model could be split over.
        alike: usize,
        decisions: Vec<Decision>,
    },
    Nothing {
        reason: &'static str,
    },
}

/// A GPU that is there and cannot be used is an error.
pub fn choose_gpu(discovery: Discovery, cards: Cards, options: &GpuOptions) -> Result<Found, DeviceError> {
    let index = options.index;
    let refuse = |cause: &str| Err(DeviceError::Refused(format!("cannot use the GPU: {cause}, {WAY_OUT}")));
    let gpus = match (discovery, cards) {
        (Discovery::Found(gpus), _) => gpus,
        (Discovery::Broken(error), _) => return refuse(&format!("{error}; see what nvidia-smi says")),
        (Discovery::NoDriver | Discovery::Stub, Cards::None) => {
            return Ok(Found::Nothing { reason: "there is no NVIDIA driver" });
        }
        (Discovery::NoGpu, Cards::None) => {
            return Ok(Found::Nothing { reason: "the NVIDIA driver sees no GPU" });
        }
        (Discovery::NoDriver | Discovery::Stub, Cards::KeptByTheHost) => {
            return Ok(Found::Nothing {
                reason: "the host has an NVIDIA card, but this container was not given it",
            });
        }
        (Discovery::NoDriver, Cards::Present) => {
            return refuse("libcuda.so.1 is missing; install NVIDIA's driver 580 or later");
        }
        (Discovery::Stub, Cards::Present) => {
            return refuse(
                "libcuda.so.1 is the CUDA toolkit's stub; take its `stubs` folder off LD_LIBRARY_PATH",
            );
        }
        (Discovery::NoGpu, _) => {
            return refuse("the driver does not see it; look at nvidia-smi and CUDA_VISIBLE_DEVICES");
        }
    };
    let first_usable = gpus.iter().position(|gpu| gpu.unusable().is_none());
    let Some(gpu) = gpus.get(index.or(first_usable).unwrap_or(0)) else {
        let list: Vec<_> = gpus.iter().map(|gpu| format!("{} for {}", gpu.index, gpu.name)).collect();
        return refuse(&format!("device.index names none; set it to {}", list.join(" or ")));
    };
    if let Some(reason) = gpu.unusable() {
        return refuse(&reason);
    }
    let is_alike = |other: &&Gpu| other.index >= gpu.index && other.sm == gpu.sm;
    let alike: Vec<&Gpu> = gpus.iter().filter(is_alike).collect();
    let Some(&gpu) = alike.get(options.taken) else {
        let count = alike.len();
        return Err(DeviceError::Refused(format!(
            "parallel.gpus is more than the {count} of sm_{} that this machine has from GPU {} on; set it to {count}",
            gpu.sm, gpu.index
        )));
    };
    let reason = match (options.taken, index) {
        (0, Some(_)) => "as set",
        (0, None) => "the first usable GPU",
        _ => "the next GPU of its kind",
    };
    let mut decisions =
        vec![Decision::new(Subject::DeviceIndex, gpu.index, format!("{reason}: {}", describe(gpu)))];
    for other in gpus.iter().filter(|other| other.index != gpu.index) {
        let reason = other.unusable().unwrap_or_else(|| "parallel.gpus is 1".into());
        decisions.push(Decision::new(
            Subject::UnusedGpu,
            other.index,
            format!("{}; {reason}", describe(other)),
        ));
    }
    Ok(Found::Gpu { gpu: gpu.clone(), alike: alike.len(), decisions })
}

fn describe(gpu: &Gpu) -> String {
    let Gpu { name, sm, sm_count, driver_version, .. } = gpu;
    format!(
        "{name}, sm_{sm}, {sm_count} SMs, {:.1} GiB{}, driver for CUDA {}.{}",
        gpu.memory as f64 / f64::from(1 << 30),
        if gpu.integrated { " shared with the host" } else { "" },
        driver_version / 1000,
        driver_version % 1000 / 10
    )
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn gpu(sm: u32) -> Gpu {
        Gpu {
            index: 0,
            name: "Test GPU".into(),
            sm,
            sm_count: 48,
            memory: 24 << 30,
            integrated: false,
            pageable_access: false,
            driver_version: 13_000,
        }
    }

    #[test]
    fn a_gpu_that_is_there_and_unusable_is_an_error_that_names_the_way_out() {
        for (discovery, cards) in [
            (Discovery::Found(vec![gpu(75)]), Cards::None),
            (Discovery::Found(vec![Gpu { driver_version: 12_080, ..gpu(121) }]), Cards::None),
            (Discovery::Broken(DeviceError::Driver("error 803".into())), Cards::None),
            (Discovery::NoGpu, Cards::Present),
            (Discovery::NoDriver, Cards::Present),
            (Discovery::Stub, Cards::Present),
        ] {
            assert!(
                choose_gpu(discovery, cards, &GpuOptions::default())
                    .unwrap_err()
                    .to_string()
                    .contains("--device cpu")
            );
        }
    }

    #[test]
    fn ranks_take_the_next_gpus_of_one_kind_and_too_many_are_refused() {
        let gpus: Vec<_> =
            [75, 90, 80, 90].into_iter().zip(0..).map(|(sm, index)| Gpu { index, ..gpu(sm) }).collect();
        let choose = |taken| {
            let options = GpuOptions { taken, ..GpuOptions::default() };
            match choose_gpu(Discovery::Found(gpus.clone()), Cards::Present, &options) {
                Ok(Found::Gpu { gpu, .. }) => gpu.index.to_string(),
                outcome => outcome.unwrap_err().to_string(),
            }
        };
        // A build without kernels can use none of them.
        if gpus[1].unusable().is_none() {
            assert_eq!([choose(0), choose(1)], ["1", "3"]);
            assert!(choose(2).ends_with("set it to 2"), "{}", choose(2));
        }
    }

    #[test]
    fn a_machine_without_a_gpu_is_no_error() {
        for (discovery, cards) in [
            (Discovery::NoDriver, Cards::None),
            (Discovery::Stub, Cards::None),
            (Discovery::NoGpu, Cards::None),
            (Discovery::NoDriver, Cards::KeptByTheHost),
        ] {
            assert!(matches!(
                choose_gpu(discovery, cards, &GpuOptions::default()),
                Ok(Found::Nothing { .. })
            ));
        }
    }
}
