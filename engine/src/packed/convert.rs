//! Fills a kernel-ready file from the checkpoint, on every core and in little memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use gptoss_kernels::layout::balance::{column_scales, scale_columns};
use gptoss_kernels::layout::{self, Published, ROW_MULTIPLE};
use gptoss_kernels::number::BLOCK;
use gptoss_kernels::rows::{are_finite, narrow};
use gptoss_kernels::two_stage::MeanRow;
use gptoss_kernels::{Share, WeightDtype};

use super::balance::{Exponents, norm_before};
use super::contents::{Contents, Layout, Section};
use super::cut;
use crate::checkpoint::{Checkpoint, CheckpointError, Tensor};
use crate::parallel;
use crate::progress::{LoadStage, Progress};

/// The file is written in aligned windows, which lets the system cache it in huge pages. Each has a digest.
pub const WINDOW_BYTES: usize = 16 << 20;
const PROGRESS_EVERY: Duration = Duration::from_secs(10);
const DAMAGED: &str =
    "holds a NaN, or a value far out of range; the file is damaged, so fetch or export it again";

pub enum ConvertError {
    Checkpoint(CheckpointError),
    Write(io::Error),
    Cancelled,
}

struct Tiling {
    dtype: WeightDtype,
    /// Those of the tensor that the file takes.
    columns: Range<usize>,
    /// What each column is multiplied by before it is rounded. `None` if no column changes.
    column_scales: Option<Vec<f32>>,
}

/// Consecutive rows of one tensor that have one dtype, and their place in the file.
struct Source<'a> {
    tensor: Tensor<'a>,
    rows: Range<usize>,
    /// `None` for values that stay in their order, in BF16.
    tiling: Option<Tiling>,
    place: Range<usize>,
}

/// Cuts `rows` into the strips in which a matrix is packed.
pub fn strips_of(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    parallel::pieces(rows, ROW_MULTIPLE)
}

/// Returns the digest of each window.
pub fn convert(
    checkpoint: &Checkpoint,
    contents: &Contents,
    exponents: &Exponents,
    file: &File,
    progress: &Progress,
) -> Result<Vec<u32>, ConvertError> {
    let sources = sources(checkpoint, contents, exponents);
    let total = contents.bytes();
    let digests: Vec<AtomicU32> = (0..contents.windows()).map(|_| AtomicU32::default()).collect();
    let reported = Mutex::new(Instant::now());
    parallel::for_each(digests.len(), |index, window: &mut Vec<u8>| {
        if progress.is_cancelled() {
            return Err(ConvertError::Cancelled);
        }
        let start = index * WINDOW_BYTES;
        window.clear();
        window.resize(WINDOW_BYTES.min(total - start), 0);
        for source in &sources {
            source.fill(start, window).map_err(ConvertError::Checkpoint)?;
        }
        fill_exponents(contents, exponents, start, window);
        digests[index].store(crc32fast::hash(window), Ordering::Relaxed);
        file.write_all_at(window, start as u64).map_err(ConvertError::Write)?;
        if let Ok(mut reported) = reported.try_lock()
            && reported.elapsed() > PROGRESS_EVERY
        {
            *reported = Instant::now();
            let file_name = contents.file_name.clone();
            progress.report(LoadStage::Packing { file_name, percent: 100 * start / total });
        }
        Ok(())
    })?;
    Ok(digests.into_iter().map(AtomicU32::into_inner).collect())
}

/// What `place` in the file shares with the window at `start`: which of its own bytes, and that part of the window.
fn overlap<'w>(
    place: &Range<usize>,
    start: usize,
    window: &'w mut [u8],
) -> Option<(Range<usize>, &'w mut [u8])> {
    let shared = start.max(place.start)..(start + window.len()).min(place.end);
    if shared.is_empty() {
        return None;
    }
    let wanted = shared.start - place.start..shared.end - place.start;
    Some((wanted, &mut window[shared.start - start..shared.end - start]))
}

fn fill_exponents(contents: &Contents, exponents: &Exponents, start: usize, window: &mut [u8]) {
    for section in contents.sections.iter().filter(|section| matches!(section.layout, Layout::Exponents(_))) {
        if let Some((wanted, part)) = overlap(&section.range, start, window) {
            part.copy_from_slice(&exponents[&(section.role, section.layer)][wanted]);
        }
    }
}

fn sources<'a>(checkpoint: &'a Checkpoint, contents: &Contents, exponents: &Exponents) -> Vec<Source<'a>> {
    let mut sources = Vec::new();
    for section in contents.sections.iter().filter(|section| !matches!(section.layout, Layout::Exponents(_)))
    {
        let column_scales = norm_before(section.role)
            .map(|norm| &exponents[&(norm, section.layer)])
            .filter(|exponents| exponents.iter().any(|&exponent| exponent > 0))
            .map(|exponents| column_scales(exponents));
        let columns = cut::columns(contents.share, checkpoint.shape(), section.role, section.layer);
        let mut start = section.range.start;
        let mut placed_rows = 0;
        for (tensor, rows) in pieces(checkpoint, contents.share, section) {
            let mut add = |rows, tiling, bytes| {
                sources.push(Source { tensor, rows, tiling, place: start..start + bytes });
                start += bytes;
            };
            let Layout::Tiled(matrix) = section.layout else {
                add(rows.clone(), None, 2 * rows.len() * tensor.spec().columns());
                continue;
            };
            let in_matrix = placed_rows..placed_rows + rows.len();
            for part in matrix.parts() {
                let of_part = within(&part.rows, &in_matrix);
                let tiling = Tiling {
                    dtype: part.dtype,
                    columns: columns.clone(),
                    column_scales: column_scales.clone(),
                };
                let bytes = part.dtype.matrix_bytes(of_part.len(), matrix.columns);
                add(rows.start + of_part.start..rows.start + of_part.end, Some(tiling), bytes);
            }
            placed_rows = in_matrix.end;
        }
    }
    sources
}

