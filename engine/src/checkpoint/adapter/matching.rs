//! Works out from the names of an adapter's tensors what each of them does to which of the base's rows.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use safetensors::tensor::{Metadata, TensorInfo};

use super::settings::{MERGE_IT, Scaling};
use super::{Edit, Edits, Operation, View};
use crate::checkpoint::catalog::float_of;
use crate::checkpoint::{Config, Naming, Role, TensorSpec, tensor_specs};

const OTHER_BASE: &str = "it was made for another model, so name the right one with --base";

/// Rows of the base that have one name in `transformers`, or in Unsloth.
#[derive(Clone)]
struct Target {
    role: Role,
    layer: usize,
    rows: Range<usize>,
    columns: usize,
}

impl Target {
    /// The rows of one of `count` experts.
    fn of_expert(&self, expert: usize, count: usize) -> Self {
        let rows = self.rows.len() / count;
        Self { rows: expert * rows..(expert + 1) * rows, ..self.clone() }
    }
}

fn targets(config: &Config) -> HashMap<String, Target> {
    let mut targets = HashMap::new();
    let mut rows_so_far = HashMap::new();
    for spec in tensor_specs(&Config { naming: Naming::Root, ..config.clone() }) {
        let TensorSpec { role, layer, .. } = spec;
        let next_row = rows_so_far.entry((role, layer)).or_insert(0);
        let target =
            Target { role, layer, rows: *next_row..*next_row + spec.rows(), columns: spec.columns() };
        *next_row = target.rows.end;
        if let Some(name) = spec.name_of_linear_router() {
            targets.insert(name, target.clone());
        }
        for expert in 0..config.shape.experts {
            let Some(name) = spec.name_of_linear_expert(expert) else { break };
            targets.insert(name, target.of_expert(expert, config.shape.experts));
        }
        targets.insert(spec.name, target);
    }
    targets
}

/// The edits of the adapter whose file has `header`. The error completes a sentence about that file.
pub fn edits(header: &Metadata, config: &Config, scaling: &Scaling) -> Result<Edits, String> {
    let mut tensors = BTreeMap::new();
    for (name, info) in header.tensors() {
        tensors.insert(name.strip_prefix("base_model.model.").unwrap_or(&name).to_owned(), info);
    }
    if tensors.is_empty() {
        return Err("it holds no tensor, so the adapter would change nothing; save it again".into());
    }
    let mut matcher = Matcher { tensors, targets: targets(config), config, scaling, edits: Edits::new() };
    let names: Vec<String> = matcher.tensors.keys().cloned().collect();
    // A tensor is replaced before anything is added to it.
    for name in &names {
        matcher.match_replacement(name)?;
    }
    for name in &names {
        if let Some(prefix) = name.strip_suffix(".lora_A.weight") {
            matcher.match_product(prefix)?;
        } else if let Some(prefix) = name.strip_suffix(".lora_embedding_A") {
            matcher.match_embedding(prefix)?;
        }
    }
    if let Some(name) = matcher.tensors.keys().next() {
        return Err(format!("gptoss cannot apply {name:?} to the base; {MERGE_IT}"));
    }
    if config.tied_lm_head && matcher.edits.contains_key(&(Role::Embedding, 0)) {
        return Err(format!("it changes an embedding that is also the LM head; {MERGE_IT}"));
    }
    Ok(matcher.edits)
}

struct Matcher<'a> {
    /// Those that no edit has taken yet.
    tensors: BTreeMap<String, &'a TensorInfo>,
    targets: HashMap<String, Target>,
    config: &'a Config,
    scaling: &'a Scaling,
    edits: Edits,
}

/// PEFT puts `base_layer` into a name once for each adapter layer that wraps the module.
fn unwrapped(name: &str) -> String {
    name.replace(".base_layer", "")
}

