//! What the loader takes, and how it refuses the rest.

use std::fs;
use std::path::{Path, PathBuf};

use gptoss_engine::checkpoint::{Checkpoint, Dtype};
use gptoss_engine::plan::MemoryPlan;
use gptoss_engine::request::{Event, FinishReason, Request};
use gptoss_tests::stand_in::exports::write_adapter;
use gptoss_tests::stand_in::exports::{Array, read_arrays, replace_arrays};
use gptoss_tests::stand_in::{Tiny, write_sparse_120b};
use serde_json::json;

use crate::support::{Fixture, edit_json};

const DOWN_BIAS: &str = "model.layers.1.mlp.experts.down_proj_bias";

#[track_caller]
fn assert_refused(fixture: &Fixture, file: &Path, words: &[&str]) {
    let error = Checkpoint::open(&fixture.model).err().expect("a refusal");
    assert_eq!(error.path, file, "{error}");
    assert!(words.iter().all(|word| error.problem.contains(word)), "{error}");
}

fn rename_tensor(fixture: &Fixture, from: &str, to: &str) -> PathBuf {
    fixture.edit_tensor(from, |header, _| {
        let entry = header.as_object_mut().unwrap().remove(from).unwrap();
        header[to] = entry;
    })
}

#[test]
fn the_true_120b_tensor_list_passes_and_gives_a_plan() {
    let mut fixture = Fixture::empty();
    write_sparse_120b(&fixture.model).unwrap();
    let checkpoint = Checkpoint::open(&fixture.model).unwrap();
    assert_eq!(checkpoint.bytes(), 65_248_815_744);
    fixture.options.cache_tokens = Some(131_072);
    let plan = MemoryPlan::new(&checkpoint, &fixture.options, &[]).unwrap();
    let full_layers = 131_072 * 36_864;
    assert!((full_layers..full_layers * 4 / 3).contains(&plan.cache_bytes()));
    let without_cache = (plan.total_bytes() - plan.cache_bytes()) as f64;
    assert!((64e9..=checkpoint.bytes() as f64 + 1e9).contains(&without_cache), "{plan}");
}

