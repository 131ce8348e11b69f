//! Converts weights of other formats, once, into a checkpoint in the published format.
//!
//! A [`Reader`] gives the rows of each tensor that the configuration calls for. This module writes them, on every
//! core and in little memory.

mod dequantised;
pub mod gguf;
mod loss;

use std::fs::{self, File};
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gptoss_kernels::Shape;
use gptoss_kernels::rows::Mxfp4;
pub use loss::{Loss, losses_of_adapter};
use rustix::fs::{Advice, fadvise};
use serde_json::Value;

use crate::checkpoint::{CONFIG, CheckpointError, Config, Dtype, TensorSpec, shard_header, tensor_specs};
use crate::{files, parallel};

/// A thread takes one expert at a time, or about this many weights of another tensor.
const PIECE_WEIGHTS: usize = 8 << 20;
/// It converts about this many at once, which keeps them in its core's cache.
const STEP_WEIGHTS: usize = 1 << 19;
const SHARD: &str = "model.safetensors";

/// Some rows of a tensor.
enum Rows {
    /// Floats, in the dtype that the reader has named for the tensor.
    Stored(Vec<u8>),
    /// For experts these are yet to be put into MXFP4. Any other tensor keeps them in F32.
    Widened(Vec<f32>),
    Mxfp4(Mxfp4),
}

/// The weights of another format, by the names and in the order of the published one.
trait Reader: Sync {
    /// The dtype in which a tensor of floats loses nothing.
    fn dtype(&self, spec: &TensorSpec) -> Dtype;

    /// It is never asked for scales, which come with their blocks, nor for the rows of two experts at once.
    fn read(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Rows, CheckpointError>;

    /// Says that `rows` will not be read again.
    fn release(&self, _spec: &TensorSpec, _rows: Range<usize>) {}

    fn check_unchanged(&self) -> Result<(), CheckpointError>;
}

/// What to do with experts that MXFP4 cannot hold exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffGrid {
    Refuse,
    Round,
}

