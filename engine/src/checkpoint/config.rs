//! Reads `config.json`, in the Hugging Face form or that of `original/`.

use std::f64::consts::TAU;

use gptoss_kernels::{Attention, GQA_GROUP, HEAD_DIM, Rope, Shape};
use serde_json::Value;

use super::tensors::Naming;

const MAX_EXPERTS: usize = 128;
const MAX_LAYERS: usize = 1024;
const MAX_WIDTH: usize = 1 << 17;
const MAX_TOKENS: usize = 1 << 24;
/// Keys by which `transformers` would compute something else, and the one value of each that the kernels have.
const FIXED: [(&str, f64); 2] = [("swiglu_alpha", 1.702), ("partial_rotary_factor", 1.0)];

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub shape: Shape,
    pub context: usize,
    pub naming: Naming,
    /// The LM head is the embedding, and need not be stored.
    pub tied_lm_head: bool,
}

/// A JSON object, where `null` is the same as absent.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Value);

impl<'a> Fields<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// The first of `keys` that is present.
    pub fn count(self, keys: &[&str], max: usize) -> Result<usize, String> {
        let found = keys.iter().find_map(|key| Some((key, self.get(key)?)));
        let (key, value) = found.ok_or_else(|| format!("`{}` is missing", keys[0]))?;
        let count = value.as_u64().and_then(|count| usize::try_from(count).ok());
        count
            .filter(|count| (1..=max).contains(count))
            .ok_or_else(|| format!("`{key}` is {value}, but must be a whole number from 1 to {max}"))
    }

    pub fn width(self, key: &str) -> Result<usize, String> {
        let width = self.count(&[key], MAX_WIDTH)?;
        if width.is_multiple_of(64) {
            Ok(width)
        } else {
            Err(format!("`{key}` is {width}, but must be a multiple of 64"))
        }
    }

    pub fn positive(self, key: &str) -> Result<Option<f64>, String> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let number = value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_finite());
        number.map(Some).ok_or_else(|| format!("`{key}` is {value}, but must be a positive number"))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>, String> {
        let read = |value: &Value| {
            value.as_bool().ok_or_else(|| format!("`{key}` is {value}, but must be true or false"))
        };
        self.get(key).map(read).transpose()
    }
}

