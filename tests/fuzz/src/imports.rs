//! The parts of a GGUF and of an adapter that describe their tensors.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::convert::gguf::Gguf;
use gptoss_engine::convert::{OffGrid, losses_of_adapter};
use gptoss_engine::options::{Share, WeightDtype};
use gptoss_engine::packed;
use gptoss_engine::progress::Progress;
use gptoss_tests::stand_in::exports;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::TOKENIZER;
use crate::files::{header_of, write_shard, write_small_checkpoint};

/// The zeros that follow a GGUF's header. They hold the weights of the small checkpoint.
const GGUF_DATA_BYTES: u64 = 1 << 20;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    write_small_checkpoint(&folder.path().join("base"));
    folder
});

fn path(name: &str) -> PathBuf {
    FOLDER.path().join(name)
}

/// An input is a file's header.
pub fn ggufs() -> Vec<Vec<u8>> {
    let plain = exports::Gguf::of(&path("base"));
    let mut with_defaults = plain.clone();
    with_defaults.metadata.extend([
        ("general.sampling.temp".into(), json!(0.5)),
        ("tokenizer.ggml.eos_token_ids".into(), json!([261, 262])),
        ("tokenizer.ggml.tokens".into(), json!(["Ā", "ā"])),
        ("tokenizer.chat_template".into(), json!("<|start|> <|channel|> <|message|>")),
    ]);
    vec![plain.header(), with_defaults.header()]
}

pub fn gguf(input: &[u8]) -> bool {
    let file = path("model.gguf");
    fs::write(&file, input).unwrap();
    fs::File::options()
        .write(true)
        .open(&file)
        .unwrap()
        .set_len(input.len() as u64 + GGUF_DATA_BYTES)
        .unwrap();
    let gguf = match Gguf::open(&file) {
        Ok(gguf) => gguf,
        Err(error) => {
            assert!(error.path == file && !error.problem.contains(char::is_control), "{error:?}");
            return false;
        }
    };
    drop((gguf.generation_config(), gguf.check_tokenizer(&TOKENIZER)));
    fs::create_dir_all(path("converted")).unwrap();
    if gguf.conversion.write(&path("converted"), OffGrid::Round, |_| ()).is_ok() {
        Checkpoint::open(&path("converted")).expect("what has been converted loads");
    }
    true
}

/// An input is `[adapter_config.json, the header of the adapter's file]`.
pub fn adapters() -> Vec<Vec<u8>> {
    let modules = [
        ("model.layers.0.self_attn.k_proj", [64, 64]),
        ("model.layers.0.mlp.experts.down_projs.3", [64, 64]),
        ("lm_head", [320, 64]),
    ];
    exports::write_adapter(&path("seed"), "base", &modules, 0.1);
    let mut config: Value =
        serde_json::from_slice(&fs::read(path("seed/adapter_config.json")).unwrap()).unwrap();
    config["alpha_pattern"] = json!({"k_proj": 3});
    vec![json!([config, header_of(&path("seed/adapter_model.safetensors"))]).to_string().into()]
}

pub fn adapter(input: &[u8]) -> bool {
    let Ok([config, header]) = serde_json::from_slice::<[Value; 2]>(input) else { return false };
    let folder = path("adapter");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
    write_shard(&folder.join("adapter_model.safetensors"), &header);
    match Checkpoint::open(&path("base")).unwrap().with_adapter(&folder) {
        Ok(checkpoint) => {
            drop(losses_of_adapter(&checkpoint));
            drop(packed::open(
                &checkpoint,
                WeightDtype::Int8,
                Share::WHOLE,
                &path("cache"),
                &Progress::default(),
            ));
            true
        }
        Err(error) => {
            assert!(error.path.starts_with(&folder) && !error.problem.is_empty(), "{error}");
            false
        }
    }
}
