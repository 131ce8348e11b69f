//! A checkpoint's `generation_config.json`, which gives the sampling of requests that name none. The tokenizer
//! reads its stop tokens.

use std::path::Path;

use serde_json::Value;

use crate::check::check_sampling;
use crate::checkpoint::{CheckpointError, Fields, read_json_if_present};
use crate::request::{Filter, SamplingParams};

pub const FILE_NAME: &str = crate::tokenizer::GENERATION_CONFIG;
/// Fields by which `transformers` would choose other tokens and we cannot, each with the number that turns it off.
const UNSUPPORTED: [(&str, f64); 11] = [
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("guidance_scale", 1.0),
    ("encoder_repetition_penalty", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("penalty_alpha", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
];
/// The same for fields that are off only when they are null or an empty list.
const UNSUPPORTED_IF_SET: [&str; 11] = [
    "bad_words_ids",
    "force_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "sequence_bias",
    "stop_strings",
    "top_h",
    "forced_bos_token_id",
    "exponential_decay_length_penalty",
    "watermarking_config",
    "dola_layers",
];

/// `None` if the checkpoint has no such file.
pub fn read(folder: &Path) -> Result<Option<SamplingParams>, CheckpointError> {
    let path = folder.join(FILE_NAME);
    let refusal = |problem| CheckpointError::new(&path, format!("{problem}; correct the file, or remove it"));
    read_json_if_present(&path)?.map(|config| parse(&config).map_err(refusal)).transpose()
}

/// A field that is missing or null keeps the API's own default. That includes `top_k`, which `transformers`
/// would set to 50: gpt-oss names none, and is meant to be sampled without one.
pub fn parse(config: &Value) -> Result<SamplingParams, String> {
    if !config.is_object() {
        return Err("it must hold a JSON object".into());
    }
    let fields = Fields(config);
    check_supported(fields)?;
    let number = |key: &str, default: f32| {
        let Some(value) = fields.get(key) else { return Ok(default) };
        let number = value.as_f64().map(|number| number as f32);
        number.ok_or_else(|| format!("`{key}` is {value}, but must be a number"))
    };
    let default = SamplingParams::default();
    let is_greedy = fields.flag("do_sample")? == Some(false);
    let sampling = SamplingParams {
        temperature: if is_greedy { 0.0 } else { number("temperature", default.temperature)? },
        filter: Filter {
            top_k: fields.get("top_k").map_or(Ok(default.filter.top_k), top_k)?,
            top_p: number("top_p", default.filter.top_p)?,
            min_p: number("min_p", default.filter.min_p)?,
        },
        presence_penalty: number("presence_penalty", default.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", default.frequency_penalty)?,
        repetition_penalty: number("repetition_penalty", default.repetition_penalty)?,
        ..default
    };
    check_sampling(&sampling).map_err(|refusal| refusal.to_string())?;
    Ok(sampling)
}

fn check_supported(fields: Fields<'_>) -> Result<(), String> {
    let is_on = |&(key, off): &(&str, f64)| fields.get(key).is_some_and(|value| value.as_f64() != Some(off));
    let has_items = |key: &&str| fields.get(key).is_some_and(|value| *value != Value::Array(Vec::new()));
    let found = UNSUPPORTED.into_iter().find(is_on).map(|(key, _)| key);
    match found.or(UNSUPPORTED_IF_SET.into_iter().find(has_items)) {
        Some(key) => Err(format!("`{key}` is set, which gptoss does not support")),
        None => Ok(()),
    }
}

/// Files that were written for vLLM spell "all" as -1.
fn top_k(value: &Value) -> Result<usize, String> {
    if *value == -1 {
        return Ok(0);
    }
    let count = value.as_u64().and_then(|count| usize::try_from(count).ok());
    count.ok_or_else(|| format!("`top_k` is {value}, but must be a whole number, or 0 for all tokens"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_that_names_no_sampling_keeps_temperature_1_without_filters() {
        let like_gpt_oss = json!({"do_sample": true, "eos_token_id": [200_002, 199_999, 200_012]});
        for config in
            [like_gpt_oss, json!({"temperature": null, "top_k": -1, "num_beams": 1, "suppress_tokens": []})]
        {
            assert_eq!(parse(&config), Ok(SamplingParams::default()), "{config}");
        }
    }

    #[test]
    fn each_field_is_read_and_no_sampling_means_greedy() {
        let config = json!({
            "temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25,
            "presence_penalty": -1, "frequency_penalty": 2, "repetition_penalty": 1.5,
        });
        let expected = SamplingParams {
            temperature: 0.5,
            filter: Filter { top_k: 7, top_p: 0.75, min_p: 0.25 },
            presence_penalty: -1.0,
            frequency_penalty: 2.0,
            repetition_penalty: 1.5,
            ..SamplingParams::default()
        };
        assert_eq!(parse(&config), Ok(expected));
        assert_eq!(parse(&json!({"do_sample": false, "temperature": 0.5})).unwrap().temperature, 0.0);
    }

    #[test]
    fn a_value_that_a_request_could_not_have_is_refused_by_name() {
        for (key, value) in [
            ("temperature", json!(3)),
            ("temperature", json!("0.5")),
            ("top_p", json!(1e300)),
            ("top_k", json!(0.5)),
            ("repetition_penalty", json!(0)),
            ("do_sample", json!("yes")),
            ("no_repeat_ngram_size", json!(3)),
            ("stop_strings", json!("END")),
            ("top_h", json!(0.4)),
            ("forced_bos_token_id", json!(0)),
            ("min_length", json!(20)),
        ] {
            let problem = parse(&json!({key: value})).unwrap_err();
            assert!(problem.contains(key), "{problem}");
        }
        assert!(parse(&json!([])).is_err());
    }
}