impl Config {
    /// The error completes a sentence about the file.
    pub fn parse(config: &Value) -> Result<Self, String> {
        let fields = Fields(config);
        if describes_draft_model(config) {
            return Err("it describes a draft model, not a main model; name it in speculation.draft".into());
        }
        let naming = match fields.get("model_type") {
            Some(kind) if kind == "gpt_oss" => Naming::Root,
            Some(kind) => {
                return Err(format!("`model_type` is {kind}, and gptoss runs only \"gpt_oss\" models"));
            }
            None if fields.get("num_experts").is_some() => Naming::Original,
            None => return Err("`model_type` is missing, and gptoss runs only \"gpt_oss\" models".into()),
        };
        check_fixed(fields)?;
        let head = fields.count(&["head_dim"], MAX_WIDTH)?;
        let query_heads = fields.count(&["num_attention_heads"], MAX_WIDTH)?;
        let kv_heads = fields.count(&["num_key_value_heads"], MAX_WIDTH / HEAD_DIM / GQA_GROUP)?;
        if head != HEAD_DIM || query_heads != GQA_GROUP * kv_heads {
            return Err(format!(
                "it has {query_heads} heads of {head} on {kv_heads} KV heads, but the kernels need heads of \
                 {HEAD_DIM}, {GQA_GROUP} to each KV head"
            ));
        }
        let experts = fields.count(&["num_local_experts", "num_experts"], MAX_EXPERTS)?;
        let (rope, context) = match naming {
            Naming::Root => (root_rope(fields)?, fields.count(&["max_position_embeddings"], MAX_TOKENS)?),
            Naming::Original => original_rope(fields)?,
        };
        let layers = layer_pattern(fields)?;
        let slides = layers.contains(&Attention::Window);
        let shape = Shape {
            hidden: fields.width("hidden_size")?,
            intermediate: fields.width("intermediate_size")?,
            vocab_size: fields.count(&["vocab_size"], MAX_TOKENS)?,
            kv_heads,
            experts,
            experts_per_token: fields.count(&["num_experts_per_tok", "experts_per_token"], experts)?,
            layers,
            window: if slides { fields.count(&["sliding_window"], MAX_TOKENS)? } else { 1 },
            norm_epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-5) as f32,
            swiglu_limit: fields.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
            rope,
        };
        Ok(Self {
            shape,
            context,
            naming,
            tied_lm_head: fields.flag("tie_word_embeddings")?.unwrap_or(false),
        })
    }

    /// The keys of `config.json` in which the two describe different models. How the tensors are named is none of them.
    pub(super) fn differences(&self, other: &Self) -> Vec<&'static str> {
        let Self { shape, context, naming: _, tied_lm_head } = self;
        let Shape {
            hidden,
            intermediate,
            vocab_size,
            kv_heads,
            experts,
            experts_per_token,
            layers,
            window,
            norm_epsilon,
            swiglu_limit,
            rope,
        } = shape;
        let compared = [
            ("`hidden_size`", *hidden == other.shape.hidden),
            ("`intermediate_size`", *intermediate == other.shape.intermediate),
            ("`vocab_size`", *vocab_size == other.shape.vocab_size),
            ("`num_key_value_heads`", *kv_heads == other.shape.kv_heads),
            ("`num_local_experts`", *experts == other.shape.experts),
            ("`num_experts_per_tok`", *experts_per_token == other.shape.experts_per_token),
            ("`num_hidden_layers` or `layer_types`", *layers == other.shape.layers),
            ("`sliding_window`", *window == other.shape.window),
            ("`rms_norm_eps`", *norm_epsilon == other.shape.norm_epsilon),
            ("`swiglu_limit`", *swiglu_limit == other.shape.swiglu_limit),
            ("`rope_theta`, `rope_scaling` or `rope_parameters`", *rope == other.shape.rope),
            ("`max_position_embeddings`", *context == other.context),
            ("`tie_word_embeddings`", *tied_lm_head == other.tied_lm_head),
        ];
        compared.into_iter().filter(|(_, is_same)| !is_same).map(|(keys, _)| keys).collect()
    }
}

fn check_fixed(config: Fields<'_>) -> Result<(), String> {
    let nested = ["rope_parameters", "rope_scaling"].into_iter().filter_map(|key| config.get(key));
    for fields in nested.map(Fields).chain([config]) {
        for (key, fixed) in FIXED {
            if let Some(found) = fields.positive(key)?
                && found as f32 != fixed as f32
            {
                return Err(format!("`{key}` is {found}, but the kernels compute only with {fixed}"));
            }
        }
    }
    match config.get("quantization_config").and_then(|settings| Fields(settings).get("quant_method")) {
        Some(method) if method != "mxfp4" => Err(format!(
            "`quant_method` is {method}, which gptoss does not read; export the model in MXFP4 or in 16 bits"
        )),
        _ => Ok(()),
    }
}

fn layer_pattern(fields: Fields<'_>) -> Result<Vec<Attention>, String> {
    let count = fields.count(&["num_hidden_layers"], MAX_LAYERS)?;
    let Some(listed) = fields.get("layer_types") else {
        return Ok([Attention::Window, Attention::Full].into_iter().cycle().take(count).collect());
    };
    let listed = listed.as_array().filter(|listed| listed.len() == count);
    let listed = listed.ok_or_else(|| format!("`layer_types` must list all {count} layers"))?;
    let read = |kind: &Value| match kind.as_str() {
        Some("sliding_attention") => Ok(Attention::Window),
        Some("full_attention") => Ok(Attention::Full),
        _ => Err(format!(
            "`layer_types` has {kind}, which is neither \"sliding_attention\" nor \"full_attention\""
        )),
    };
    listed.iter().map(read).collect()
}

struct Yarn {
    theta: f64,
    factor: f64,
    beta_fast: f64,
    beta_slow: f64,
    original_length: f64,
    truncate: bool,
    scale: f64,
}

fn default_scale(factor: f64, weight: f64) -> f64 {
    if factor > 1.0 { 0.1 * weight * factor.ln() + 1.0 } else { 1.0 }
}

