//! A draft model's tensors by name, whichever prefix its writer gave them, and their conversion to matrices.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gptoss_kernels::layout::{self, Published, ROW_MULTIPLE};
use gptoss_kernels::number::to_bf16;
use gptoss_kernels::{Bytes, Matrix, WeightDtype};
use memmap2::MmapMut;
use parking_lot::Mutex;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::checkpoint::{CheckpointError, Shard, float_of, open_shards};

pub struct Tensors {
    pub folder: PathBuf,
    shards: Vec<Shard>,
    named: BTreeMap<String, Located>,
}

struct Located {
    /// An index into the shards.
    shard: usize,
    info: TensorInfo,
}

/// Floating-point values of a checked shape.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    dtype: Dtype,
    bytes: &'a [u8],
}

impl Values<'_> {
    /// Fills `values` with row number `row`, where rows are as long as `values`.
    pub fn read_row(self, row: usize, values: &mut [f32]) {
        let float = float_of(self.dtype).expect("the dtype was checked");
        let row_bytes = values.len() * float.bytes();
        values.copy_from_slice(&float.widen(&self.bytes[row * row_bytes..][..row_bytes]));
    }
}

/// Some writers keep a vector as a matrix of one row.
fn without_leading_ones(shape: &[usize]) -> &[usize] {
    let ones = shape.iter().take_while(|&&size| size == 1).count();
    &shape[ones..]
}

impl Tensors {
    /// They change whenever a file might have.
    pub fn stamps(&self) -> Vec<impl std::fmt::Debug> {
        self.shards.iter().map(|shard| shard.stamp).collect()
    }

    pub fn open(folder: &Path) -> Result<Self, CheckpointError> {
        let shards = open_shards(folder)?;
        let mut named = BTreeMap::new();
        for (index, shard) in shards.iter().enumerate() {
            for (name, info) in shard.header.tensors() {
                let name = name.strip_prefix("model.").unwrap_or(&name).replace("midlayer.", "layers.0.");
                named.insert(name, Located { shard: index, info: info.clone() });
            }
        }
        Ok(Self { folder: folder.to_owned(), shards, named })
    }

    pub fn error(&self, problem: String) -> CheckpointError {
        CheckpointError::new(&self.folder, problem)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.named.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.named.contains_key(name)
    }

    fn checked(&self, name: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<Values<'_>, CheckpointError> {
        let cure = "use an EAGLE-3 draft model that was made for this model, whole";
        let Some(Located { shard, info }) = self.named.get(name) else {
            return Err(self.error(format!("no file holds `{name}`; {cure}")));
        };
        if without_leading_ones(&info.shape) != without_leading_ones(shape) || !dtypes.contains(&info.dtype) {
            return Err(self.error(format!(
                "`{name}` is {} {:?}, but must be {shape:?} in one of {dtypes:?}; {cure}",
                info.dtype, info.shape
            )));
        }
        let (start, end) = info.data_offsets;
        Ok(Values { dtype: info.dtype, bytes: self.shards[*shard].data(start..end) })
    }

    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Values<'_>, CheckpointError> {
        self.checked(name, shape, &[Dtype::BF16, Dtype::F16, Dtype::F32])
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>, CheckpointError> {
        let mut vector = vec![0.0; len];
        self.values(name, &[len])?.read_row(0, &mut vector);
        if vector.iter().all(|value| value.is_finite()) { Ok(vector) } else { Err(self.damaged(name)) }
    }

    pub fn integers(&self, name: &str, len: usize) -> Result<Vec<i64>, CheckpointError> {
        let Values { dtype, bytes } = self.checked(name, &[len], &[Dtype::I64, Dtype::I32])?;
        Ok(match dtype {
            Dtype::I64 => bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
            _ => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
        })
    }

    fn damaged(&self, name: &str) -> CheckpointError {
        self.error(format!("`{name}` holds a NaN, or a value far out of range; fetch the draft model again"))
    }

    /// Quantises the rows that `read_row` gives to `dtype`, on every core. `name` is for errors.
    pub fn matrix(
        &self,
        name: &str,
        dtype: WeightDtype,
        [rows, columns]: [usize; 2],
        read_row: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Result<Matrix, CheckpointError> {
        let mut tiles = MmapMut::map_anon(dtype.matrix_bytes(rows, columns))
            .map_err(|error| self.error(format!("no memory for `{name}`: {error}; free some")))?;
        // A strip is `ROW_MULTIPLE` rows, and each worker takes the next one that is left.
        let strips = Mutex::new(tiles.chunks_mut(dtype.matrix_bytes(ROW_MULTIPLE, columns)).enumerate());
        let next_strip = || strips.lock().next();
        let pack_strips = || {
            let mut values = vec![0.0; columns];
            let mut bf16 = Vec::new();
            while let Some((index, strip)) = next_strip() {
                let first_row = index * ROW_MULTIPLE;
                let strip_rows = ROW_MULTIPLE.min(rows - first_row);
                bf16.clear();
                for row in first_row..first_row + strip_rows {
                    read_row(row, &mut values);
                    bf16.extend(values.iter().flat_map(|&value| to_bf16(value)));
                }
                layout::pack(Published::Bf16(&bf16), 0..strip_rows, columns, dtype, strip)
                    .map_err(|_| self.damaged(name))?;
            }
            Ok(())
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| -> Result<(), CheckpointError> {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(pack_strips)).collect();
            workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
        })?;
        Ok(Matrix::new(dtype, rows, columns, Bytes::new(tiles)))
    }
}
