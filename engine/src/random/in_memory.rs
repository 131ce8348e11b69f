//! Makes random weights directly in the kernels' layout, in seconds and with no disk.
//!
//! Only the first rows of each large matrix are random. The rest repeats them, which costs a copy and not a
//! conversion, and which no kernel can tell.

use std::collections::{HashMap, HashSet};
use std::thread;

use gptoss_kernels::layout::{self, Published};
use gptoss_kernels::number::BLOCK;
use gptoss_kernels::{Bytes, DeviceError, MatrixLayout, Shape, Share, WeightDtype, Weights};
use memmap2::{Advice, MmapMut};

use super::values::fill;
use crate::checkpoint::Role;
use crate::packed::{self, Contents, Layout, Section};

/// The rows that are random. A multiple of the 64 to which matrices are padded, and of a topic's ids.
const PERIOD_ROWS: usize = 16_384;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layers {
    /// For a device that reads the weights where they are. Were layers to share memory, its caches would flatter it.
    Distinct,
    /// All layers view the first one's large matrices, for a GPU that gives each its own copy.
    Shared,
}

fn is_large(role: Role) -> bool {
    matches!(role, Role::Qkv | Role::Output | Role::GateUpBlocks | Role::DownBlocks)
}

/// A large matrix repeats the first of its role and size. A rank's experts have two sizes.
fn template_key(section: &Section) -> (Role, usize) {
    (section.role, section.range.len())
}

fn sections(shape: &Shape, dense: WeightDtype, share: Share) -> impl Iterator<Item = Section> {
    Contents::of(shape, dense, share).into_iter().flat_map(|contents| contents.sections)
}

/// The memory that `Layers::Shared` takes beside the GPU's copy. The embedding is never copied, so it does not count.
pub fn template_bytes(shape: &Shape, dense: WeightDtype, share: Share) -> u64 {
    let mut templates = HashSet::new();
    let mut is_made = |section: &Section| !is_large(section.role) || templates.insert(template_key(section));
    let made =
        sections(shape, dense, share).filter(|section| is_made(section) && section.role != Role::Embedding);
    made.map(|section| section.range.len() as u64).sum()
}

pub fn make(shape: &Shape, dense: WeightDtype, share: Share, layers: Layers) -> Result<Weights, DeviceError> {
    let mut templates: HashMap<_, Bytes> = HashMap::new();
    let mut made = Vec::new();
    for (stream, section) in (0..).zip(sections(shape, dense, share)) {
        let bytes = match (templates.get(&template_key(&section)), layers) {
            (Some(first), Layers::Shared) => first.clone(),
            (Some(first), Layers::Distinct) => repeated(first, section.range.len())?,
            (None, _) => repeated(&first_rows(shape, share, &section, stream), section.range.len())?,
        };
        if is_large(section.role) {
            templates.entry(template_key(&section)).or_insert_with(|| bytes.clone());
        }
        made.push((section, bytes));
    }
    Ok(packed::view(&share.shape(shape), made))
}

fn first_rows(shape: &Shape, share: Share, section: &Section, stream: u64) -> Vec<u8> {
    // The coarse LM head is a section of its own, and must be of the same values.
    let stream = if section.role == Role::LmHead { u64::MAX / 2 } else { stream };
    let random = |role, length| {
        let mut bytes = vec![0; length];
        fill(shape, role, 2 * stream + u64::from(role != section.role), &mut bytes);
        bytes
    };
    let matrix = match section.layout {
        Layout::Tiled(matrix) if section.role == Role::LmHead => {
            MatrixLayout { rows: shape.vocab_size.min(PERIOD_ROWS), ..matrix }
        }
        Layout::Tiled(matrix) => MatrixLayout { rows: matrix.rows.min(PERIOD_ROWS), ..matrix },
        // Random columns are all of one size.
        Layout::Exponents(columns) => return vec![0; columns],
        Layout::Plain(values) => return random(section.role, 2 * values.min(PERIOD_ROWS * shape.hidden)),
    };
    let MatrixLayout { rows, columns, .. } = matrix;
    let scales = match section.role {
        Role::GateUpBlocks => Some(random(Role::GateUpScales, rows * columns / BLOCK)),
        Role::DownBlocks => Some(random(Role::DownScales, rows * columns / BLOCK)),
        _ => None,
    };
    let values = random(section.role, if scales.is_some() { rows * columns / 2 } else { 2 * rows * columns });
    let published = match &scales {
        Some(scales) => Published::Mxfp4 { blocks: &values, scales },
        None => Published::Bf16(&values),
    };
    let mut tiles = vec![0; matrix.bytes()];
    for part in matrix.parts() {
        layout::pack(published, part.rows, columns, part.dtype, &mut tiles[part.bytes])
            .expect("random weights are finite");
    }
    if section.role == Role::LmHead {
        // The first rank rescores the rows that the others scan, so all must have the same values there.
        tiles.rotate_left(matrix.dtype.matrix_bytes(share.lm_head_rows(shape).start % PERIOD_ROWS, columns));
    }
    tiles
}

/// `length` bytes that repeat `period`. All cores fill them, since the time goes to the page faults.
fn repeated(period: &[u8], length: usize) -> Result<Bytes, DeviceError> {
    const MIN_SHARE: usize = 8 << 20;
    let mut memory = MmapMut::map_anon(length).map_err(|error| {
        DeviceError::Failed(format!("cannot make room for random weights: {error}; free some memory"))
    })?;
    // Only a hint: a kernel without huge pages refuses it, and the memory works the same.
    let _ = memory.advise(Advice::HugePage);
    let share = length.div_ceil(thread::available_parallelism().map_or(1, usize::from)).max(MIN_SHARE);
    thread::scope(|scope| {
        for (index, part) in memory.chunks_mut(share).enumerate() {
            scope.spawn(move || {
                let rest_of_period = &period[index * share % period.len()..];
                let (start, later) = part.split_at_mut(rest_of_period.len().min(part.len()));
                start.copy_from_slice(&rest_of_period[..start.len()]);
                later
                    .chunks_mut(period.len())
                    .for_each(|piece| piece.copy_from_slice(&period[..piece.len()]));
            });
        }
    });
    Ok(Bytes::new(memory))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_period_runs_on_across_the_threads_shares() {
        let period: Vec<u8> = (0..251).collect();
        let bytes = repeated(&period, (20 << 20) + 7).unwrap();
        assert!(bytes.chunks(251).all(|piece| period.starts_with(piece)));
    }
}
