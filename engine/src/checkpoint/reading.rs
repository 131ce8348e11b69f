//! Reads the rows of a checked tensor, with an adapter's changes merged in.

use std::ops::Range;

use gptoss_kernels::rows::widen_mxfp4;

use super::catalog::{Place, float_of};
use super::{Checkpoint, CheckpointError, Shard, TensorSpec};

pub(super) struct Located {
    /// Its dtype is the one in the file.
    pub spec: TensorSpec,
    pub place: Place,
    /// Counts the rows of the tensors that come before it in its role.
    pub first_row: usize,
}

/// A checked tensor in its mapped shard. Each method that takes rows counts them as [`TensorSpec::rows`] does.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) located: &'a Located,
}

impl<'a> Tensor<'a> {
    pub fn spec(self) -> &'a TensorSpec {
        &self.located.spec
    }

    /// Its rows, counted through all the tensors of its role.
    pub fn rows_in_role(self) -> Range<usize> {
        self.located.first_row..self.located.first_row + self.spec().rows()
    }

    /// The scales that go with a tensor of MXFP4 blocks.
    pub fn scales(self) -> Option<Self> {
        self.checkpoint.tensors(self.spec().role.scales()?, self.spec().layer).next()
    }

    pub fn is_adapted(self) -> bool {
        let TensorSpec { role, layer, .. } = *self.spec();
        self.checkpoint.adapter().is_some_and(|adapter| adapter.changes(role, layer))
    }

    /// The bytes of `rows` as they are in the file.
    pub fn stored(self, rows: Range<usize>) -> Result<&'a [u8], CheckpointError> {
        let range = self.in_shard(rows);
        self.shard().fetch(range.clone())?;
        Ok(self.shard().data(range))
    }

    /// The values of `rows` without the adapter.
    pub fn read_base(self, rows: Range<usize>) -> Result<Vec<f32>, CheckpointError> {
        let bytes = self.stored(rows.clone())?;
        Ok(match self.scales() {
            Some(scales) => widen_mxfp4(bytes, scales.stored(rows)?),
            None => float_of(self.spec().dtype).expect("all but MXFP4 are floats").widen(bytes),
        })
    }

    pub fn read(self, rows: Range<usize>) -> Result<Vec<f32>, CheckpointError> {
        let mut values = self.read_base(rows.clone())?;
        if let Some(adapter) = self.checkpoint.adapter() {
            let TensorSpec { role, layer, .. } = *self.spec();
            adapter.merge(
                role,
                layer,
                self.located.first_row + rows.start,
                self.spec().columns(),
                &mut values,
            );
        }
        Ok(values)
    }

    /// Says that `rows` will not be read again soon.
    pub fn release(self, rows: Range<usize>) {
        self.shard().release(self.in_shard(rows.clone()));
        if let Some(scales) = self.scales() {
            scales.release(rows);
        }
    }

    pub fn error(self, problem: &str) -> CheckpointError {
        let merged = if self.is_adapted() { ", with the adapter merged in," } else { "" };
        CheckpointError::new(&self.shard().path, format!("`{}`{merged} {problem}", self.spec().name))
    }

    fn shard(self) -> &'a Shard {
        &self.checkpoint.shards[self.located.place.shard]
    }

    fn in_shard(self, rows: Range<usize>) -> Range<usize> {
        let row_bytes = self.spec().row_bytes();
        self.located.place.in_shard(rows.start * row_bytes..rows.end * row_bytes)
    }
}
