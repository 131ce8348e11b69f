//! The same model with its dense weights in another dtype, packed in memory for as long as it is measured.

use std::fs::File;
use std::io;

use gptoss_kernels::{Bytes, Shape, Share, WeightDtype, Weights};
use rustix::fs::{MemfdFlags, memfd_create};

use super::balance::Exponents;
use super::contents::{Contents, Layout, Section, view};
use super::convert::convert;
use super::{PackError, Packed, pack_error};
use crate::checkpoint::{self, Checkpoint};
use crate::progress::Progress;

/// The sections of `dense` that `base` has too, and the contents of a file with the others.
fn split(shape: &Shape, base: WeightDtype, dense: WeightDtype, share: Share) -> (Vec<Section>, Contents) {
    let [experts, base_dense] = Contents::of(shape, base, share);
    let [_, wanted] = Contents::of(shape, dense, share);
    let mut shared = experts.sections;
    let mut others = Contents { file_name: wanted.file_name, share, sections: Vec::new() };
    for section in wanted.sections {
        if base_dense.sections.iter().any(|other| other.holds_the_same(&section)) {
            shared.push(section);
        } else {
            others.extend(section.layer, [(section.role, section.layout)]);
        }
    }
    (shared, others)
}

/// The memory that [`Packed::with_dense`] takes beside files of `base`. A rank of a split model takes less.
pub fn bytes_beyond(shape: &Shape, base: WeightDtype, dense: WeightDtype) -> u64 {
    split(shape, base, dense, Share::WHOLE).1.bytes() as u64
}

impl Packed {
    /// The weights that files of `dense` would hold. Whatever these files hold too is shared with them.
    pub fn with_dense(
        &self,
        checkpoint: &Checkpoint,
        dense: WeightDtype,
        progress: &Progress,
    ) -> Result<Weights, PackError> {
        let shape = checkpoint.shape();
        let (shared, others) = split(shape, self.dense(), dense, self.share);
        let own_bytes = |section: &Section| {
            let found = self.sections.iter().find(|(own, _)| own.holds_the_same(section));
            found.expect("a shared section").1.clone()
        };
        let mut sections: Vec<_> =
            shared.into_iter().map(|section| (section.clone(), own_bytes(&section))).collect();
        if !others.sections.is_empty() {
            let bytes = self.pack_in_memory(checkpoint, &others, progress)?;
            sections.extend(
                others.sections.into_iter().map(|section| (section.clone(), bytes.slice(section.range))),
            );
        }
        Ok(view(&self.weights.shape, sections))
    }

    fn pack_in_memory(
        &self,
        checkpoint: &Checkpoint,
        contents: &Contents,
        progress: &Progress,
    ) -> Result<Bytes, PackError> {
        let stored =
            self.sections.iter().filter(|(section, _)| matches!(section.layout, Layout::Exponents(_)));
        let exponents: Exponents =
            stored.map(|(section, bytes)| ((section.role, section.layer), bytes.to_vec())).collect();
        let memory = memfd_create(&contents.file_name, MemfdFlags::CLOEXEC).map_err(io::Error::from);
        let file = File::from(memory.map_err(PackError::Memory)?);
        convert(checkpoint, contents, &exponents, &file, progress)
            .map_err(|error| pack_error(checkpoint, error, PackError::Memory))?;
        checkpoint.check_unchanged()?;
        checkpoint::map(&file).map(Bytes::new).map_err(PackError::Memory)
    }
}