/// Rows of one tensor, and of one expert at most.
struct Piece {
    /// An index into the specs.
    tensor: usize,
    rows: Range<usize>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConvertError {
    #[error(transparent)]
    Source(#[from] CheckpointError),
    #[error("cannot write the converted model: {0}")]
    Write(#[from] io::Error),
    #[error("its experts do not lie on the MXFP4 grid")]
    OffGrid,
}

/// Weights whose headers have passed every check, and that are ready to be converted.
pub struct Conversion {
    /// The file or folder that errors name.
    source: PathBuf,
    config: Value,
    shape: Shape,
    specs: Vec<TensorSpec>,
    reader: Box<dyn Reader>,
}

impl Conversion {
    /// `written` is the `config.json` that `config` was parsed from.
    fn new(source: &Path, written: Value, config: Config, reader: Box<dyn Reader>) -> Self {
        let mut specs = tensor_specs(&config);
        for spec in specs.iter_mut().filter(|spec| !spec.role.is_mxfp4()) {
            spec.dtype = reader.dtype(spec);
        }
        Self { source: source.to_owned(), config: written, shape: config.shape, specs, reader }
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The size of the tensors that it writes.
    pub fn bytes(&self) -> u64 {
        self.specs.iter().map(|spec| spec.bytes() as u64).sum()
    }

    /// Writes the weights and `config.json` into `folder`. `advance` hears of each amount of bytes that is done.
    pub fn write(
        &self,
        folder: &Path,
        off_grid: OffGrid,
        advance: impl Fn(u64) + Sync,
    ) -> Result<(), ConvertError> {
        let partial = files::create_partial(&folder.join(format!("{SHARD}.partial")))?;
        let header = shard_header(&self.specs);
        partial.as_file().write_all_at(&header, 0)?;
        let mut starts = vec![header.len()];
        for spec in &self.specs {
            starts.push(starts[starts.len() - 1] + spec.bytes());
        }
        let output = Output { conversion: self, file: partial.as_file(), starts, off_grid };

        let pieces = self.pieces();
        let written = parallel::for_each(pieces.len(), |index, _: &mut ()| {
            output.write_piece(&pieces[index]).map(&advance)
        });
        // What a change to the source leaves may look like any other fault.
        self.reader.check_unchanged()?;
        written?;
        files::publish(partial, &folder.join(SHARD))?;
        Ok(fs::write(folder.join(CONFIG), format!("{:#}\n", self.config))?)
    }

    fn pieces(&self) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for (tensor, spec) in self.specs.iter().enumerate() {
            let rows_in_piece = match spec.role {
                role if role.is_scales() => continue,
                role if role.is_of_experts() => spec.rows() / self.shape.experts,
                _ => PIECE_WEIGHTS / spec.columns(),
            };
            pieces.extend(parallel::pieces(0..spec.rows(), rows_in_piece).map(|rows| Piece { tensor, rows }));
        }
        pieces
    }

    /// Rounds the rows of experts, and says whether that kept them exactly.
    fn round(&self, spec: &TensorSpec, values: &[f32]) -> Result<(Mxfp4, bool), CheckpointError> {
        let rounded = Mxfp4::round(values);
        let is_exact = rounded.holds(values);
        if !is_exact && rounded.scales.contains(&gptoss_kernels::number::E8M0_NAN) {
            let name = spec.name.trim_end_matches("_blocks");
            let problem = format!("`{name}` holds a NaN or an infinity; fetch or export the model again");
            return Err(CheckpointError::new(&self.source, problem));
        }
        Ok((rounded, is_exact))
    }
}

/// Cuts the rows of a piece into those that are converted at once.
fn steps(spec: &TensorSpec, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    parallel::pieces(rows, STEP_WEIGHTS / spec.columns())
}

/// The shard that is being written.
struct Output<'a> {
    conversion: &'a Conversion,
    file: &'a File,
    /// Where each tensor starts in the file.
    starts: Vec<usize>,
    off_grid: OffGrid,
}

impl Output<'_> {
    /// Returns the bytes that it wrote.
    fn write_piece(&self, piece: &Piece) -> Result<u64, ConvertError> {
        let Conversion { specs, reader, .. } = self.conversion;
        let spec = &specs[piece.tensor];
        let mut bytes = 0;
        for rows in steps(spec, piece.rows.clone()) {
            bytes += match reader.read(spec, rows.clone())? {
                Rows::Stored(floats) => self.write_rows(piece.tensor, rows.start, &floats)?,
                Rows::Mxfp4(mxfp4) => self.write_mxfp4(piece.tensor, rows.start, &mxfp4)?,
                Rows::Widened(values) if spec.role.is_mxfp4() => {
                    let (mxfp4, is_exact) = self.conversion.round(spec, &values)?;
                    if !is_exact && self.off_grid == OffGrid::Refuse {
                        return Err(ConvertError::OffGrid);
                    }
                    self.write_mxfp4(piece.tensor, rows.start, &mxfp4)?
                }
                Rows::Widened(values) => {
                    self.write_rows(piece.tensor, rows.start, bytemuck::cast_slice(&values))?
                }
            };
        }
        reader.release(spec, piece.rows.clone());
        // This hint starts the disk on the piece at once, so that it works while the next ones are converted.
        let length = NonZero::new((piece.rows.len() * spec.row_bytes()) as u64);
        let _ = fadvise(self.file, self.offset(piece.tensor, piece.rows.start), length, Advice::DontNeed);
        Ok(bytes)
    }

    fn write_mxfp4(&self, blocks: usize, first_row: usize, mxfp4: &Mxfp4) -> io::Result<u64> {
        // The specs list each tensor of scales right after its blocks.
        Ok(self.write_rows(blocks, first_row, &mxfp4.blocks)?
            + self.write_rows(blocks + 1, first_row, &mxfp4.scales)?)
    }

    fn write_rows(&self, tensor: usize, first_row: usize, bytes: &[u8]) -> io::Result<u64> {
        self.file.write_all_at(bytes, self.offset(tensor, first_row))?;
        Ok(bytes.len() as u64)
    }

    fn offset(&self, tensor: usize, row: usize) -> u64 {
        (self.starts[tensor] + row * self.conversion.specs[tensor].row_bytes()) as u64
    }
}
