//! Reads a draft model's `config.json`, as NVIDIA, SpecForge and `speculators` write it.

use gptoss_kernels::{Attention, GQA_GROUP, HEAD_DIM, Shape};
use serde_json::Value;

use crate::checkpoint::{Config, Fields, Published, describes_dflash, llama_rope};

const MAX_LAYERS: usize = 16;
const MAX_AUX_LAYERS: usize = 8;

pub struct DraftConfig {
    /// The draft model's own layers, in the terms of the target model's.
    pub network: Shape,
    /// Where its aux hidden states come from: each is the number of the target model's layers before that point.
    pub aux_layers: Vec<usize>,
    /// Whether `fc` combines the aux hidden states. Otherwise its state is the target model's final, normed one.
    pub combines_aux_states: bool,
    /// One norm covers all aux hidden states before `fc`.
    pub norm_before_fc: bool,
    /// Each aux hidden state has a norm of its own before `fc`.
    pub norms_each_aux_state: bool,
    pub norm_before_residual: bool,
    pub norm_output: bool,
    pub mask_token: Option<u32>,
    /// The file says that the model makes all drafts in one pass.
    pub is_parallel: bool,
    /// The sliding window that it was trained with. Here its layers attend to the whole sequence all the same.
    pub trained_window: Option<usize>,
}

/// The JSON objects in which one writer or another keeps a draft model's own keys.
struct Sections<'a>([Fields<'a>; 3]);

impl<'a> Sections<'a> {
    /// The first object that has `key`, or else the top level.
    fn holding(&self, key: &str) -> Fields<'a> {
        self.0.into_iter().find(|fields| fields.get(key).is_some()).unwrap_or(self.0[0])
    }

    fn get(&self, key: &str) -> Option<&'a Value> {
        self.holding(key).get(key)
    }

    /// The first of `keys` that is there, with its value.
    fn first_of(&self, keys: [&'static str; 2]) -> Option<(&'static str, &'a Value)> {
        keys.into_iter().find_map(|key| Some((key, self.get(key)?)))
    }

    fn flag(&self, key: &str, default: bool) -> Result<bool, String> {
        Ok(self.holding(key).flag(key)?.unwrap_or(default))
    }
}

impl DraftConfig {
    /// The error completes a sentence about the file.
    pub fn parse(config: &Value, model: &Shape) -> Result<Self, String> {
        check_family(config)?;
        let own = Sections([config, &config["eagle_config"], &config["spec_config"]].map(Fields));
        let llama = llama_of(config);
        let mut network = network(llama, model)?;
        if own.get("draft_vocab_size").is_some() {
            network.vocab_size =
                own.holding("draft_vocab_size").count(&["draft_vocab_size"], model.vocab_size)?;
        }
        if let Some(width) = own.get("target_hidden_size")
            && width != model.hidden
        {
            return Err(mismatch("target_hidden_size", width, model.hidden));
        }
        let combines_aux_states = own.flag("use_aux_hidden_state", true)?;
        let aux_layers =
            if combines_aux_states { aux_layers(&own, config, model)? } else { vec![model.layers.len()] };
        Ok(Self {
            network,
            aux_layers,
            combines_aux_states,
            norm_before_fc: own.flag("norm_before_fc", false)?,
            norms_each_aux_state: own.flag("fc_norm", false)?,
            norm_before_residual: own.flag("norm_before_residual", false)?,
            norm_output: own.flag("norm_output", false)?,
            mask_token: mask_token(&own, model)?,
            is_parallel: config["speculators_model_type"] == "peagle" || own.get("ptd_token_id").is_some(),
            trained_window: sliding_window(llama)?,
        })
    }
}

fn llama_of(config: &Value) -> Fields<'_> {
    Fields(config.get("transformer_layer_config").unwrap_or(config))
}

fn check_family(config: &Value) -> Result<(), String> {
    if describes_dflash(config) {
        return Err(
            "it describes a DFlash draft model, which gptoss does not support; use an EAGLE-3 one".into()
        );
    }
    Ok(())
}

/// A model that the draft model would fit: one of its own width and vocabulary, and deeper than any real one.
pub fn fitting_target(config: &Value) -> Result<Shape, String> {
    check_family(config)?;
    let llama = llama_of(config);
    Ok(Shape {
        hidden: llama.width("hidden_size")?,
        vocab_size: llama.count(&["vocab_size"], u32::MAX as usize)?,
        layers: vec![Attention::Full; 1 << 10],
        ..Config::parse(&Published::GptOss20b.config())?.shape
    })
}

