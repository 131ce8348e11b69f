//! What all ranks must have in common.
//!
//! Each rank runs the router itself. If two of them rounded differently, a near tie would send a token to one expert on
//! the first and to another on the second, and their sum would be of neither.

use std::fmt::Display;

use gptoss_kernels::DeviceError;

use super::messages::Planned;
use crate::backend::Setup;
use crate::source::Opened;

/// Refuses the first rank whose value is not that of rank 0.
fn require_same<Value: PartialEq + Display>(
    names: &[&str],
    mut values: impl Iterator<Item = Value>,
    cure: &str,
) -> Result<(), DeviceError> {
    let Some(first) = values.next() else { return Ok(()) };
    match names[1..].iter().zip(values).find(|(_, value)| *value != first) {
        None => Ok(()),
        Some((name, value)) => {
            Err(DeviceError::RankLost(format!("{} has {first}, but {name} has {value}; {cure}", names[0])))
        }
    }
}

pub fn check_machines(names: &[&str], planned: &[Planned]) -> Result<(), DeviceError> {
    let each = |describe: fn(&Planned) -> String| planned.iter().map(describe);
    require_same(
        names,
        each(|rank| format!("a GPU of sm_{}", rank.gpu.sm)),
        "split a model only over GPUs of one kind",
    )?;
    require_same(names, each(|rank| format!("NCCL {}", rank.nccl)), "install one version on every machine")?;
    let cure = "install one package on every machine";
    require_same(names, each(|rank| format!("the kernels {:.12}", rank.kernels_digest)), cure)
}

pub fn check_kernels(names: &[&str], opened: &[Opened]) -> Result<(), DeviceError> {
    let families = |rank: &Opened| match &rank.setup {
        Setup::Gpu { config, .. } => {
            format!("{} and {} after its self-test", config.decode.name(), config.prefill.name())
        }
        Setup::Cpu { .. } => "no GPU".into(),
    };
    let cure = "the log says which kernels failed; set kernels.experts to a family that passes on every rank";
    require_same(names, opened.iter().map(families), cure)
}
