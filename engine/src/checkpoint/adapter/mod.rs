//! A LoRA adapter as PEFT saves it. It is merged into its base's weights in F32, as they are read.

mod matching;
mod settings;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use gptoss_kernels::rows::{Float, add_product};
use serde_json::json;
use settings::Scaling;

use super::{
    CONFIG, Checkpoint, CheckpointError, Config, Role, Shard, float_of, read_json, read_json_if_present,
};
use crate::files::write_atomically;

pub const SETTINGS: &str = "adapter_config.json";
pub const WEIGHTS: &str = "adapter_model.safetensors";
/// An import writes this file beside an adapter, to say which folder holds its base, and which weights that had.
pub const BASE_LINK: &str = "gptoss-base.json";
/// A saved embedding takes gigabytes, so it is checked in pieces of this size.
const CHECKED_BYTES: usize = 1 << 20;

/// The folder of the base of the installed adapter in `folder`. `None` if no adapter is installed there.
pub fn linked_base(folder: &Path) -> Result<Option<PathBuf>, CheckpointError> {
    let path = folder.join(BASE_LINK);
    if !path.exists() {
        return Ok(None);
    }
    match read_json(&path)?["folder"].as_str() {
        Some(base) => Ok(Some(folder.join(base))),
        None => Err(CheckpointError::new(&path, "it names no `folder`; import the adapter again")),
    }
}

/// A relative `base` starts at the folder in which the adapter will be served.
/// `digest` is the base's [`Checkpoint::sample_digest`].
pub fn link_base(folder: &Path, base: &Path, digest: &str) -> io::Result<()> {
    let link = json!({"folder": serde_json::to_value(base)?, "digest": digest});
    write_atomically(&folder.join(BASE_LINK), format!("{link:#}\n").as_bytes(), 0o644)
}

/// Fails unless `base` has the weights that the adapter in `folder` was imported on.
pub(super) fn check_base(folder: &Path, base: &Checkpoint) -> Result<(), CheckpointError> {
    if read_json(&folder.join(BASE_LINK))?["digest"] == base.sample_digest()? {
        return Ok(());
    }
    let problem = format!(
        "its base, {}, has other weights than when the adapter was imported; put those back, or remove the adapter \
         and import it again",
        base.folder().display()
    );
    Err(CheckpointError::new(folder, problem))
}

/// Refuses a `config.json` beside the adapter in `folder` that describes another model than `base`.
pub fn check_config(folder: &Path, base: &Checkpoint) -> Result<(), CheckpointError> {
    let path = folder.join(CONFIG);
    let Some(mut written) = read_json_if_present(&path)? else { return Ok(()) };
    let refuse = |problem: String| {
        let cure = "an adapter runs with its base's settings, so merge it and import the result, or import it without \
                    this file";
        CheckpointError::new(&path, format!("{problem}; {cure}"))
    };
    // This says only how the trainer stored its copy of the base.
    if let Some(fields) = written.as_object_mut() {
        fields.remove("quantization_config");
    }
    let differences = Config::parse(&written).map_err(refuse)?.differences(&base.config);
    if differences.is_empty() {
        return Ok(());
    }
    Err(refuse(format!("it differs from its base's in {}", differences.join(", and in "))))
}

/// The model that the adapter in `folder` says it was trained on: a repository, or a path where it was trained.
pub fn declared_base(folder: &Path) -> Result<Option<String>, CheckpointError> {
    let config = read_json(&folder.join(SETTINGS))?;
    Ok(config["base_model_name_or_path"].as_str().filter(|name| !name.is_empty()).map(str::to_owned))
}

/// A matrix in the adapter's file.
#[derive(Clone, Copy)]
struct View {
    float: Float,
    /// In bytes from the start of the file's data.
    start: usize,
    /// In values, from one row to the next and from one column to the next.
    steps: [usize; 2],
}

impl View {
    fn skipping(self, values: usize) -> Self {
        Self { start: self.start + values * self.float.bytes(), ..self }
    }

    fn transposed(self) -> Self {
        Self { steps: [self.steps[1], self.steps[0]], ..self }
    }
}

enum Operation {
    Replace(View),
    /// `left` has a row for each row that changes, and `right` has `rank` rows.
    AddProduct {
        left: View,
        right: View,
        rank: usize,
        scale: f32,
    },
    Add {
        values: View,
        scale: f32,
    },
    /// DoRA keeps each row's direction, and gives it a length that was trained apart.
    SetLengths(View),
}

