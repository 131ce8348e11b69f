//! Opens a published EAGLE-3 or P-EAGLE draft model, and checks that it fits the target model.

mod config;
mod guess;
mod head;
mod tensors;
mod weights;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use config::DraftConfig;
use gptoss_kernels::{Decision, DraftShape, Shape, Subject, WeightDtype};
pub(crate) use guess::{Draw, PRIOR, guess};
use tensors::Tensors;

use super::DraftModelInfo;
use crate::checkpoint::{CheckpointError, read_json};

/// Tensors that only training reads, and one that a draft model without aux hidden states may have been left with.
const UNUSED: [&str; 4] = ["t2d", "verifier_lm_head.weight", "verifier_norm.weight", "fc.weight"];
const EMBEDDING: &str = "embed_tokens.weight";
/// For each of the draft model's ids, the distance to the target model's id of the same token.
const ID_OFFSETS: &str = "d2t";
const LM_HEAD: &str = "lm_head.weight";
/// The aux hidden states that P-EAGLE pairs with a mask token.
const MASK: &str = "mask_hidden";

/// Checks as much of a draft model's files as is possible without the target model.
pub fn check_files(folder: &Path) -> Result<(), CheckpointError> {
    let path = folder.join("config.json");
    let target =
        config::fitting_target(&read_json(&path)?).map_err(|problem| CheckpointError::new(&path, problem))?;
    DraftModel::open(folder, &target).map(drop)
}

/// The dtype of a draft model's layers beside a model of `dense`. Six bits are judged only on the model's own weights.
fn layer_dtype(dense: WeightDtype) -> WeightDtype {
    if dense == WeightDtype::Int6 { WeightDtype::Int8 } else { dense }
}

pub struct DraftModel {
    config: DraftConfig,
    tensors: Tensors,
    /// The target model's id for each of the draft model's own, if its vocabulary is reduced.
    target_ids: Option<Arc<[u32]>>,
    target: Shape,
}

impl std::fmt::Debug for DraftModel {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}", self.decision())
    }
}

impl DraftModel {
    /// Changes whenever the keys and values that it computes might.
    pub fn fingerprint(&self) -> String {
        format!("{:?} {:?} {:?}", self.tensors.folder, self.tensors.stamps(), self.shape())
    }

    /// Checks every tensor's name, type and shape.
    pub fn open(folder: &Path, target: &Shape) -> Result<Self, CheckpointError> {
        let tensors = Tensors::open(folder)?;
        let path = folder.join("config.json");
        let mut config = DraftConfig::parse(&read_json(&path)?, target)
            .map_err(|problem| CheckpointError::new(&path, problem))?;
        // Drafting in one pass takes both a mask token and the mask's tensor.
        if !tensors.contains(MASK) {
            config.mask_token = None;
        } else if config.mask_token.is_none() {
            let problem = "`ptd_token_id` is missing, which P-EAGLE needs; fetch the draft model again";
            return Err(CheckpointError::new(&path, problem));
        }
        let mut model = Self { config, tensors, target_ids: None, target: target.clone() };
        model.check_tensors()?;
        model.target_ids = model.read_target_ids()?;
        Ok(model)
    }

    fn check_tensors(&self) -> Result<(), CheckpointError> {
        let shapes = self.tensor_shapes();
        for (name, shape) in &shapes {
            self.tensors.values(name, shape)?;
        }
        let is_known = |name: &str| shapes.contains_key(name) || UNUSED.contains(&name) || name == ID_OFFSETS;
        match self.tensors.names().find(|name| !is_known(name)) {
            Some(name) => Err(self.tensors.error(format!(
                "{name:?} has no place in the model that config.json describes; name an EAGLE-3 draft model"
            ))),
            None => Ok(()),
        }
    }

    /// The floating-point tensors that the configuration calls for, and the optional ones that the files have.
    fn tensor_shapes(&self) -> BTreeMap<String, Vec<usize>> {
        let config = &self.config;
        let hidden = config.network.hidden;
        let vocab_size = config.network.vocab_size;
        let aux_width = config.aux_layers.len() * hidden;

        let mut shapes = BTreeMap::new();
        let mut add = |name: &str, shape: &[usize]| {
            shapes.insert(name.to_owned(), shape.to_vec());
        };
        add("norm.weight", &[hidden]);
        add("layers.0.hidden_norm.weight", &[hidden]);
        if self.tensors.contains(EMBEDDING) {
            add(EMBEDDING, &[self.target.vocab_size, hidden]);
        }
        if self.tensors.contains(LM_HEAD) || vocab_size < self.target.vocab_size {
            add(LM_HEAD, &[vocab_size, hidden]);
        }
        if self.tensors.contains(MASK) || config.is_parallel {
            add(MASK, &[aux_width]);
        }
        if config.combines_aux_states {
            add("fc.weight", &[hidden, aux_width]);
        }
        if config.norm_before_fc {
            add("input_norm.weight", &[aux_width]);
        }
        if config.norms_each_aux_state {
            for index in 0..config.aux_layers.len() {
                add(&format!("fc_norm.{index}.weight"), &[hidden]);
            }
        }
        for layer in 0..config.network.layers.len() {
            self.add_layer_shapes(layer, &mut shapes);
        }
        shapes
    }

