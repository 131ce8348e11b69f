//! A tiny model whose next token depends on four known tokens, and a draft model that is built to foretell it.
//!
//! The residual stream is four slots, each holding one token's code of ±1: the latest token, the two before it,
//! and one far back. The model's layers fetch them by position, and a random LM head reads all four. The draft model
//! gets the middle two only from the right aux layers, and the far one only from its own cache.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use gptoss_engine::checkpoint::{self, Published};
use gptoss_engine::tokenizer::{FILE_NAME, TokenizerFile};
use gptoss_kernels::number::to_bf16;
use gptoss_kernels::{GQA_GROUP, HEAD_DIM, noise};
use safetensors::tensor::TensorView;
use serde_json::json;

/// How far back the fourth token lies: beyond a page.
pub const FAR: usize = 100;
pub const AUX_LAYERS: [usize; 3] = [1, 2, 3];
const HIDDEN: usize = 4 * HEAD_DIM;
const TOKENS: usize = 320;
const THETA: f32 = 10_000.0;
/// The length of each rotary pair of a query or key. It makes a neighbouring key 12 logits worse.
const SHARPNESS: f32 = 9.5;

/// A tensor that is mostly zeros.
struct Tensor {
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl Tensor {
    fn of(shape: &[usize], value: impl Fn(usize) -> f32) -> Self {
        Self { shape: shape.to_vec(), values: (0..shape.iter().product()).map(value).collect() }
    }

    /// Each move adds a slot of the input, times a factor, to a slot of the output.
    fn moving(shape: [usize; 2], moves: &[(usize, usize, f32)]) -> Self {
        let mut tensor = Self::of(&shape, |_| 0.0);
        for &(from, to, factor) in moves {
            (0..HEAD_DIM).for_each(|at| {
                tensor.values[(to * HEAD_DIM + at) * shape[1] + from * HEAD_DIM + at] += factor
            });
        }
        tensor
    }

    /// Biases that turn the heads of each group back by its offset, so that they meet the keys that far back.
    fn pointing(offsets: &[usize], heads: usize) -> Self {
        Self::of(&[offsets.len() * heads * HEAD_DIM], |index| {
            let frequency = THETA.powf(-((index % (HEAD_DIM / 2)) as f32) / (HEAD_DIM / 2) as f32);
            let angle = -frequency * offsets[index / HEAD_DIM / heads] as f32;
            SHARPNESS * if index % HEAD_DIM < HEAD_DIM / 2 { angle.cos() } else { angle.sin() }
        })
    }

    fn bytes(&self) -> Vec<u8> {
        self.values.iter().flat_map(|&value| to_bf16(value)).collect()
    }
}

/// A norm that changes nothing while this many slots are filled.
fn neutral_norm(slots: usize) -> Tensor {
    Tensor::of(&[HIDDEN], |_| (slots as f32 / 4.0).sqrt())
}

fn sign(seed: u64, index: usize) -> f32 {
    if noise::bits(seed, index as u32) & 1 == 0 { 1.0 } else { -1.0 }
}

fn output_weight(index: usize) -> f32 {
    noise::bits(2, index as u32) as f32 / u32::MAX as f32 - 0.5
}

pub fn write_model(folder: &Path) -> io::Result<()> {
    write_padded_model(folder, TOKENS)
}

/// The upper half of the tokens get the last ids of `vocab_size`, as control tokens do. The ids between the halves
/// have no weights, so a greedy reply never has them.
pub fn write_padded_model(folder: &Path, vocab_size: usize) -> io::Result<()> {
    let mut config = Published::GptOss20b.config();
    let changes = json!({
        "num_hidden_layers": 4, "num_local_experts": 4, "vocab_size": vocab_size, "num_attention_heads": 2 * GQA_GROUP,
        "num_key_value_heads": 2, "hidden_size": HIDDEN, "intermediate_size": 128, "rope_scaling": null,
        "rope_theta": THETA, "max_position_embeddings": 1024,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    });
    config.as_object_mut().expect("an object").extend(changes.as_object().expect("an object").clone());
    let code = |index| if index % HIDDEN < HEAD_DIM { sign(1, index) } else { 0.0 };
    let mut tensors = BTreeMap::from([
        ("model.embed_tokens.weight".to_owned(), Tensor::of(&[TOKENS, HIDDEN], code)),
        ("lm_head.weight".to_owned(), Tensor::of(&[TOKENS, HIDDEN], output_weight)),
        ("model.norm.weight".to_owned(), neutral_norm(4)),
    ]);
    // The second KV head does the work, so that in a split model it is not the rank with the draft model.
    for (layer, (offset, slot)) in [(FAR, 3), (1, 1), (2, 2)].into_iter().enumerate() {
        let parts = [
            ("input_layernorm.weight", neutral_norm(layer + 1)),
            ("self_attn.q_proj.bias", Tensor::pointing(&[offset; 2], GQA_GROUP)),
            ("self_attn.k_proj.bias", Tensor::pointing(&[0; 2], 1)),
            ("self_attn.v_proj.weight", Tensor::moving([2 * HEAD_DIM, HIDDEN], &[(0, 1, 1.0)])),
            (
                "self_attn.o_proj.weight",
                Tensor::moving([HIDDEN, 2 * GQA_GROUP * HEAD_DIM], &[(GQA_GROUP, slot, 1.0)]),
            ),
        ];
        tensors.extend(parts.map(|(name, tensor)| (format!("model.layers.{layer}.{name}"), tensor)));
    }
    checkpoint::write::<io::Error>(folder, &config, |spec, bytes| {
        if let Some(tensor) = tensors.get(&spec.name) {
            let values = tensor.bytes();
            let (lower, upper) = values.split_at(values.len() / 2);
            let upper_start = bytes.len() - upper.len();
            bytes[..lower.len()].copy_from_slice(lower);
            bytes[upper_start..].copy_from_slice(upper);
        }
        Ok(())
    })?;
    fs::write(folder.join(FILE_NAME), serde_json::to_vec(&TokenizerFile::byte_level())?)
}

/// It is right with `AUX_LAYERS` and `FAR`. With `own_ids` it has its own output matrix, with the ids in reverse.
pub fn write_draft_model(folder: &Path, aux_layers: [usize; 3], far: usize, own_ids: bool) -> io::Result<()> {
    const KV_HEADS: usize = 5;
    let queries = KV_HEADS * GQA_GROUP * HEAD_DIM;
    let keys = KV_HEADS * HEAD_DIM;
    let zeros = |shape| Tensor::moving(shape, &[]);
    // The input's slot 0 is the new token and slots 4 to 7 the state. Four heads replace the state's slots.
    let values = [
        (0, 0, 1.0),
        (4, 0, -1.0),
        (4, 1, 1.0),
        (5, 1, -1.0),
        (5, 2, 1.0),
        (6, 2, -1.0),
        (7, 3, -1.0),
        (0, 4, 1.0),
    ];
    let outputs = [0, 1, 2, 3, 4].map(|head| (head * GQA_GROUP, head.min(3), 1.0));
    // Slots 1 and 2 are what the second and the third layer added.
    let combined = [(0, 0, 1.0), (5, 1, 1.0), (1, 1, -1.0), (10, 2, 1.0), (6, 2, -1.0), (3, 3, 1.0)];
    let mut tensors = vec![
        ("fc.weight", Tensor::moving([HIDDEN, 3 * HIDDEN], &combined)),
        ("norm.weight", neutral_norm(4)),
        ("layers.0.input_layernorm.weight", neutral_norm(1)),
        ("layers.0.hidden_norm.weight", neutral_norm(4)),
        ("layers.0.post_attention_layernorm.weight", neutral_norm(4)),
        ("layers.0.self_attn.q_proj.weight", zeros([queries, 2 * HIDDEN])),
        ("layers.0.self_attn.q_proj.bias", Tensor::pointing(&[0, 0, 0, 0, far], GQA_GROUP)),
        ("layers.0.self_attn.k_proj.weight", zeros([keys, 2 * HIDDEN])),
        ("layers.0.self_attn.k_proj.bias", Tensor::pointing(&[0; KV_HEADS], 1)),
        ("layers.0.self_attn.v_proj.weight", Tensor::moving([keys, 2 * HIDDEN], &values)),
        ("layers.0.self_attn.o_proj.weight", Tensor::moving([HIDDEN, queries], &outputs)),
        ("layers.0.mlp.gate_proj.weight", zeros([64, HIDDEN])),
        ("layers.0.mlp.up_proj.weight", zeros([64, HIDDEN])),
        ("layers.0.mlp.down_proj.weight", zeros([HIDDEN, 64])),
    ];
    let (own, id) = (TOKENS - 8, |own: usize| TOKENS - 1 - own);
    if own_ids {
        tensors.push((
            "lm_head.weight",
            Tensor::of(&[own, HIDDEN], |at| output_weight(id(at / HIDDEN) * HIDDEN + at % HIDDEN)),
        ));
    }
    let mut stored: Vec<_> = tensors
        .iter()
        .map(|(name, tensor)| (*name, safetensors::Dtype::BF16, tensor.shape.clone(), tensor.bytes()))
        .collect();
    if own_ids {
        let offsets = (0..own).flat_map(|own| (id(own) as i64 - own as i64).to_le_bytes());
        stored.push(("d2t", safetensors::Dtype::I64, vec![own], offsets.collect()));
    }
    let views = stored.iter().map(|(name, dtype, shape, bytes)| {
        (*name, TensorView::new(*dtype, shape.clone(), bytes).expect("the bytes fit the shape"))
    });
    let config = json!({
        "speculators_model_type": "eagle3",
        "draft_vocab_size": if own_ids { own } else { TOKENS },
        "eagle_aux_hidden_state_layer_ids": aux_layers,
        "transformer_layer_config": {
            "model_type": "llama", "hidden_size": HIDDEN, "vocab_size": TOKENS, "intermediate_size": 64,
            "num_hidden_layers": 1, "num_attention_heads": KV_HEADS * GQA_GROUP, "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_DIM, "rope_theta": THETA, "max_position_embeddings": 1024, "attention_bias": true,
        },
    });
    fs::create_dir_all(folder)?;
    fs::write(
        folder.join("model.safetensors"),
        safetensors::serialize(views, None).map_err(io::Error::other)?,
    )?;
    fs::write(folder.join("config.json"), config.to_string())
}
