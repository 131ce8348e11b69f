//! Turns a GGUF's metadata into a checkpoint's JSON files.

use serde_json::{Map, Value};

use super::header::{Metadata, STOP_TOKENS};
use crate::checkpoint::Published;

/// llama.cpp's name for the architecture, and Ollama's.
const ARCHITECTURES: [&str; 2] = ["gpt-oss", "gptoss"];
/// Each key of `config.json`, and the GGUF's key that gives it after the architecture's name.
const SIZES: [(&str, &str); 12] = [
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("sliding_window", "attention.sliding_window"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("rope_theta", "rope.freq_base"),
];
/// The same for `rope_scaling`. What a file leaves out is as it was published.
const YARN: [(&str, &str); 6] = [
    ("rope_type", "rope.scaling.type"),
    ("factor", "rope.scaling.factor"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("attention_factor", "rope.scaling.yarn_attn_factor"),
];
/// The same for `generation_config.json`, after `general.sampling`.
const SAMPLING: [(&str, &str); 5] = [
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];

/// Refuses any file but a model of gpt-oss. The error completes a sentence about the file.
pub fn check_kind(metadata: &Metadata) -> Result<(), String> {
    let architecture = architecture(metadata);
    if !ARCHITECTURES.contains(&architecture) {
        return Err(format!("its architecture is {architecture:?}, and gptoss runs only gpt-oss"));
    }
    match text(metadata, "general.type") {
        Some(kind) if kind != "model" => Err(format!(
            "its `general.type` is {kind:?}, and not a whole model; for an adapter, import the folder that PEFT saved"
        )),
        _ => Ok(()),
    }
}

fn architecture(metadata: &Metadata) -> &str {
    text(metadata, "general.architecture").unwrap_or_default()
}

/// GGUF has no key for the clamp or for the pattern of layers, so those are the published ones, as in llama.cpp.
pub fn config(metadata: &Metadata, vocab_size: usize, has_lm_head: bool) -> Result<Value, String> {
    let name_of = |key: &str| format!("{}.{key}", architecture(metadata));
    let get = |key: &str| metadata.get(&name_of(key)).cloned();
    let mut config = Published::GptOss20b.config();
    config["layer_types"] = Value::Null;
    config["vocab_size"] = vocab_size.into();
    config["tie_word_embeddings"] = (!has_lm_head).into();
    for (key, source) in SIZES {
        config[key] = get(source).ok_or_else(|| format!("`{}` is missing", name_of(source)))?;
    }
    for (key, source) in YARN {
        if let Some(value) = get(source) {
            config["rope_scaling"][key] = value;
        }
    }
    if get("rope.scaling.factor").is_none() || config["rope_scaling"]["rope_type"] == "none" {
        config["rope_scaling"] = Value::Null;
    }
    Ok(config)
}

/// The fields of `generation_config.json` that the file gives.
pub fn generation_config(metadata: &Metadata) -> Map<String, Value> {
    let mut config = Map::new();
    for (key, source) in SAMPLING {
        if let Some(value) = metadata.get(&format!("general.sampling.{source}")) {
            config.insert(key.into(), value.clone());
        }
    }
    let listed = array(metadata, STOP_TOKENS);
    let mut stop_tokens: Vec<Value> = Vec::new();
    for id in metadata.get("tokenizer.ggml.eos_token_id").into_iter().chain(listed).cloned() {
        if !stop_tokens.contains(&id) {
            stop_tokens.push(id);
        }
    }
    if !stop_tokens.is_empty() {
        config.insert("eos_token_id".into(), stop_tokens.into());
    }
    config
}

pub fn text<'a>(metadata: &'a Metadata, key: &str) -> Option<&'a str> {
    metadata.get(key)?.as_str()
}

/// It is empty if there is no such array.
pub fn array<'a>(metadata: &'a Metadata, key: &str) -> &'a [Value] {
    metadata.get(key).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}