fn root_rope(config: Fields<'_>) -> Result<Rope, String> {
    let fields = Fields(config.get("rope_parameters").or(config.get("rope_scaling")).unwrap_or(&Value::Null));
    let theta =
        fields.positive("rope_theta")?.or(config.positive("rope_theta")?).ok_or("`rope_theta` is missing")?;
    let context = config.count(&["max_position_embeddings"], MAX_TOKENS)? as f64;
    let original_length = fields.positive("original_max_position_embeddings")?.unwrap_or(context);
    let factor = match fields.get("rope_type").or(fields.get("type")) {
        Some(kind) if kind == "yarn" => fields.positive("factor")?.unwrap_or(context / original_length),
        Some(kind) if kind != "default" => {
            return Err(format!("`rope_type` is {kind}, but must be \"yarn\" or \"default\""));
        }
        _ => 1.0,
    };
    let weight = |key| fields.get(key).and_then(Value::as_f64).filter(|&weight| weight != 0.0);
    let scale = match (fields.positive("attention_factor")?, weight("mscale"), weight("mscale_all_dim")) {
        (Some(scale), ..) => scale,
        (None, Some(above), Some(below)) => default_scale(factor, above) / default_scale(factor, below),
        _ => default_scale(factor, 1.0),
    };
    Yarn {
        theta,
        factor,
        beta_fast: fields.positive("beta_fast")?.unwrap_or(32.0),
        beta_slow: fields.positive("beta_slow")?.unwrap_or(1.0),
        original_length,
        truncate: fields.flag("truncate")?.unwrap_or(true),
        scale,
    }
    .rope()
}

