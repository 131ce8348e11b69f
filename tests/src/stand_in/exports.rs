//! A checkpoint's weights in the other forms that gptoss imports, for tests that must damage them or do without Python.
//! `tests/reference/import_oracle.py` has the real tools write these forms.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::random::Random;
use super::tensors::BLOCK;
use super::write_json;

const CODES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Array {
    pub fn of(dtype: Dtype, shape: &[usize], values: &[f32]) -> Self {
        let bytes = match dtype {
            Dtype::BF16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            _ => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        };
        Self { dtype, shape: shape.to_vec(), bytes }
    }

    pub fn values(&self) -> Vec<f32> {
        let pairs = self.bytes.as_chunks().0.iter();
        match self.dtype {
            Dtype::BF16 => pairs.map(|&pair| bf16::from_le_bytes(pair).into()).collect(),
            Dtype::F16 => pairs.map(|&pair| f16::from_le_bytes(pair).into()).collect(),
            _ => self.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        }
    }
}

/// Tensors by name.
pub type Arrays = BTreeMap<String, Array>;

/// Those of every safetensors file in `folder`.
pub fn read_arrays(folder: &Path) -> Arrays {
    let mut arrays = Arrays::new();
    for path in shards_in(folder) {
        let bytes = fs::read(path).unwrap();
        for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
            arrays.insert(
                name,
                Array { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() },
            );
        }
    }
    arrays
}

fn shards_in(folder: &Path) -> Vec<std::path::PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors")).collect()
}

