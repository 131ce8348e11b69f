//! Finds each tensor of the published format among a GGUF's, under llama.cpp's names or Ollama's, and reads its rows.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use gptoss_kernels::rows::{Float, Mxfp4, widen_ggml_q8};

use super::OTHER_QUANTISATION;
use super::container::{Encoding, Entry, Part};
use crate::checkpoint::{CheckpointError, Config, Dtype, Role, TensorSpec, tensor_specs};
use crate::convert::{Reader, Rows};

pub const EMBEDDING: &str = "token_embd.weight";
pub const LM_HEAD: &str = "output.weight";
const CURE: &str = "the file is damaged, or is not a plain gpt-oss";

/// Where the rows of one tensor of the published format are.
enum Source {
    /// They follow each other, from `first_row` on.
    Plain { entry: Entry, first_row: usize },
    /// The published format takes a row of the gate and one of the up projection in turn.
    Interleaved { gate: Entry, up: Entry },
}

impl Source {
    fn encoding(&self) -> Encoding {
        let (Self::Plain { entry, .. } | Self::Interleaved { gate: entry, .. }) = self;
        entry.encoding
    }
}

pub struct Tensors {
    parts: Vec<Part>,
    /// By their names in the published format.
    sources: HashMap<String, Source>,
}

/// llama.cpp's name for a tensor that Ollama may have named.
fn llama_cpp_name(name: &str) -> String {
    let name = name.replace(".attn_out.", ".attn_output.").replace(".ffn_norm.", ".post_attention_norm.");
    if name.ends_with(".attn_sinks") { name + ".weight" } else { name }
}

/// The name of the tensor that holds `spec` in one piece. llama.cpp has none for the gate and the up projection.
fn name_of(spec: &TensorSpec) -> String {
    use Role::*;
    let module = match spec.role {
        Embedding => return EMBEDDING.into(),
        LmHead => return LM_HEAD.into(),
        FinalNorm => return "output_norm.weight".into(),
        AttentionNorm => "attn_norm",
        Qkv | QkvBias if spec.name.contains("q_proj") => "attn_q",
        Qkv | QkvBias if spec.name.contains("k_proj") => "attn_k",
        Qkv | QkvBias => "attn_v",
        Sinks => "attn_sinks",
        Output | OutputBias => "attn_output",
        ExpertsNorm => "post_attention_norm",
        Router | RouterBias => "ffn_gate_inp",
        GateUpBlocks | GateUpScales | GateUpBias => "ffn_gate_up_exps",
        DownBlocks | DownScales | DownBias => "ffn_down_exps",
    };
    format!("blk.{}.{module}.{}", spec.layer, if spec.name.ends_with("bias") { "bias" } else { "weight" })
}

/// The tensors of a GGUF by llama.cpp's names, each with whether it has been claimed.
struct Claims(BTreeMap<String, (Entry, bool)>);

impl Claims {
    fn claim(&mut self, name: &str, shape: &[usize], role: Role) -> Result<Entry, String> {
        let (entry, is_claimed) =
            self.0.get_mut(name).ok_or_else(|| format!("it has no `{name}`; {CURE}"))?;
        if entry.shape != shape {
            return Err(format!(
                "`{name}` is {:?}, but its metadata calls for {shape:?}; {CURE}",
                entry.shape
            ));
        }
        let refused = match entry.encoding {
            Encoding::Q8 if role.is_of_experts() || shape.len() == 1 => Some("Q8_0"),
            Encoding::Mxfp4 | Encoding::OllamaMxfp4 if !role.is_mxfp4() => Some("MXFP4"),
            _ => None,
        };
        if let Some(type_name) = refused {
            return Err(format!("`{name}` is in {type_name}, {OTHER_QUANTISATION}"));
        }
        *is_claimed = true;
        Ok(entry.clone())
    }