/// As `root_rope`, with Llama's default and its own way to stretch the slow pairs.
pub fn llama_rope(config: Fields<'_>) -> Result<Rope, String> {
    let fields = Fields(config.get("rope_parameters").or(config.get("rope_scaling")).unwrap_or(&Value::Null));
    let theta = fields.positive("rope_theta")?.or(config.positive("rope_theta")?).unwrap_or(10_000.0);
    let stretches = match fields.get("rope_type").or(fields.get("type")) {
        Some(kind) if kind != "default" && kind != "llama3" => return root_rope(config),
        kind => kind.is_some_and(|kind| kind == "llama3"),
    };
    let mut frequencies: [f64; HEAD_DIM / 2] =
        std::array::from_fn(|pair| theta.powf(-2.0 * pair as f64 / HEAD_DIM as f64));
    if stretches {
        let required = |key| fields.positive(key)?.ok_or_else(|| format!("`{key}` is missing"));
        let low = required("low_freq_factor")?;
        let high = required("high_freq_factor")?;
        let factor = required("factor")?;
        let length = required("original_max_position_embeddings")?;
        for frequency in &mut frequencies {
            let kept = ((length * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            *frequency *= kept + (1.0 - kept) / factor;
        }
    }
    Ok(Rope { frequencies: frequencies.map(|frequency| frequency as f32), scale: 1.0 })
}

fn original_rope(fields: Fields<'_>) -> Result<(Rope, usize), String> {
    let required = |key| fields.positive(key)?.ok_or_else(|| format!("`{key}` is missing"));
    let factor = required("rope_scaling_factor")?.max(1.0);
    let original_length = required("initial_context_length")?;
    let yarn = Yarn {
        theta: required("rope_theta")?,
        factor,
        beta_fast: required("rope_ntk_beta")?,
        beta_slow: required("rope_ntk_alpha")?,
        original_length,
        truncate: false,
        scale: default_scale(factor, 1.0),
    };
    Ok((yarn.rope()?, ((original_length * factor) as usize).clamp(1, MAX_TOKENS)))
}

impl Yarn {
    /// Rounds to F32 where the reference does, since a long context magnifies the last bit of a frequency.
    fn rope(&self) -> Result<Rope, String> {
        let pair_with = |turns: f64| {
            (HEAD_DIM / 2) as f64 * (self.original_length / (turns * TAU)).ln() / self.theta.ln()
        };
        let mut low = pair_with(self.beta_fast);
        let mut high = pair_with(self.beta_slow);
        if self.truncate {
            (low, high) = (low.floor(), high.ceil());
        }
        let low = low.max(0.0);
        let high = high.min((HEAD_DIM - 1) as f64);
        let ramp_width = if high == low { 0.001 } else { high - low };
        let frequencies: [f32; HEAD_DIM / 2] = std::array::from_fn(|pair| {
            let period = self.theta.powf(2.0 * pair as f64 / HEAD_DIM as f64) as f32;
            let kept = 1.0 - ((pair as f32 - low as f32) / ramp_width as f32).clamp(0.0, 1.0);
            (self.factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
        });
        if frequencies.iter().all(|frequency| frequency.is_finite()) && (self.scale as f32).is_finite() {
            Ok(Rope { frequencies, scale: self.scale as f32 })
        } else {
            Err("its rotary settings give frequencies that are not finite; check `rope_theta`".into())
        }
    }
}

/// Whether a `config.json` is a draft model's, whatever model it was made for.
pub fn describes_draft_model(config: &Value) -> bool {
    is_of_family(config, "eagle")
        || describes_dflash(config)
        || ["eagle_config", "draft_vocab_size"].iter().any(|key| !config[key].is_null())
}

pub fn describes_dflash(config: &Value) -> bool {
    is_of_family(config, "dflash") || !config["dflash_config"].is_null()
}

fn is_of_family(config: &Value, family: &str) -> bool {
    let architectures = config["architectures"].as_array().into_iter().flatten();
    let mut names = architectures.chain([&config["speculators_model_type"]]).filter_map(Value::as_str);
    names.any(|name| name.to_lowercase().contains(family))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::checkpoint::Published;

    fn changed(key: &str, value: Value) -> Result<Config, String> {
        let mut config = Published::GptOss20b.config();
        config[key] = value;
        Config::parse(&config)
    }

    #[test]
    fn the_published_yarn_range_is_not_rounded() {
        let rope = Config::parse(&Published::GptOss20b.config()).unwrap().shape.rope;
        for (pair, &frequency) in rope.frequencies.iter().enumerate() {
            let ramp = ((pair as f64 - 8.09278) / (17.39802 - 8.09278)).clamp(0.0, 1.0);
            let expected = 150_000f64.powf(-(pair as f64) / 32.0) * (1.0 - ramp + ramp / 32.0);
            assert!((f64::from(frequency) / expected - 1.0).abs() < 2e-5, "{pair}");
        }
        assert!((rope.scale - 1.346_573_6).abs() < 1e-6);
    }

    #[test]
    fn rope_parameters_mean_the_same_as_rope_scaling() {
        let published = Published::GptOss20b.config();
        let mut newer = published.clone();
        newer["rope_parameters"] = newer["rope_scaling"].take();
        newer["rope_parameters"]["rope_theta"] = newer["rope_theta"].take();
        assert_eq!(Config::parse(&newer), Config::parse(&published));
    }

    #[test]
    fn what_the_kernels_cannot_run_is_refused_by_its_key() {
        for (key, value, words) in [
            ("model_type", json!("llama"), "\"llama\""),
            ("hidden_size", json!(2900), "multiple of 64"),
            ("num_local_experts", json!(129), "from 1 to 128"),
            ("num_experts_per_tok", json!(33), "from 1 to 32"),
            ("head_dim", json!(128), "heads of 128"),
            ("num_key_value_heads", json!(4), "on 4 KV heads"),
            ("layer_types", json!(["full_attention"]), "all 24 layers"),
            ("rope_scaling", json!({"rope_type": "linear"}), "\"linear\""),
            ("vocab_size", json!(-1), "`vocab_size` is -1"),
            ("swiglu_limit", json!("7"), "positive number"),
            ("swiglu_alpha", json!(1.0), "`swiglu_alpha` is 1"),
            ("rope_parameters", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` is 0.5"),
            ("quantization_config", json!({"quant_method": "bitsandbytes"}), "\"bitsandbytes\""),
        ] {
            let message = changed(key, value).unwrap_err();
            assert!(message.contains(words), "{key}: {message}");
        }
    }
}
