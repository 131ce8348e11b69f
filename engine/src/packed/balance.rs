//! Works out how the columns of QKV and of the LM head are [scaled](gptoss_kernels::layout::balance) before they are
//! rounded. The scales are the same for every dtype, and the file keeps them beside the norm that undoes them.

use std::collections::HashMap;

use gptoss_kernels::layout::ROW_MULTIPLE;
use gptoss_kernels::layout::balance::{ColumnSquares, column_exponents};

use super::contents::{Contents, Layout};
use super::convert::{ConvertError, strips_of};
use crate::checkpoint::{Checkpoint, CheckpointError, Role};
use crate::progress::Progress;

/// Each column's power of two, by the role and the layer of the norm.
pub type Exponents = HashMap<(Role, usize), Vec<u8>>;

/// The norm that comes before a matrix, if that matrix is balanced.
pub fn norm_before(matrix: Role) -> Option<Role> {
    match matrix {
        Role::Qkv => Some(Role::AttentionNorm),
        Role::LmHead => Some(Role::FinalNorm),
        _ => None,
    }
}

/// Those that `contents` has sections for.
pub fn measure(
    checkpoint: &Checkpoint,
    contents: &Contents,
    progress: &Progress,
) -> Result<Exponents, ConvertError> {
    let mut exponents = Exponents::new();
    for section in contents.sections.iter().filter(|section| matches!(section.layout, Layout::Exponents(_))) {
        if progress.is_cancelled() {
            return Err(ConvertError::Cancelled);
        }
        let measured =
            exponents_after(checkpoint, section.role, section.layer).map_err(ConvertError::Checkpoint)?;
        exponents.insert((section.role, section.layer), measured);
    }
    Ok(exponents)
}

/// The matrix's pages stay in the page cache, from which it is packed next.
fn exponents_after(checkpoint: &Checkpoint, norm: Role, layer: usize) -> Result<Vec<u8>, CheckpointError> {
    let shape = checkpoint.shape();
    let (matrix, projection_rows) = match norm {
        Role::FinalNorm => (Role::LmHead, vec![shape.vocab_size]),
        _ => (Role::Qkv, vec![shape.query_width(), shape.kv_width(), shape.kv_width()]),
    };
    let mut strips = Vec::new();
    for tensor in checkpoint.tensors(matrix, layer) {
        strips.extend(strips_of(0..tensor.spec().rows()).map(|rows| (tensor, rows)));
    }
    // One naming has a tensor for each projection and the other has one for all, but no strip spans two projections.
    let mut strips = strips.into_iter();
    let mut projections = Vec::new();
    for rows in projection_rows {
        let mut squares = ColumnSquares::new(shape.hidden);
        for (tensor, rows) in strips.by_ref().take(rows.div_ceil(ROW_MULTIPLE)) {
            squares.add(&tensor.read(rows)?);
        }
        projections.push(squares);
    }
    let norm = checkpoint.tensors(norm, layer).next().expect("a checkpoint has every norm");
    Ok(column_exponents(&projections, &norm.read(0..shape.hidden)?))
}