    fn add_layer_shapes(&self, layer: usize, shapes: &mut BTreeMap<String, Vec<usize>>) {
        let shape = &self.config.network;
        for norm in ["input_layernorm", "post_attention_layernorm"] {
            shapes.insert(format!("layers.{layer}.{norm}.weight"), vec![shape.hidden]);
        }
        let input = self.input_width(layer);
        for (projection, rows, columns) in [
            ("self_attn.q_proj", shape.query_width(), input),
            ("self_attn.k_proj", shape.kv_width(), input),
            ("self_attn.v_proj", shape.kv_width(), input),
            ("self_attn.o_proj", shape.hidden, shape.query_width()),
            ("mlp.gate_proj", shape.intermediate, shape.hidden),
            ("mlp.up_proj", shape.intermediate, shape.hidden),
            ("mlp.down_proj", shape.hidden, shape.intermediate),
        ] {
            shapes.insert(format!("layers.{layer}.{projection}.weight"), vec![rows, columns]);
            let bias = format!("layers.{layer}.{projection}.bias");
            if self.tensors.contains(&bias) {
                shapes.insert(bias, vec![rows]);
            }
        }
    }

    /// The first layer takes a token's embedding and a hidden state side by side.
    fn input_width(&self, layer: usize) -> usize {
        let hidden = self.config.network.hidden;
        if layer == 0 { 2 * hidden } else { hidden }
    }

    fn read_target_ids(&self) -> Result<Option<Arc<[u32]>>, CheckpointError> {
        let own_size = self.config.network.vocab_size;
        let target_size = self.target.vocab_size;
        if own_size == target_size {
            return Ok(head::kept_ids(target_size));
        }
        let mut ids = Vec::with_capacity(own_size);
        for (own_id, offset) in (0i64..).zip(self.tensors.integers(ID_OFFSETS, own_size)?) {
            let id = own_id.saturating_add(offset);
            if !(0..target_size as i64).contains(&id) {
                return Err(self.tensors.error(format!(
                    "`{ID_OFFSETS}` leads past the model's {target_size} tokens; use a draft model that was made for \
                     this model"
                )));
            }
            ids.push(id as u32);
        }
        Ok(Some(ids.into()))
    }

    pub fn shape(&self) -> DraftShape {
        let network = Shape { vocab_size: self.head_tokens(), ..self.config.network.clone() };
        DraftShape { network, aux_count: self.config.aux_layers.len() }
    }

    pub fn decision(&self) -> Decision {
        let kind = if self.config.mask_token.is_some() { "P-EAGLE" } else { "EAGLE-3" };
        let aux_layers = &self.config.aux_layers;
        let tokens = self.head_tokens();
        let mut reason =
            format!("{kind} over {tokens} tokens, reading the model after {aux_layers:?} layers");
        if let Some(window) = self.config.trained_window {
            reason += &format!(
                "; its sliding window of {window} tokens is not applied: it attends to the whole sequence, so it may guess \
                 worse in a longer one"
            );
        }
        Decision::new(Subject::DraftModel, self.tensors.folder.display(), reason)
    }

    pub fn info(&self) -> DraftModelInfo {
        DraftModelInfo {
            reads_last_layer: self.config.aux_layers.contains(&self.target.layers.len()),
            mask_token: self.config.mask_token,
            target_ids: self.target_ids.clone(),
        }
    }

    /// An upper bound on the memory of its weights. It always has an LM head of its own.
    pub fn bytes(&self, dense: WeightDtype) -> u64 {
        let dense = layer_dtype(dense);
        let mut bytes = 0;
        for (name, shape) in self.tensor_shapes() {
            bytes += match shape[..] {
                _ if name == LM_HEAD || name == MASK => 0,
                [rows, columns] if name != EMBEDDING => dense.matrix_bytes(rows, columns),
                // The rest stays in BF16.
                _ => 2 * shape.iter().product::<usize>(),
            };
        }
        bytes += self.head_dtype(dense).matrix_bytes(self.head_tokens(), self.config.network.hidden);
        bytes as u64
    }
}