fn write_arrays(path: &Path, arrays: &Arrays) {
    let views = arrays.iter().map(|(name, array)| {
        (name, TensorView::new(array.dtype, array.shape.clone(), &array.bytes).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// Gives the checkpoint in `folder` one shard with `arrays`, in the place of those that it has.
pub fn replace_arrays(folder: &Path, arrays: &Arrays) {
    shards_in(folder).into_iter().for_each(|shard| fs::remove_file(shard).unwrap());
    drop(fs::remove_file(folder.join("model.safetensors.index.json")));
    write_arrays(&folder.join("model.safetensors"), arrays);
}

/// The MXFP4 codes of `blocks`, one for each weight.
fn codes(blocks: &Array) -> Vec<u8> {
    blocks.bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect()
}

/// As Unsloth names the tensors when each expert is a linear module, in BF16.
pub fn with_linear_experts(arrays: &Arrays) -> Arrays {
    let mut linear = Arrays::new();
    for (name, array) in arrays.iter().filter(|(name, _)| !name.ends_with("_scales")) {
        let (projection, part, shape, values) = if let Some(projection) = name.strip_suffix("_blocks") {
            let scales = &arrays[&format!("{projection}_scales")].bytes;
            let value = |(index, code): (usize, u8)| {
                let sign = if code < 8 { 1.0 } else { -1.0 };
                sign * CODES[usize::from(code & 7)] * 2f32.powi(i32::from(scales[index / BLOCK]) - 127)
            };
            let values: Vec<f32> = codes(array).into_iter().enumerate().map(value).collect();
            (projection, "weight", vec![array.shape[1], array.shape[2] * BLOCK], values)
        } else if let Some(projection) = name.strip_suffix("_bias") {
            (projection, "bias", vec![array.shape[1]], array.values())
        } else {
            linear.insert(name.replace(".router.", ".router.linear."), array.clone());
            continue;
        };
        for (expert, values) in values.chunks(shape.iter().product()).enumerate() {
            linear.insert(format!("{projection}s.{expert}.{part}"), Array::of(Dtype::BF16, &shape, values));
        }
    }
    linear
}

/// Writes a LoRA adapter of rank 2 and scale 2 into `folder`. Each of `modules` has its rows and columns, and `size`
/// is the deviation of the second factors.
pub fn write_adapter(folder: &Path, base: &str, modules: &[(&str, [usize; 2])], size: f32) {
    const RANK: usize = 2;
    let mut arrays = Arrays::new();
    for &(module, [rows, columns]) in modules {
        for (factor, shape, deviation) in [("A", [RANK, columns], 0.1), ("B", [rows, RANK], size)] {
            let name = format!("base_model.model.{module}.lora_{factor}.weight");
            let mut random = Random::new(1, &name);
            let values: Vec<f32> = (0..shape[0] * shape[1]).map(|_| deviation * random.bell()).collect();
            arrays.insert(name, Array::of(Dtype::F32, &shape, &values));
        }
    }
    fs::create_dir_all(folder).unwrap();
    write_arrays(&folder.join("adapter_model.safetensors"), &arrays);
    let config =
        json!({"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "base_model_name_or_path": base});
    write_json(&folder.join("adapter_config.json"), &config).unwrap();
}

#[derive(Clone)]
pub struct GgufTensor {
    pub name: String,
    /// The outermost first.
    pub shape: Vec<u64>,
    pub type_id: u32,
    pub bytes: Vec<u8>,
}

/// A GGUF file with the tensors and types of ggml-org's.
#[derive(Clone)]
pub struct Gguf {
    pub metadata: BTreeMap<String, Value>,
    pub tensors: Vec<GgufTensor>,
}

impl Gguf {
    const ALIGNMENT: usize = 32;
    const F32: u32 = 0;
    const Q8_0: u32 = 8;
    const MXFP4: u32 = 39;

    /// From the checkpoint in `folder`, which has the root's names.
    pub fn of(folder: &Path) -> Self {
        let config: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
        let mut metadata = BTreeMap::from([("general.architecture".to_owned(), json!("gpt-oss"))]);
        for (key, pointer) in [
            ("block_count", "/num_hidden_layers"),
            ("context_length", "/max_position_embeddings"),
            ("embedding_length", "/hidden_size"),
            ("feed_forward_length", "/intermediate_size"),
            ("expert_count", "/num_local_experts"),
            ("expert_used_count", "/num_experts_per_tok"),
            ("attention.head_count", "/num_attention_heads"),
            ("attention.head_count_kv", "/num_key_value_heads"),
            ("attention.key_length", "/head_dim"),
            ("attention.sliding_window", "/sliding_window"),
            ("attention.layer_norm_rms_epsilon", "/rms_norm_eps"),
            ("rope.freq_base", "/rope_theta"),
            ("rope.scaling.factor", "/rope_scaling/factor"),
            ("rope.scaling.original_context_length", "/rope_scaling/original_max_position_embeddings"),
        ] {
            metadata.insert(format!("gpt-oss.{key}"), config.pointer(pointer).unwrap().clone());
        }
        let arrays = read_arrays(folder);
        let mut tensors = Vec::new();
        for (name, array) in arrays.iter().filter(|(name, _)| !name.ends_with("_scales")) {
            let tensor = encode(name, array, &arrays);
            if name.contains("gate_up") {
                tensors.extend([half_of(&tensor, 0, "gate"), half_of(&tensor, 1, "up")]);
            } else {
                tensors.push(tensor);
            }
        }
        Self { metadata, tensors }
    }

    pub fn tensor(&mut self, name: &str) -> &mut GgufTensor {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap()
    }

    /// The files into which llama.cpp would split it. The first has no tensor.
    pub fn split(&self) -> [Self; 3] {
        let (front, back) = self.tensors.split_at(self.tensors.len() / 2);
        let parts = [(self.metadata.clone(), &[][..]), (BTreeMap::new(), front), (BTreeMap::new(), back)];
        let mut number = 0..;
        parts.map(|(mut metadata, tensors)| {
            metadata.extend([("split.no".into(), json!(number.next())), ("split.count".into(), json!(3))]);
            Self { metadata, tensors: tensors.to_vec() }
        })
    }

    /// All that comes before the weights.
    pub fn header(&self) -> Vec<u8> {
        let mut out = [*b"GGUF", 3u32.to_le_bytes()].concat();
        out.extend((self.tensors.len() as u64).to_le_bytes());
        out.extend((self.metadata.len() as u64).to_le_bytes());
        for (key, value) in &self.metadata {
            out.extend(encode_value(&json!(key)).1);
            let (type_id, bytes) = encode_value(value);
            out.extend(type_id.to_le_bytes());
            out.extend(bytes);
        }
        let mut offset = 0;
        for tensor in &self.tensors {
            out.extend(encode_value(&json!(tensor.name)).1);
            out.extend((tensor.shape.len() as u32).to_le_bytes());
            out.extend(tensor.shape.iter().rev().flat_map(|size| size.to_le_bytes()));
            out.extend(tensor.type_id.to_le_bytes());
            out.extend((offset as u64).to_le_bytes());
            offset += tensor.bytes.len().next_multiple_of(Self::ALIGNMENT);
        }
        out
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut out = self.header();
        for tensor in &self.tensors {
            out.resize(out.len().next_multiple_of(Self::ALIGNMENT), 0);
            out.extend(&tensor.bytes);
        }
        out
    }
}

/// A value's GGUF type, and its bytes.
fn encode_value(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(text) => (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(items) => {
            let mut bytes = encode_value(&items[0]).0.to_le_bytes().to_vec();
            bytes.extend((items.len() as u64).to_le_bytes());
            bytes.extend(items.iter().flat_map(|item| encode_value(item).1));
            (9, bytes)
        }
        _ => match value.as_u64() {
            Some(whole) => (4, (whole as u32).to_le_bytes().into()),
            None => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}

fn gguf_name(name: &str) -> String {
    let renamed = [
        ("model.embed_tokens", "token_embd"),
        ("model.norm", "output_norm"),
        ("lm_head", "output"),
        ("model.layers", "blk"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "post_attention_norm"),
        ("self_attn.sinks", "attn_sinks.weight"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.", "attn_"),
        ("mlp.router", "ffn_gate_inp"),
        ("mlp.experts.", "ffn_"),
        ("_proj_blocks", "_exps.weight"),
        ("_proj_bias", "_exps.bias"),
        ("_proj", ""),
    ];
    renamed.into_iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to))
}

/// A matrix's blocks in Q8_0: each one's scale and codes.
pub fn q8_blocks(values: &[f32]) -> impl Iterator<Item = (f16, [i8; BLOCK])> {
    values.as_chunks().0.iter().map(|block: &[f32; BLOCK]| {
        let scale = block.iter().fold(0f32, |largest, value| largest.max(value.abs())) / 127.0;
        (f16::from_f32(scale), block.map(|value| (value / scale).round() as i8))
    })
}

fn encode(name: &str, array: &Array, arrays: &Arrays) -> GgufTensor {
    let mut shape: Vec<u64> = array.shape.iter().map(|&size| size as u64).collect();
    let mut bytes = Vec::new();
    let type_id = if let Some(projection) = name.strip_suffix("_blocks") {
        shape = vec![shape[0], shape[1], shape[2] * BLOCK as u64];
        for (codes, &scale) in codes(array).chunks(BLOCK).zip(&arrays[&format!("{projection}_scales")].bytes)
        {
            bytes.push(scale);
            bytes.extend((0..BLOCK / 2).map(|index| codes[index] | (codes[index + BLOCK / 2] << 4)));
        }
        Gguf::MXFP4
    } else if shape.len() == 2 && !name.contains(".mlp.") {
        for (scale, codes) in q8_blocks(&array.values()) {
            bytes.extend(scale.to_le_bytes());
            bytes.extend(codes.map(|code| code as u8));
        }
        Gguf::Q8_0
    } else {
        bytes = Array::of(Dtype::F32, &array.shape, &array.values()).bytes;
        Gguf::F32
    };
    GgufTensor { name: gguf_name(name), shape, type_id, bytes }
}

/// Every second row of the gate and the up projection together, from `first` on.
fn half_of(both: &GgufTensor, first: usize, name: &str) -> GgufTensor {
    let mut shape = both.shape.clone();
    let rows = both.bytes.chunks(both.bytes.len() / (shape[0] * shape[1]) as usize);
    shape[1] /= 2;
    let bytes = rows.skip(first).step_by(2).flatten().copied().collect();
    GgufTensor { name: both.name.replace("gate_up", name), shape, type_id: both.type_id, bytes }
}