impl Matcher<'_> {
    fn add(&mut self, target: &Target, operation: Operation) {
        let edits = self.edits.entry((target.role, target.layer)).or_default();
        edits.push(Edit { rows: target.rows.clone(), operation });
    }

    fn target(&self, module: &str, parameter: &str) -> Result<Target, String> {
        let target = self.targets.get(&format!("{module}.{parameter}"));
        target.cloned().ok_or_else(|| format!("the base has no {module:?}; {OTHER_BASE}"))
    }

    /// Takes the tensor `name` as a row-major matrix of `rows` and `columns`.
    fn take(&mut self, name: &str, [rows, columns]: [usize; 2]) -> Result<View, String> {
        let info = self
            .tensors
            .remove(name)
            .ok_or_else(|| format!("{name:?} is missing; save the adapter again"))?;
        let float = float_of(info.dtype)
            .ok_or_else(|| format!("{name:?} is {}, but must be BF16, F16 or F32; {MERGE_IT}", info.dtype))?;
        let is_flat = columns == 1 && info.shape.iter().product::<usize>() == rows;
        if !is_flat && info.shape != [rows, columns] {
            return Err(format!(
                "{name:?} is {:?}, but the base needs {:?}; {OTHER_BASE}",
                info.shape,
                [rows, columns]
            ));
        }
        Ok(View { float, start: info.data_offsets.0, steps: [columns, 1] })
    }

    /// The number of rows of the first factor, which is the rank, or for stacked experts the sum of their ranks.
    fn rank(&self, name: &str) -> Result<usize, String> {
        match self.tensors[name].shape[..] {
            [rank, _] if rank > 0 => Ok(rank),
            _ => Err(format!("{name:?} is not a matrix; save the adapter again")),
        }
    }

    /// `modules_to_save` and trained biases are stored whole, under the base's own names.
    fn match_replacement(&mut self, name: &str) -> Result<(), String> {
        let target = self.targets.get(&unwrapped(name)).filter(|target| !target.role.is_scales());
        let Some(target) = target.cloned() else { return Ok(()) };
        let values = self.take(name, [target.rows.len(), target.columns])?;
        self.add(&target, Operation::Replace(values));
        Ok(())
    }

    fn match_product(&mut self, prefix: &str) -> Result<(), String> {
        let module = unwrapped(prefix);
        if module.ends_with(".experts") {
            return self.match_stacked_experts(prefix, &module);
        }
        let target = self.target(&module, "weight")?;
        let rank = self.rank(&format!("{prefix}.lora_A.weight"))?;
        let scale = self.scaling.of(&module, rank);
        let right = self.take(&format!("{prefix}.lora_A.weight"), [rank, target.columns])?;
        let left = self.take(&format!("{prefix}.lora_B.weight"), [target.rows.len(), rank])?;
        self.add(&target, Operation::AddProduct { left, right, rank, scale });

        let magnitudes = format!("{prefix}.lora_magnitude_vector");
        if self.tensors.contains_key(&magnitudes) {
            let magnitudes = self.take(&magnitudes, [target.rows.len(), 1])?;
            self.add(&target, Operation::SetLengths(magnitudes));
        }
        let bias = format!("{prefix}.lora_B.bias");
        if self.tensors.contains_key(&bias) {
            let target = self.target(&module, "bias")?;
            let values = self.take(&bias, [target.rows.len(), 1])?;
            self.add(&target, Operation::Add { values, scale });
        }
        Ok(())
    }

    /// An embedding's factors are those of its transpose.
    fn match_embedding(&mut self, prefix: &str) -> Result<(), String> {
        let target = self.target(prefix, "weight")?;
        let rank = self.rank(&format!("{prefix}.lora_embedding_A"))?;
        let left = self.take(&format!("{prefix}.lora_embedding_A"), [rank, target.rows.len()])?.transposed();
        let right = self.take(&format!("{prefix}.lora_embedding_B"), [target.columns, rank])?.transposed();
        self.add(&target, Operation::AddProduct { left, right, rank, scale: self.scaling.of(prefix, rank) });
        Ok(())
    }

    /// With `target_parameters`, one pair of factors holds those of all experts. Its name does not say which of
    /// the two projections it is for, so its shape must.
    fn match_stacked_experts(&mut self, prefix: &str, module: &str) -> Result<(), String> {
        let experts = self.config.shape.experts;
        let right_name = format!("{prefix}.lora_A.weight");
        let left_name = format!("{prefix}.lora_B.weight");
        let rank = self.rank(&right_name)?.div_ceil(experts);
        let inputs = self.tensors[&right_name].shape[1];
        let outputs = self.tensors.get(&left_name).and_then(|info| info.shape.first().copied());
        let is_down = (inputs, outputs) == (self.config.shape.intermediate, Some(self.config.shape.hidden));
        let parameter = if is_down { "down_proj" } else { "gate_up_proj" };

        let target = self.target(module, &format!("{parameter}_blocks"))?;
        let scale = self.scaling.of(&format!("{module}.{parameter}"), rank);
        let right = self.take(&right_name, [experts * rank, target.columns])?;
        let left = self.take(&left_name, [target.rows.len() / experts, rank * experts])?;
        for expert in 0..experts {
            // The first factor is laid out as [expert, rank, input], and the second as [output, rank, expert].
            let right = right.skipping(expert * rank * target.columns);
            let left = View { steps: [rank * experts, experts], ..left.skipping(expert) };
            self.add(&target.of_expert(expert, experts), Operation::AddProduct { left, right, rank, scale });
        }
        Ok(())
    }
}
