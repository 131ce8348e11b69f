//! The tensors that a folder's shards hold, to be claimed one by one until none is left.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use gptoss_kernels::rows::Float;
use safetensors::tensor::TensorInfo;

use super::{CONFIG, CheckpointError, Dtype, Shard};

/// The format of a tensor of floats.
pub fn float_of(dtype: Dtype) -> Option<Float> {
    match dtype {
        Dtype::BF16 => Some(Float::Bf16),
        Dtype::F16 => Some(Float::F16),
        Dtype::F32 => Some(Float::F32),
        _ => None,
    }
}

/// Where a tensor's bytes are.
#[derive(Clone)]
pub struct Place {
    /// An index into the shards.
    pub shard: usize,
    pub dtype: Dtype,
    pub range: Range<usize>,
}

impl Place {
    /// Where `range` of the tensor's bytes is in its shard.
    pub fn in_shard(&self, range: Range<usize>) -> Range<usize> {
        self.range.start + range.start..self.range.start + range.end
    }
}

pub struct Catalog<'a> {
    folder: &'a Path,
    shards: &'a [Shard],
    unclaimed: BTreeMap<String, (usize, &'a TensorInfo)>,
}

impl<'a> Catalog<'a> {
    pub fn new(folder: &'a Path, shards: &'a [Shard]) -> Result<Self, CheckpointError> {
        let mut unclaimed = BTreeMap::new();
        for (index, shard) in shards.iter().enumerate() {
            for (name, info) in shard.header.tensors() {
                if let Some((other, _)) = unclaimed.insert(name.clone(), (index, info)) {
                    let other = shards[other].path.display();
                    let problem = format!("{name:?} is also in {other}; remove the stray file");
                    return Err(CheckpointError::new(&shard.path, problem));
                }
            }
        }
        Ok(Self { folder, shards, unclaimed })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.unclaimed.contains_key(name)
    }

    /// A shard that holds experts as plain floats. The second form is Unsloth's, with a module for each expert.
    pub fn shard_with_dequantised_experts(&self) -> Option<&'a Shard> {
        let is_dequantised =
            |name: &str| name.ends_with("experts.gate_up_proj") || name.contains("experts.gate_up_projs.");
        let (_, &(shard, _)) = self.unclaimed.iter().find(|(name, _)| is_dequantised(name))?;
        Some(&self.shards[shard])
    }

    /// Where `dtype` is a float, the tensor may be in any format of floats.
    pub fn claim(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Place, CheckpointError> {
        let Some((shard, info)) = self.unclaimed.remove(name) else {
            return Err(CheckpointError::new(
                self.folder,
                format!("no file holds `{name}`; {}", of_one_model()),
            ));
        };
        let wants_floats = float_of(dtype).is_some();
        let has_dtype = if wants_floats { float_of(info.dtype).is_some() } else { info.dtype == dtype };
        if has_dtype && info.shape == shape {
            return Ok(Place { shard, dtype: info.dtype, range: info.data_offsets.0..info.data_offsets.1 });
        }
        let dtypes = if wants_floats { "BF16, F16 or F32".to_owned() } else { dtype.to_string() };
        let cure = if has_dtype { of_one_model() } else { "export the model in the published types".into() };
        let found = format!("{} {:?}", info.dtype, info.shape);
        let problem = format!("`{name}` is {found}, but must be {dtypes} {shape:?}; {cure}");
        Err(CheckpointError::new(&self.shards[shard].path, problem))
    }

    /// Fails if a tensor has not been claimed.
    pub fn finish(self) -> Result<(), CheckpointError> {
        let Some((name, &(shard, _))) = self.unclaimed.first_key_value() else { return Ok(()) };
        let problem = format!("{name:?} has no place in the model; {}", of_one_model());
        Err(CheckpointError::new(&self.shards[shard].path, problem))
    }
}

fn of_one_model() -> String {
    format!("the weights and {CONFIG} must be of one model, whole")
}
