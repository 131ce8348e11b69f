//! What comparing dtypes of the dense weights asks of a device. Serving needs none of it.

use std::ops::Range;

use crate::{Device, DeviceError, Weights};

/// The most rows that [`Inspect::logits`] gives at once.
pub const MAX_LOGIT_ROWS: usize = 32;

pub trait Inspect: Device {
    /// Every logit of the exact LM head, for these outputs of the last batch, row after row.
    fn logits(&mut self, outputs: Range<usize>) -> Result<Vec<f32>, DeviceError>;
}

/// A device in the process that holds its weights.
pub trait ReplaceDense: Inspect {
    /// Runs later batches with `weights`, which must have the same shape and the same experts as those so far. A GPU
    /// keeps what it was opened with, and holds one further copy of all but the experts. After an error the device is
    /// of no more use.
    fn replace_dense(&mut self, weights: Weights) -> Result<(), DeviceError>;
}
