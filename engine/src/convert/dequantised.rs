//! Reads an export whose experts are plain floats, as `transformers` and Unsloth save a fine-tune.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use serde_json::json;

use super::{Conversion, Reader, Rows};
use crate::checkpoint::{
    Catalog, CheckpointError, Config, Dtype, Place, Shard, TensorSpec, float_of, open_shards, read_config,
    tensor_specs,
};

/// How the export holds one tensor of the published format.
enum Stored {
    Same(Place),
    /// All experts in one tensor, each as [input, output].
    Transposed(Place),
    /// A tensor for each expert.
    Apart(Vec<Place>),
}

struct Export {
    shards: Vec<Shard>,
    experts: usize,
    /// By their names in the published format.
    tensors: HashMap<String, Stored>,
}

impl Conversion {
    /// `None` if the experts in `folder` are not dequantised.
    pub fn of_dequantised(folder: &Path) -> Result<Option<Self>, CheckpointError> {
        let shards = open_shards(folder)?;
        let mut catalog = Catalog::new(folder, &shards)?;
        if catalog.shard_with_dequantised_experts().is_none() {
            return Ok(None);
        }
        let (mut written, config) = read_config(folder)?;
        let mut tensors = HashMap::new();
        for spec in tensor_specs(&config).into_iter().filter(|spec| !spec.role.is_scales()) {
            let stored = claim(&mut catalog, &spec, &config)?;
            tensors.insert(spec.name, stored);
        }
        catalog.finish()?;
        written["quantization_config"] = json!({"quant_method": "mxfp4"});
        let export = Export { shards, experts: config.shape.experts, tensors };
        Ok(Some(Self::new(folder, written, config, Box::new(export))))
    }
}

fn claim(catalog: &mut Catalog, spec: &TensorSpec, config: &Config) -> Result<Stored, CheckpointError> {
    let experts = config.shape.experts;
    let outputs = spec.rows() / experts;
    if spec.name_of_linear_expert(0).is_some_and(|name| catalog.contains(&name)) {
        let shape = if spec.role.is_mxfp4() { vec![outputs, spec.columns()] } else { vec![outputs] };
        let names = (0..experts).filter_map(|expert| spec.name_of_linear_expert(expert));
        let places = names.map(|name| catalog.claim(&name, Dtype::BF16, &shape));
        return places.collect::<Result<_, _>>().map(Stored::Apart);
    }
    if let Some(name) = spec.name.strip_suffix("_blocks") {
        return catalog.claim(name, Dtype::BF16, &[experts, spec.columns(), outputs]).map(Stored::Transposed);
    }
    let name = spec.name_of_linear_router().filter(|name| catalog.contains(name));
    catalog.claim(name.as_ref().unwrap_or(&spec.name), Dtype::BF16, &spec.shape).map(Stored::Same)
}

impl Export {
    /// The tensor that holds `rows`, and the bytes of its shard among which they lie.
    fn find(&self, spec: &TensorSpec, rows: Range<usize>) -> (&Place, Range<usize>) {
        let outputs = spec.rows() / self.experts;
        let (place, rows) = match &self.tensors[&spec.name] {
            Stored::Same(place) => (place, rows),
            Stored::Transposed(place) => {
                let first = rows.start / outputs * outputs;
                (place, first..first + outputs)
            }
            Stored::Apart(places) => {
                let first = rows.start % outputs;
                (&places[rows.start / outputs], first..first + rows.len())
            }
        };
        let row_bytes = spec.columns() * place.dtype.bitsize() / 8;
        (place, place.in_shard(rows.start * row_bytes..rows.end * row_bytes))
    }
}

impl Reader for Export {
    fn dtype(&self, spec: &TensorSpec) -> Dtype {
        match &self.tensors[&spec.name] {
            Stored::Same(place) => place.dtype,
            // The experts' biases need not have one dtype.
            _ => Dtype::F32,
        }
    }

    fn read(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Rows, CheckpointError> {
        let (place, range) = self.find(spec, rows.clone());
        let shard = &self.shards[place.shard];
        shard.fetch(range.clone())?;
        let bytes = shard.data(range);
        let float = float_of(place.dtype).expect("only floats were claimed");
        Ok(match self.tensors[&spec.name] {
            Stored::Same(_) => Rows::Stored(bytes.to_vec()),
            Stored::Apart(_) => Rows::Widened(float.widen(bytes)),
            Stored::Transposed(_) => {
                let outputs = spec.rows() / self.experts;
                let from_first_row = &bytes[rows.start % outputs * float.bytes()..];
                Rows::Widened(float.gather(from_first_row, [rows.len(), spec.columns()], [1, outputs]))
            }
        })
    }

    fn release(&self, spec: &TensorSpec, rows: Range<usize>) {
        let (place, range) = self.find(spec, rows);
        self.shards[place.shard].release(range);
    }

    fn check_unchanged(&self) -> Result<(), CheckpointError> {
        self.shards.iter().try_for_each(Shard::check_unchanged)
    }
}