    /// `first_row` counts the rows of the tensors that come before `spec` in its role.
    fn source(&mut self, spec: &TensorSpec, first_row: usize, config: &Config) -> Result<Source, String> {
        let name = name_of(spec);
        let mut shape = spec.shape.clone();
        if spec.role.is_mxfp4() {
            shape = vec![shape[0], shape[1], spec.columns()];
        }
        let is_apart = !self.0.contains_key(&name);
        if is_apart && matches!(spec.role, Role::GateUpBlocks | Role::GateUpBias) {
            shape[1] /= 2;
            let gate = self.claim(&name.replace("gate_up", "gate"), &shape, spec.role)?;
            let up = self.claim(&name.replace("gate_up", "up"), &shape, spec.role)?;
            if gate.encoding != up.encoding {
                return Err(format!(
                    "the gate and the up projection of layer {} differ in type; {CURE}",
                    spec.layer
                ));
            }
            return Ok(Source::Interleaved { gate, up });
        }
        let fused =
            format!("blk.{}.attn_qkv.{}", spec.layer, if spec.role == Role::Qkv { "weight" } else { "bias" });
        if matches!(spec.role, Role::Qkv | Role::QkvBias) && self.0.contains_key(&fused) {
            shape[0] = config.shape.qkv_width();
            return Ok(Source::Plain { entry: self.claim(&fused, &shape, spec.role)?, first_row });
        }
        Ok(Source::Plain { entry: self.claim(&name, &shape, spec.role)?, first_row: 0 })
    }
}

impl Tensors {
    /// The error completes a sentence about the file.
    pub fn find(parts: Vec<Part>, entries: BTreeMap<String, Entry>, config: &Config) -> Result<Self, String> {
        let mut claims = Claims(BTreeMap::new());
        for (name, entry) in entries {
            if claims.0.insert(llama_cpp_name(&name), (entry, false)).is_some() {
                return Err(format!("it has {name:?} under two names; {CURE}"));
            }
        }
        let mut sources = HashMap::new();
        let mut rows_so_far = HashMap::new();
        for spec in tensor_specs(config).into_iter().filter(|spec| !spec.role.is_scales()) {
            let first_row = rows_so_far.entry((spec.role, spec.layer)).or_insert(0);
            let source = claims.source(&spec, *first_row, config)?;
            *first_row += spec.rows();
            sources.insert(spec.name, source);
        }
        match claims.0.iter().find(|(_, (_, is_claimed))| !is_claimed) {
            Some((name, _)) => Err(format!("{name:?} has no place in the model; {CURE}")),
            None => Ok(Self { parts, sources }),
        }
    }

    fn read_bytes(
        &self,
        source: &Source,
        rows: Range<usize>,
        row_bytes: usize,
    ) -> Result<Vec<u8>, CheckpointError> {
        let read = |entry: &Entry, rows: Range<usize>| {
            self.parts[entry.part].read(entry, rows.start * row_bytes..rows.end * row_bytes)
        };
        match source {
            Source::Plain { entry, first_row } => read(entry, first_row + rows.start..first_row + rows.end),
            Source::Interleaved { gate, up } => {
                let pairs = rows.start / 2..rows.end.div_ceil(2);
                let halves = [read(gate, pairs.clone())?, read(up, pairs.clone())?];
                let mut bytes = Vec::with_capacity(rows.len() * row_bytes);
                for row in rows {
                    bytes.extend_from_slice(
                        &halves[row % 2][(row / 2 - pairs.start) * row_bytes..][..row_bytes],
                    );
                }
                Ok(bytes)
            }
        }
    }
}

impl Reader for Tensors {
    fn dtype(&self, spec: &TensorSpec) -> Dtype {
        match self.sources[&spec.name].encoding() {
            Encoding::Float(Float::Bf16) => Dtype::BF16,
            Encoding::Float(Float::F16) => Dtype::F16,
            // A value of Q8_0 is an F16 times a byte, which takes up to 18 bits of mantissa.
            _ => Dtype::F32,
        }
    }

    fn read(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Rows, CheckpointError> {
        let source = &self.sources[&spec.name];
        let row_bytes = source.encoding().bytes(spec.columns()).expect("a matrix's rows are whole blocks");
        let bytes = self.read_bytes(source, rows, row_bytes)?;
        Ok(match source.encoding() {
            Encoding::Float(float) if spec.role.is_mxfp4() => Rows::Widened(float.widen(&bytes)),
            Encoding::Float(_) => Rows::Stored(bytes),
            Encoding::Q8 => Rows::Widened(widen_ggml_q8(&bytes)),
            Encoding::Mxfp4 => Rows::Mxfp4(Mxfp4::from_ggml(&bytes)),
            Encoding::OllamaMxfp4 => Rows::Mxfp4(Mxfp4::from_prefixed(&bytes)),
        })
    }

    fn check_unchanged(&self) -> Result<(), CheckpointError> {
        self.parts.iter().try_for_each(Part::check_unchanged)
    }
}
