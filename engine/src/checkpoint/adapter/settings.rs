//! Reads PEFT's `adapter_config.json`.

use fancy_regex::Regex;
use serde_json::Value;

use crate::checkpoint::Fields;

/// With any of these set, the adapter is not a fixed change to each of the base's weights.
const UNSUPPORTED: [&str; 7] = [
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
];
/// These ways to initialise an adapter also change the base, and the adapter's file does not hold that change.
const CHANGING_THE_BASE: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];
pub(super) const MERGE_IT: &str =
    "merge it into its base with PEFT's `merge_and_unload`, and import the result";

/// How large each module's change is.
#[derive(Debug)]
pub struct Scaling {
    alpha: f64,
    /// The first pattern that matches a module's name gives its alpha.
    alpha_patterns: Vec<(Regex, f64)>,
    /// Rank-stabilised LoRA divides by the rank's square root.
    is_rank_stabilised: bool,
}

impl Scaling {
    /// The error completes a sentence about the file.
    pub fn parse(config: &Value) -> Result<Self, String> {
        let fields = Fields(config);
        if config["peft_type"] != "LORA" {
            return Err(format!(
                "`peft_type` is {}, and gptoss takes only \"LORA\"; {MERGE_IT}",
                config["peft_type"]
            ));
        }
        if let Some(key) = UNSUPPORTED.iter().find(|key| fields.get(key).is_some_and(|value| value != false))
        {
            return Err(format!("`{key}` is set, which gptoss does not support; {MERGE_IT}"));
        }
        let initialisation = config["init_lora_weights"].as_str().unwrap_or_default().to_lowercase();
        if CHANGING_THE_BASE.iter().any(|name| initialisation.starts_with(name)) {
            return Err(format!(
                "`init_lora_weights` is {initialisation:?}, which also changes the base's weights; {MERGE_IT}"
            ));
        }
        let mut alpha_patterns = Vec::new();
        if let Some(patterns) = fields.get("alpha_pattern") {
            for (pattern, alpha) in patterns.as_object().ok_or("`alpha_pattern` must be an object")? {
                // PEFT takes a pattern to match the last parts of a module's name.
                let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|_| {
                    format!("`alpha_pattern` has {pattern:?}, which is no regular expression")
                })?;
                alpha_patterns.push((regex, number("alpha_pattern", alpha)?));
            }
        }
        Ok(Self {
            alpha: number("lora_alpha", &config["lora_alpha"])?,
            alpha_patterns,
            is_rank_stabilised: fields.flag("use_rslora")?.unwrap_or(false),
        })
    }

    /// A module's rank is read off its tensors, so `r` and `rank_pattern` are not needed.
    pub fn of(&self, module: &str, rank: usize) -> f32 {
        // An adapter on a parameter goes by that parameter's name.
        let names = [module.to_owned(), format!("{module}.weight")];
        let matches = |regex: &Regex| names.iter().any(|name| regex.is_match(name).unwrap_or(false));
        let found = self.alpha_patterns.iter().find(|(regex, _)| matches(regex));
        let alpha = found.map_or(self.alpha, |&(_, alpha)| alpha);
        let divisor = if self.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 };
        (alpha / divisor) as f32
    }
}

fn number(key: &str, value: &Value) -> Result<f64, String> {
    value.as_f64().ok_or_else(|| format!("`{key}` has {value}, but must have a number"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pattern_matches_whole_parts_at_the_end_of_a_name() {
        let patterns = json!({"layers.1.self_attn.q_proj": 4, "proj": 1, "[kq]_proj": 32});
        let config =
            json!({"peft_type": "LORA", "lora_alpha": 16, "alpha_pattern": patterns, "use_rslora": true});
        let scaling = Scaling::parse(&config).unwrap();
        let scale = |module: &str| scaling.of(&format!("model.layers.{module}"), 4);
        assert_eq!(
            ["1.self_attn.q_proj", "11.self_attn.q_proj", "1.self_attn.v_proj"].map(scale),
            [2.0, 16.0, 8.0]
        );
    }

    #[test]
    fn an_adapter_that_is_no_fixed_change_of_weights_is_refused_by_its_key() {
        for (key, value) in [
            ("peft_type", json!("PREFIX_TUNING")),
            ("alora_invocation_tokens", json!([1, 2])),
            ("layer_replication", json!([[0, 2]])),
            ("init_lora_weights", json!("pissa_niter_4")),
            ("lora_alpha", json!(null)),
            ("alpha_pattern", json!({"(": 1})),
        ] {
            let mut config = json!({"peft_type": "LORA", "lora_alpha": 8, "use_qalora": false});
            assert!(Scaling::parse(&config).is_ok());
            config[key] = value;
            assert!(Scaling::parse(&config).unwrap_err().contains(key), "{key}");
        }
    }
}
