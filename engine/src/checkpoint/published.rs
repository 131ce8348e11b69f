//! The two models that OpenAI has published.

use gptoss_kernels::Shape;
use serde_json::{Value, json};

use super::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Published {
    GptOss20b,
    GptOss120b,
}

impl Published {
    /// The one that `shape` is of. A fine-tune has its base's shape.
    pub fn of_shape(shape: &Shape) -> Option<Self> {
        let has_shape =
            |model: &Self| Config::parse(&model.config()).is_ok_and(|config| config.shape == *shape);
        [Self::GptOss20b, Self::GptOss120b].into_iter().find(has_shape)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::GptOss20b => "gpt-oss-20b",
            Self::GptOss120b => "gpt-oss-120b",
        }
    }

    /// The keys of the published `config.json` that describe the model.
    pub fn config(self) -> Value {
        let (layers, experts) = match self {
            Self::GptOss20b => (24, 32),
            Self::GptOss120b => (36, 128),
        };
        let pattern: Vec<_> =
            ["sliding_attention", "full_attention"].into_iter().cycle().take(layers).collect();
        json!({
            "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss",
            "num_hidden_layers": layers, "layer_types": pattern, "sliding_window": 128,
            "num_local_experts": experts, "num_experts_per_tok": 4, "swiglu_limit": 7.0,
            "hidden_size": 2880, "intermediate_size": 2880, "vocab_size": 201_088, "rms_norm_eps": 1e-5,
            "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
            "max_position_embeddings": 131_072, "rope_theta": 150_000,
            "rope_scaling": {
                "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
                "original_max_position_embeddings": 4096, "truncate": false,
            },
            "quantization_config": {"quant_method": "mxfp4"},
        })
    }
}