#[test]
fn a_cut_missing_or_fake_shard_is_named() {
    let fixture = Fixture::new(Tiny::Basic);
    let shard = fixture.shard_of(DOWN_BIAS);
    let whole = fs::read(&shard).unwrap();
    for (bytes, words) in [
        (&whole[..whole.len() - 1], "cut download"),
        (&whole[..100], "cut download"),
        (&[][..], "cut download"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (&[0xff; 64], "no valid safetensors header"),
    ] {
        fs::write(&shard, bytes).unwrap();
        assert_refused(&fixture, &shard, &[words]);
    }
    fs::remove_file(&shard).unwrap();
    assert_refused(&fixture, &shard, &["incomplete"]);
}

#[test]
fn every_name_type_and_shape_is_checked() {
    let fixture = Fixture::new(Tiny::Basic);
    let shard = fixture.edit_tensor(DOWN_BIAS, |header, _| header[DOWN_BIAS]["dtype"] = json!("I16"));
    assert_refused(&fixture, &shard, &[DOWN_BIAS, "is I16", "must be BF16, F16 or F32"]);

    let fixture = Fixture::new(Tiny::Basic);
    let shard = fixture
        .edit_tensor(DOWN_BIAS, |header, _| header[DOWN_BIAS]["shape"].as_array_mut().unwrap().reverse());
    assert_refused(&fixture, &shard, &[DOWN_BIAS, "config.json"]);

    let fixture = Fixture::new(Tiny::Basic);
    rename_tensor(&fixture, DOWN_BIAS, "stray");
    assert_refused(&fixture, &fixture.model, &["no file holds", DOWN_BIAS]);

    let fixture = Fixture::new(Tiny::Basic);
    fixture.edit_config("tie_word_embeddings", json!(true));
    assert_refused(&fixture, &fixture.shard_of("lm_head.weight"), &["lm_head.weight", "no place"]);
}

#[test]
fn weights_in_f32_or_f16_give_what_the_same_values_give_in_bf16() {
    let fixture = Fixture::new(Tiny::Basic);
    let mut arrays = read_arrays(&fixture.model);
    let mut logprobs_in = |dtype| {
        for array in arrays.values_mut().filter(|array| array.dtype != Dtype::U8) {
            *array = Array::of(dtype, &array.shape, &array.values());
        }
        replace_arrays(&fixture.model, &arrays);
        fixture.logprobs()
    };
    // This rounds the few values that are too small for F16, after which all three dtypes hold them all.
    let in_f16 = logprobs_in(Dtype::F16);
    assert_eq!(logprobs_in(Dtype::F32), in_f16);
    assert_eq!(logprobs_in(Dtype::BF16), in_f16);
}

#[test]
fn a_stop_token_of_the_checkpoints_own_ends_a_reply_unseen() {
    let fixture = Fixture::new(Tiny::Basic);
    let reply = || {
        let mut request = Request { max_tokens: Some(5), ..Request::new(vec![1, 2, 3]) };
        request.sampling.logit_bias = [(u32::from(b'x'), 100.0)].into();
        let events: Vec<Event> = fixture.engine().events(request).unwrap().into_iter().collect();
        let Some(Event::Finished(finished)) = events.last() else { panic!("{events:?}") };
        (finished.reason.clone(), events.len() - 1, format!("{events:?}").contains("\"x\""))
    };
    assert_eq!(reply(), (FinishReason::Length, 5, true));
    edit_json(&fixture.model.join("generation_config.json"), |config| config["eos_token_id"] = json!([b'x']));
    assert_eq!(reply(), (FinishReason::StopToken, 1, false));
    assert_eq!(fixture.tokenizer().stop_tokens().len(), 4, "Harmony's own stay");
}

#[test]
fn other_kinds_of_export_are_told_what_to_do() {
    for name in ["gate_up_proj", "gate_up_projs.0.weight"] {
        let fixture = Fixture::new(Tiny::Basic);
        let shard = rename_tensor(&fixture, DOWN_BIAS, &format!("model.layers.1.mlp.experts.{name}"));
        assert_refused(&fixture, &shard, &["dequantised", "MXFP4"]);
    }
    let fixture = Fixture::new(Tiny::Basic);
    fixture.edit_config("model_type", json!("llama"));
    assert_refused(&fixture, &fixture.model.join("config.json"), &["llama", "gpt_oss"]);

    for (files, words) in [
        ("model.gguf", "gptoss import"),
        ("adapter_config.json", "gptoss import"),
        ("adapter_config.json adapter_model.safetensors config.json", "gptoss import"),
    ] {
        let fixture = Fixture::empty();
        fs::create_dir(&fixture.model).unwrap();
        for file in files.split(' ') {
            fs::write(fixture.model.join(file), "").unwrap();
        }
        assert_refused(&fixture, &fixture.model, &[words]);
    }
}

#[test]
fn an_index_cannot_point_outside_the_folder() {
    let fixture = Fixture::new(Tiny::Basic);
    let index = fixture.model.join("model.safetensors.index.json");
    fs::write(&index, json!({"weight_map": {"a": "../other.safetensors"}}).to_string()).unwrap();
    assert_refused(&fixture, &index, &["files of this folder"]);
}

#[test]
fn an_adapters_file_beside_a_model_without_an_index_is_no_shard_of_it() {
    let folder = Tiny::Original.temporary();
    let bytes = || Checkpoint::open(folder.path()).unwrap().bytes();
    let alone = bytes();
    write_adapter(folder.path(), "original", &[("model.layers.0.self_attn.v_proj", [128, 128])], 0.1);
    assert_eq!(bytes(), alone);
}
