//! The settings file, and the parts of a checkpoint that describe its tensors.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use gptoss::settings::{Environment, Settings};
use gptoss_engine::checkpoint::{Checkpoint, Published};
use gptoss_engine::options::{DeviceKind, Options};
use gptoss_engine::plan::MemoryPlan;
use serde_json::{Value, json};
use tempfile::TempDir;

const SHARD: &str = "model.safetensors";
/// Of the sparse file that a header may ask for.
const MAX_DATA: u64 = 1 << 32;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

pub fn settings_files() -> Vec<Vec<u8>> {
    let every_key =
        include_str!("../../../configs/gptoss.toml").lines().filter(|line| !line.starts_with("# "));
    let every_key: Vec<&str> =
        every_key.map(|line| line.trim_start_matches('#')).filter(|line| !line.is_empty()).collect();
    vec![every_key.join("\n").into(), include_str!("../seeds/settings.toml").into()]
}

pub fn settings(input: &[u8]) -> bool {
    let file = FOLDER.path().join("gptoss.toml");
    fs::write(&file, input).unwrap();
    let environment: Environment =
        [("HOME".to_owned(), FOLDER.path().as_os_str().to_owned())].into_iter().collect();
    match Settings::load(Some(&file), &environment, &[]) {
        Ok(settings) => {
            let _ = (gptoss::models::engine_options(&settings), gptoss::api::ApiOptions::from(&settings));
            true
        }
        Err(error) => {
            for problem in error.to_string().lines() {
                let line = problem
                    .strip_prefix(&format!("{}:", file.display()))
                    .and_then(|rest| rest.split(':').next());
                assert!(
                    line.is_some_and(|line| line.parse::<usize>().is_ok()),
                    "no file and line in {problem:?}"
                );
            }
            false
        }
    }
}

/// Returns its `config.json`.
pub fn write_small_checkpoint(folder: &Path) -> Value {
    let mut config = Published::GptOss20b.config();
    let small = json!({
        "num_hidden_layers": 1, "layer_types": ["sliding_attention"], "num_local_experts": 4, "vocab_size": 320,
        "num_attention_heads": 8, "num_key_value_heads": 1, "hidden_size": 64, "intermediate_size": 64,
    });
    config.as_object_mut().unwrap().extend(small.as_object().unwrap().clone());
    gptoss_engine::random::write(folder, &config).unwrap();
    config
}

pub fn header_of(shard: &Path) -> Value {
    let shard = fs::read(shard).unwrap();
    serde_json::from_slice(&shard[8..][..u64::from_le_bytes(*shard.first_chunk().unwrap()) as usize]).unwrap()
}

/// Writes a shard with `header`, and with zeros for as much data as that asks for.
pub fn write_shard(path: &Path, header: &Value) {
    let tensors = header.as_object().into_iter().flatten();
    let ends = tensors.filter_map(|(_, tensor)| tensor["data_offsets"][1].as_u64());
    let data = ends.max().unwrap_or(0).min(MAX_DATA);
    let header = header.to_string();
    fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    let shard = fs::File::options().write(true).open(path).unwrap();
    shard.set_len(8 + header.len() as u64 + data).unwrap();
}

/// An input is `[config.json, the shard's header, the index or null]`, or else the shard's own bytes.
pub fn checkpoints() -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let config = write_small_checkpoint(folder.path());
    let header = header_of(&folder.path().join(SHARD));
    let indexes = [Value::Null, json!({"weight_map": {"lm_head.weight": SHARD}})];
    indexes.map(|index| json!([config, header, index]).to_string().into()).into()
}

pub fn checkpoint(input: &[u8]) -> bool {
    let path = |name| FOLDER.path().join(name);
    drop(fs::remove_file(path("model.safetensors.index.json")));
    match serde_json::from_slice::<[Value; 3]>(input) {
        Ok([config, header, index]) => {
            fs::write(path("config.json"), config.to_string()).unwrap();
            if !index.is_null() {
                fs::write(path("model.safetensors.index.json"), index.to_string()).unwrap();
            }
            write_shard(&path(SHARD), &header);
        }
        Err(_) => {
            fs::write(path("config.json"), Published::GptOss20b.config().to_string()).unwrap();
            fs::write(path(SHARD), input).unwrap();
        }
    }
    match Checkpoint::open(FOLDER.path()) {
        Ok(checkpoint) => {
            let options = Options { device: Some(DeviceKind::Cpu), ..Options::new(path("cache")) };
            drop(MemoryPlan::new(&checkpoint, &options, &[]).map(|plan| (plan.check(), plan.to_string())));
            true
        }
        Err(error) => {
            assert!(error.path.starts_with(FOLDER.path()) && !error.problem.is_empty(), "{error}");
            false
        }
    }
}