/// The tensors that `share` takes a section from, each with its rows, in the section's order.
fn pieces<'a>(
    checkpoint: &'a Checkpoint,
    share: Share,
    section: &Section,
) -> Vec<(Tensor<'a>, Range<usize>)> {
    let mut pieces = Vec::new();
    for run in cut::rows(share, checkpoint.shape(), section.role, section.layer) {
        let of_run = |tensor: Tensor<'a>| (tensor, within(&run, &tensor.rows_in_role()));
        pieces.extend(
            checkpoint.tensors(section.role, section.layer).map(of_run).filter(|(_, rows)| !rows.is_empty()),
        );
    }
    pieces
}

/// The part of `range` that lies in `outer`, counted from the start of `outer`.
fn within(range: &Range<usize>, outer: &Range<usize>) -> Range<usize> {
    let from_start = |row: usize| row.clamp(outer.start, outer.end) - outer.start;
    from_start(range.start)..from_start(range.end)
}

impl Source<'_> {
    /// Writes the part of this tensor that falls in the window at `start`.
    fn fill(&self, start: usize, window: &mut [u8]) -> Result<(), CheckpointError> {
        let Some((wanted, part)) = overlap(&self.place, start, window) else { return Ok(()) };
        match &self.tiling {
            None => self.copy(wanted, part),
            Some(tiling) => self.pack(tiling, wanted, part),
        }
    }

    /// Gives the `wanted` bytes of the tensor in BF16.
    fn copy(&self, wanted: Range<usize>, part: &mut [u8]) -> Result<(), CheckpointError> {
        let row_bytes = 2 * self.tensor.spec().columns();
        let rows =
            self.rows.start + wanted.start / row_bytes..self.rows.start + wanted.end.div_ceil(row_bytes);
        let bytes = narrow(&self.tensor.read(rows.clone())?);
        part.copy_from_slice(&bytes[wanted.start % row_bytes..][..wanted.len()]);
        self.tensor.release(rows);
        if are_finite(part) { Ok(()) } else { Err(self.tensor.error(DAMAGED)) }
    }

    fn mean_row(&self) -> Result<MeanRow, CheckpointError> {
        let mut rows = Vec::new();
        for row in MeanRow::sampled_rows(self.tensor.spec().rows()) {
            rows.push(self.tensor.read(row..row + 1)?);
        }
        Ok(MeanRow::of(&rows))
    }

    /// Gives the `wanted` bytes of the tiled matrix, by packing each strip of 64 rows that they touch.
    fn pack(&self, tiling: &Tiling, wanted: Range<usize>, part: &mut [u8]) -> Result<(), CheckpointError> {
        let strip_bytes = tiling.dtype.matrix_bytes(ROW_MULTIPLE, tiling.columns.len());
        let strips = wanted.start / strip_bytes..wanted.end.div_ceil(strip_bytes);
        let row_of = |strip: usize| self.rows.end.min(self.rows.start + strip * ROW_MULTIPLE);
        let rows = row_of(strips.start)..row_of(strips.end);
        // Int2 is the coarse LM head.
        let mean_row = if tiling.dtype == WeightDtype::Int2 { Some(self.mean_row()?) } else { None };

        // One call reads all the rows in, which is far faster from a disk than a call for each strip.
        self.tensor.stored(rows.clone())?;
        for (strip, rows) in strips.zip(strips_of(rows.clone())) {
            let mut tiles = vec![0; strip_bytes];
            self.pack_strip(tiling, mean_row.as_ref(), rows, &mut tiles)?;
            let place = strip * strip_bytes..(strip + 1) * strip_bytes;
            let (of_strip, of_part) = overlap(&place, wanted.start, part).expect("the strip is wanted");
            of_part.copy_from_slice(&tiles[of_strip]);
        }
        self.tensor.release(rows);
        Ok(())
    }

    fn pack_strip(
        &self,
        tiling: &Tiling,
        mean_row: Option<&MeanRow>,
        rows: Range<usize>,
        tiles: &mut [u8],
    ) -> Result<(), CheckpointError> {
        let unchanged_scales = self.tensor.scales().filter(|_| !self.tensor.is_adapted());
        let width = self.tensor.spec().columns();
        let columns = &tiling.columns;
        let outcome = if let Some(scales) = unchanged_scales {
            let blocks = &cut::keep_columns(self.tensor.stored(rows.clone())?, 2, width, columns);
            let scales = &cut::keep_columns(scales.stored(rows.clone())?, BLOCK, width, columns);
            layout::pack(
                Published::Mxfp4 { blocks, scales },
                0..rows.len(),
                columns.len(),
                tiling.dtype,
                tiles,
            )
        } else {
            let mut values = self.tensor.read(rows.clone())?;
            if let Some(mean_row) = mean_row {
                mean_row.subtract_from(&mut values);
            }
            if let Some(scales) = &tiling.column_scales {
                scale_columns(&mut values, scales);
            }
            let values = cut::keep_columns(&values, 1, width, columns);
            layout::pack(Published::F32(&values), 0..rows.len(), columns.len(), tiling.dtype, tiles)
        };
        outcome.map_err(|bad| {
            // Of MXFP4, only a scale can be NaN.
            let tensor = unchanged_scales.unwrap_or(self.tensor);
            tensor.error(&format!("in row {} {DAMAGED}", rows.start + bad.row))
        })
    }
}
