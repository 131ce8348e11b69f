//! A digest of everything in a checkpoint, which tells whether two machines hold the same one.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};

use sha2::{Digest, Sha256};

use super::{Checkpoint, CheckpointError, Tensor};
use crate::parallel;

const PIECE_BYTES: usize = 16 << 20;

impl Checkpoint {
    /// Reads every weight. `on_progress` is called at each tenth, with the percentage that has been read.
    ///
    /// The pieces have only a CRC-32, which keeps up with the disk: the digest guards against mistakes, not forgery.
    pub(crate) fn digest(&self, on_progress: impl Fn(usize) + Sync) -> Result<String, CheckpointError> {
        let mut tensors: Vec<_> = self.located.values().flatten().collect();
        tensors.sort_by_key(|located| &located.spec.name);
        let mut pieces = Vec::new();
        for located in tensors {
            let rows =
                parallel::pieces(0..located.spec.rows(), PIECE_BYTES.div_ceil(located.spec.row_bytes()));
            pieces.extend(rows.map(|rows| (Tensor { checkpoint: self, located }, rows)));
        }
        let checksums: Vec<AtomicU32> = pieces.iter().map(|_| AtomicU32::default()).collect();
        parallel::for_each(pieces.len(), |index, _: &mut ()| {
            if index.is_multiple_of(pieces.len().div_ceil(10)) {
                on_progress(100 * index / pieces.len());
            }
            let (tensor, rows) = &pieces[index];
            checksums[index].store(crc32fast::hash(tensor.stored(rows.clone())?), Ordering::Relaxed);
            tensor.release(rows.clone());
            Ok(())
        })?;

        let mut hash = Sha256::new().chain_update(format!("{:?}", self.shape()));
        checksums.into_iter().for_each(|checksum| hash.update(checksum.into_inner().to_le_bytes()));
        if let Some(adapter) = self.adapter() {
            let path = &adapter.shard.path;
            hash.update(fs::read(path).map_err(|error| CheckpointError::unreadable(path, &error))?);
            hash.update(&adapter.settings);
        }
        self.check_unchanged()?;
        Ok(format!("{:x}", hash.finalize()))
    }
}