fn mismatch(key: &str, found: impl std::fmt::Display, wanted: usize) -> String {
    format!("`{key}` is {found}, but the model's is {wanted}; use a draft model that was made for this model")
}

fn mask_token(own: &Sections<'_>, model: &Shape) -> Result<Option<u32>, String> {
    let Some((key, value)) = own.first_of(["ptd_token_id", "mask_token_id"]) else { return Ok(None) };
    match value.as_u64() {
        Some(id) if id < model.vocab_size as u64 => Ok(Some(id as u32)),
        _ => Err(format!("`{key}` is {value}, which is no token of the model")),
    }
}

/// Checks that the kernels can run the Llama layers that `llama` describes, and gives their shape.
fn network(llama: Fields<'_>, model: &Shape) -> Result<Shape, String> {
    for (key, wanted) in [("model_type", "llama"), ("hidden_act", "silu")] {
        if let Some(found) = llama.get(key)
            && found != wanted
        {
            return Err(format!(
                "`{key}` is {found}, but an EAGLE-3 draft model's is \"{wanted}\"; name such a draft model"
            ));
        }
    }
    for (key, wanted) in [("hidden_size", model.hidden), ("vocab_size", model.vocab_size)] {
        let found = llama.count(&[key], usize::MAX)?;
        if found != wanted {
            return Err(mismatch(key, found, wanted));
        }
    }
    let query_heads = llama.count(&["num_attention_heads"], 1 << 10)?;
    let kv_heads = llama.count(&["num_key_value_heads", "num_attention_heads"], 1 << 10)?;
    let head_dim =
        if llama.get("head_dim").is_some() { llama.width("head_dim")? } else { model.hidden / query_heads };
    if head_dim != HEAD_DIM || query_heads != GQA_GROUP * kv_heads {
        return Err(format!(
            "it has {query_heads} heads of {head_dim} on {kv_heads} KV heads, but the kernels need heads of \
             {HEAD_DIM}, {GQA_GROUP} to each KV head; use another draft model"
        ));
    }
    Ok(Shape {
        intermediate: llama.width("intermediate_size")?,
        kv_heads,
        experts: 1,
        experts_per_token: 1,
        layers: vec![Attention::Full; llama.count(&["num_hidden_layers"], MAX_LAYERS)?],
        window: 1,
        norm_epsilon: llama.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        swiglu_limit: f32::MAX,
        rope: llama_rope(llama)?,
        ..model.clone()
    })
}

fn sliding_window(llama: Fields<'_>) -> Result<Option<usize>, String> {
    let slides = match llama.get("layer_types").and_then(Value::as_array) {
        Some(types) => types.iter().any(|kind| kind != "full_attention"),
        None => llama.get("sliding_window").is_some() && llama.flag("use_sliding_window")? != Some(false),
    };
    slides.then(|| llama.count(&["sliding_window"], usize::MAX)).transpose()
}

fn aux_layers(own: &Sections<'_>, config: &Value, model: &Shape) -> Result<Vec<usize>, String> {
    let layers = model.layers.len();
    let Some((key, listed)) = own.first_of(["eagle_aux_hidden_state_layer_ids", "target_layer_ids"]) else {
        // EAGLE-3's default is an early, a middle and a late layer.
        return Ok(vec![layers.min(2), layers / 2, layers.saturating_sub(3)]);
    };
    let ids: Option<Vec<u64>> = listed.as_array().and_then(|ids| ids.iter().map(Value::as_u64).collect());
    let ids = match ids {
        Some(ids) if (1..=MAX_AUX_LAYERS).contains(&ids.len()) => ids,
        _ => return Err(format!("`{key}` is {listed}, but must list 1 to {MAX_AUX_LAYERS} layers")),
    };
    // Some writers list the index of the layer whose output they took, which is one less. SGLang takes every list in
    // `eagle_config` so, unless it reaches the number of layers. Elsewhere such a list is known by its start at 1.
    let may_be_indices = config.get("speculators_model_type").is_none()
        && (ids[0] == 1 || config["eagle_config"].get(key) == Some(listed));
    let shift = u64::from(may_be_indices && !ids.contains(&(layers as u64)));
    if ids.iter().any(|&id| id > layers as u64 - shift) {
        return Err(format!(
            "`{key}` is {listed}, but the model has {layers} layers; use a draft model that was made for this model"
        ));
    }
    Ok(ids.into_iter().map(|id| (id + shift) as usize).collect())
}
