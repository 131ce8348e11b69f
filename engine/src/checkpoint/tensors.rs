//! The tensors that a configuration calls for: their names, types and shapes.

use gptoss_kernels::GQA_GROUP;
use gptoss_kernels::number::BLOCK;
pub use safetensors::Dtype;

use super::Config;

/// The repository's root names tensors as `transformers` does, and `original/` as OpenAI's code does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    Root,
    Original,
}

/// What a tensor is for. In the root naming `Qkv` and `QkvBias` are three tensors each, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Embedding,
    FinalNorm,
    LmHead,
    AttentionNorm,
    Qkv,
    QkvBias,
    Sinks,
    Output,
    OutputBias,
    ExpertsNorm,
    Router,
    RouterBias,
    GateUpBlocks,
    GateUpScales,
    GateUpBias,
    DownBlocks,
    DownScales,
    DownBias,
}

impl Role {
    /// For the blocks of MXFP4, the role of their scales.
    pub fn scales(self) -> Option<Self> {
        match self {
            Self::GateUpBlocks => Some(Self::GateUpScales),
            Self::DownBlocks => Some(Self::DownScales),
            _ => None,
        }
    }

    pub fn is_scales(self) -> bool {
        matches!(self, Self::GateUpScales | Self::DownScales)
    }

    pub fn is_mxfp4(self) -> bool {
        self.scales().is_some() || self.is_scales()
    }

    pub fn is_of_experts(self) -> bool {
        self.is_mxfp4() || matches!(self, Self::GateUpBias | Self::DownBias)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TensorSpec {
    pub name: String,
    pub role: Role,
    /// Zero for the tensors outside the layers.
    pub layer: usize,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl TensorSpec {
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    /// A row is the weights of one output, or one value of a bias or another vector. The experts' rows follow
    /// each other.
    pub fn rows(&self) -> usize {
        if self.role.is_of_experts() { self.shape[0] * self.shape[1] } else { self.shape[0] }
    }

    /// The weights in a row.
    pub fn columns(&self) -> usize {
        if self.role.is_mxfp4() {
            return self.shape[2] * BLOCK;
        }
        self.shape.iter().product::<usize>() / self.rows()
    }

    pub fn row_bytes(&self) -> usize {
        self.bytes() / self.rows()
    }

    /// Unsloth can make a linear module of each expert. This is the name of one expert's share of the tensor there.
    pub fn name_of_linear_expert(&self, expert: usize) -> Option<String> {
        let (projection, part) = self.name.rsplit_once('_')?;
        match part {
            "blocks" => Some(format!("{projection}s.{expert}.weight")),
            "bias" => Some(format!("{projection}s.{expert}.bias")),
            _ => None,
        }
    }

    /// Beside such experts, the router's tensors have these names.
    pub fn name_of_linear_router(&self) -> Option<String> {
        self.name.contains(".router.").then(|| self.name.replace(".router.", ".router.linear."))
    }
}

pub fn tensor_specs(config: &Config) -> Vec<TensorSpec> {
    use Role::*;
    let shape = &config.shape;
    let hidden = shape.hidden;
    let inner = shape.intermediate;
    let experts = shape.experts;
    let queries = shape.query_width();
    let keys = shape.kv_width();
    // A role, its name in the root and in `original/`, and its shape. An empty name means no such tensor.
    let outer: &[(Role, &str, &str, &[usize])] = &[
        (Embedding, "model.embed_tokens.weight", "embedding.weight", &[shape.vocab_size, hidden]),
        (FinalNorm, "model.norm.weight", "norm.scale", &[hidden]),
        (LmHead, "lm_head.weight", "unembedding.weight", &[shape.vocab_size, hidden]),
    ];
    #[rustfmt::skip]
    let layer: &[(Role, &str, &str, &[usize])] = &[
        (AttentionNorm, "input_layernorm.weight", "attn.norm.scale", &[hidden]),
        (Qkv, "self_attn.q_proj.weight", "", &[queries, hidden]),
        (Qkv, "self_attn.k_proj.weight", "", &[keys, hidden]),
        (Qkv, "self_attn.v_proj.weight", "", &[keys, hidden]),
        (Qkv, "", "attn.qkv.weight", &[shape.qkv_width(), hidden]),
        (QkvBias, "self_attn.q_proj.bias", "", &[queries]),
        (QkvBias, "self_attn.k_proj.bias", "", &[keys]),
        (QkvBias, "self_attn.v_proj.bias", "", &[keys]),
        (QkvBias, "", "attn.qkv.bias", &[shape.qkv_width()]),
        (Sinks, "self_attn.sinks", "attn.sinks", &[shape.kv_heads * GQA_GROUP]),
        (Output, "self_attn.o_proj.weight", "attn.out.weight", &[hidden, queries]),
        (OutputBias, "self_attn.o_proj.bias", "attn.out.bias", &[hidden]),
        (ExpertsNorm, "post_attention_layernorm.weight", "mlp.norm.scale", &[hidden]),
        (Router, "mlp.router.weight", "mlp.gate.weight", &[experts, hidden]),
        (RouterBias, "mlp.router.bias", "mlp.gate.bias", &[experts]),
        (GateUpBlocks, "mlp.experts.gate_up_proj_blocks", "mlp.mlp1_weight.blocks", &[experts, 2 * inner, hidden / BLOCK, BLOCK / 2]),
        (GateUpScales, "mlp.experts.gate_up_proj_scales", "mlp.mlp1_weight.scales", &[experts, 2 * inner, hidden / BLOCK]),
        (GateUpBias, "mlp.experts.gate_up_proj_bias", "mlp.mlp1_bias", &[experts, 2 * inner]),
        (DownBlocks, "mlp.experts.down_proj_blocks", "mlp.mlp2_weight.blocks", &[experts, hidden, inner / BLOCK, BLOCK / 2]),
        (DownScales, "mlp.experts.down_proj_scales", "mlp.mlp2_weight.scales", &[experts, hidden, inner / BLOCK]),
        (DownBias, "mlp.experts.down_proj_bias", "mlp.mlp2_bias", &[experts, hidden]),
    ];
    let outer =
        outer.iter().filter(|entry| entry.0 != LmHead || !config.tied_lm_head).map(|entry| (None, entry));
    let layers =
        (0..shape.layers.len()).flat_map(|index| layer.iter().map(move |entry| (Some(index), entry)));
    let spec = |(layer, &(role, root, original, shape)): (Option<usize>, &(Role, &str, &str, &[usize]))| {
        let (prefix, name) =
            if config.naming == Naming::Root { ("model.layers", root) } else { ("block", original) };
        (!name.is_empty()).then(|| TensorSpec {
            name: layer.map_or(name.to_owned(), |layer| format!("{prefix}.{layer}.{name}")),
            role,
            layer: layer.unwrap_or(0),
            dtype: if role.is_mxfp4() { Dtype::U8 } else { Dtype::BF16 },
            shape: shape.to_vec(),
        })
    };
    outer.chain(layers).filter_map(spec).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Published;

    #[test]
    fn the_lists_have_the_published_counts_and_sizes() {
        for (model, count, bytes) in
            [(Published::GptOss20b, 459, 13_761_264_768), (Published::GptOss120b, 687, 65_248_815_744)]
        {
            let specs = tensor_specs(&Config::parse(&model.config()).unwrap());
            assert_eq!((specs.len(), specs.iter().map(TensorSpec::bytes).sum::<usize>()), (count, bytes));
        }
    }
}