struct Edit {
    /// Counted over all tensors of the role.
    rows: Range<usize>,
    operation: Operation,
}

/// For each role and layer, in the order in which they apply.
type Edits = HashMap<(Role, usize), Vec<Edit>>;

pub(super) struct Adapter {
    pub shard: Shard,
    /// The text of its settings, on which the merged weights depend.
    pub settings: String,
    edits: Edits,
}

impl Adapter {
    pub fn open(folder: &Path, base: &Config) -> Result<Self, CheckpointError> {
        let path = folder.join(SETTINGS);
        let settings = read_json(&path)?;
        let scaling = Scaling::parse(&settings).map_err(|problem| CheckpointError::new(&path, problem))?;
        let pickle = folder.join("adapter_model.bin");
        if pickle.exists() && !folder.join(WEIGHTS).exists() {
            let problem = "gptoss does not read PyTorch's pickles; save the adapter again as safetensors";
            return Err(CheckpointError::new(&pickle, problem));
        }
        let shard = Shard::open(&folder.join(WEIGHTS))?;
        let edits = matching::edits(&shard.header, base, &scaling)
            .map_err(|problem| CheckpointError::new(&shard.path, problem))?;
        Ok(Self { shard, settings: settings.to_string(), edits })
    }

    /// Reads all of its weights.
    pub fn check_finite(&self) -> Result<(), CheckpointError> {
        for (name, info) in self.shard.header.tensors() {
            let range = info.data_offsets.0..info.data_offsets.1;
            self.shard.fetch(range.clone())?;
            let float = float_of(info.dtype).expect("every tensor was taken as floats");
            let mut values =
                self.shard.data(range).chunks(CHECKED_BYTES).flat_map(|bytes| float.widen(bytes));
            if !values.all(f32::is_finite) {
                let problem = format!(
                    "{name:?} holds a NaN or an infinity; import a save from before its training diverged"
                );
                return Err(CheckpointError::new(&self.shard.path, problem));
            }
        }
        Ok(())
    }

    pub fn changes(&self, role: Role, layer: usize) -> bool {
        self.edits.contains_key(&(role, layer))
    }

    pub fn changes_experts(&self) -> bool {
        self.edits.keys().any(|(role, _)| role.is_of_experts())
    }

    /// Applies the adapter to `values`, which are the base's rows of `columns` values from `first_row` on.
    pub fn merge(&self, role: Role, layer: usize, first_row: usize, columns: usize, values: &mut [f32]) {
        let end_row = first_row + values.len() / columns;
        for edit in self.edits.get(&(role, layer)).into_iter().flatten() {
            let shared = first_row.max(edit.rows.start)..end_row.min(edit.rows.end);
            if shared.is_empty() {
                continue;
            }
            let values = &mut values[(shared.start - first_row) * columns..][..shared.len() * columns];
            let rows = shared.start - edit.rows.start..shared.end - edit.rows.start;
            self.apply(&edit.operation, rows, columns, values);
        }
    }

    fn apply(&self, operation: &Operation, rows: Range<usize>, columns: usize, values: &mut [f32]) {
        match *operation {
            Operation::Replace(view) => values.copy_from_slice(&self.read(view, rows, columns)),
            Operation::AddProduct { left, right, rank, scale } => {
                let left = self.read(left, rows, rank);
                let right = self.read(right, 0..rank, columns);
                add_product(values, &left, &right, rank, scale);
            }
            Operation::Add { values: view, scale } => {
                for (value, added) in values.iter_mut().zip(self.read(view, rows, columns)) {
                    *value += scale * added;
                }
            }
            Operation::SetLengths(view) => {
                for (row, wanted) in values.chunks_exact_mut(columns).zip(self.read(view, rows, 1)) {
                    let length = row.iter().map(|value| value * value).sum::<f32>().sqrt();
                    row.iter_mut().for_each(|value| *value *= wanted / length);
                }
            }
        }
    }

    fn read(&self, view: View, rows: Range<usize>, columns: usize) -> Vec<f32> {
        let View { float, start, steps } = view.skipping(rows.start * view.steps[0]);
        float.gather(self.shard.data(start..self.shard.header.data_len()), [rows.len(), columns], steps)
    }
}
