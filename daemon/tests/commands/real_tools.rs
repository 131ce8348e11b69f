//! Files that `transformers`, PEFT, llama.cpp and Ollama have written import, and score as `transformers` does.
//!
//! `tests/run import` has `tests/reference/import_oracle.py` write them, into the folder that `IMPORT_ORACLE` names.

use std::fs;
use std::path::{Path, PathBuf};

use gptoss_engine::options::{CpuPath, DeviceKind, Options, Policy, WeightDtype};
use gptoss_tests::expected::Expected;
use gptoss_tests::scoring::scored;

use crate::user::{User, names_in};

fn oracle(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("IMPORT_ORACLE").expect("`tests/run import` sets IMPORT_ORACLE")).join(name)
}

/// Has the oracle's files in `from`.
fn user() -> User {
    let user = User::new();
    std::os::unix::fs::symlink(oracle(""), user.path("from")).unwrap();
    user
}

fn options(user: &User) -> Options {
    Options {
        device: Some(DeviceKind::Cpu),
        threads: Some(1),
        context: Some(512),
        policy: Policy { running: 1, ..Policy::default() },
        ..Options::new(user.path(".cache/gptoss"))
    }
}

fn expected(name: &'static str) -> Expected {
    Expected::read(name, &oracle(&format!("{name}.json")))
}

/// The installed `model` scores within the usual limits of the oracle's `name`.
#[track_caller]
fn assert_matches(user: &User, model: &str, name: &'static str) {
    let expected = expected(name);
    let scores = scored(&user.model(model), &options(user), &expected.tokens);
    expected.judge(&scores, 1.0).assert_passed(&format!("{model} against {name}"));
}

/// As `assert_matches`, and the base would not pass for it.
#[track_caller]
fn assert_is_tuned(user: &User, model: &str, name: &'static str) {
    assert_matches(user, model, name);
    assert!(!expected(name).judge(&expected("base").float32, 1.0).passed(), "{name} is too near its base");
}

/// Every weight of the installed `model` is the oracle's, bit for bit.
#[track_caller]
fn assert_is_exact(user: &User, model: &str, name: &'static str) {
    let expected = expected(name);
    let options =
        Options { cpu_path: Some(CpuPath::Reference), dense: Some(WeightDtype::Bf16), ..options(user) };
    expected.judge_unrounded(&scored(&user.model(model), &options, &expected.tokens)).assert_passed(model);
}

fn shard_of(user: &User, model: &str) -> Vec<u8> {
    fs::read(user.model(model).join("model.safetensors")).unwrap()
}

/// The figure in a message is the one that PyTorch has worked out, but for the rounding of its last digit.
#[track_caller]
fn assert_gives_figure(message: &str, adapter: &str) {
    let before = message.split_once("% of that change survives").unwrap_or_else(|| panic!("{message}")).0;
    let figure: f64 = before.rsplit(' ').next().unwrap().parse().unwrap();
    let exact: f64 = fs::read_to_string(oracle(&format!("{adapter}.survives"))).unwrap().parse().unwrap();
    println!("{adapter}: {figure}% survives, and {exact}% over all weights");
    assert!((figure - exact).abs() < 0.15, "{figure} for {exact}");
}

#[test]
#[ignore = "needs IMPORT_ORACLE"]
fn save_pretrained_in_mxfp4_loads_as_it_is() {
    let user = user();
    let shard = fs::read(oracle("mxfp4/model.safetensors")).unwrap();
    let header =
        String::from_utf8_lossy(&shard[8..][..u64::from_le_bytes(*shard.first_chunk().unwrap()) as usize]);
    assert!(
        header.contains("gate_up_proj_blocks") && header.contains(r#"gate_up_proj_bias":{"dtype":"F32""#)
    );
    user.run("import from/mxfp4").succeeds(&["local/mxfp4"]);
    assert!(shard_of(&user, "local--mxfp4") == shard);
    assert_matches(&user, "local--mxfp4", "base");
    assert_is_exact(&user, "local--mxfp4", "base");
}

#[test]
#[ignore = "needs IMPORT_ORACLE"]
fn save_pretrained_in_bf16_imports_without_loss() {
    let user = user();
    user.run("plan --model from/bf16").fails(&["dequantised", "gptoss import"]);
    user.run("import from/bf16 --as acme/tune").succeeds(&["100%"]);
    assert_is_tuned(&user, "acme--tune", "bf16");
    assert_is_exact(&user, "acme--tune", "bf16");
}

#[test]
#[ignore = "needs IMPORT_ORACLE"]
fn an_adapter_scores_as_pefts_merged_model_does() {
    let user = user();
    user.run("import from/original --as acme/original").succeeds(&[]);
    for adapter in ["attention", "dora", "beyond-attention", "biased"] {
        // The adapter names the folder of its base.
        user.run(&format!("import from/{adapter}")).succeeds(&[]);
        assert_is_tuned(&user, &format!("local--{adapter}"), adapter);
    }
    user.run("import from/attention --base acme/original --as acme/fused").succeeds(&[]);
    assert_is_tuned(&user, "acme--fused", "attention");
}

#[test]
#[ignore = "needs IMPORT_ORACLE"]
fn a_change_to_the_experts_is_refused_with_its_figure_and_rounded_on_request() {
    let user = user();
    for adapter in ["faint-experts", "strong-experts"] {
        for source in [format!("from/{adapter}"), format!("from/{adapter}-merged --base from/base")] {
            let refusal = user.run(&format!("import {source} --as acme/tune")).fails(&["--accept-loss"]);
            assert_gives_figure(&refusal.output, adapter);
            assert_eq!(names_in(&user.model("")), [".partial"]);

            let accepted = user.run(&format!("import {source} --as acme/tune --accept-loss")).succeeds(&[]);
            assert_gives_figure(&accepted.output, adapter);
            assert_matches(&user, "acme--tune", adapter);
            user.run("rm acme/tune").succeeds(&[]);
        }
    }
    assert!(!expected("strong-experts").judge(&expected("base").float32, 1.0).passed());
    user.run("import from/faint-experts-merged").fails(&["would move", "--base", "--accept-loss"]);
}

#[test]
#[ignore = "needs IMPORT_ORACLE"]
fn llama_cpps_files_import_whole_or_split() {
    let user = user();
    user.run("import from/q8.gguf").succeeds(&["local/q8 in"]);
    assert_matches(&user, "local--q8", "o200k");
    assert!(names_in(&oracle("split")).len() > 1);
    user.run("import from/split --as acme/split").succeeds(&[]);
    assert_matches(&user, "acme--split", "o200k");
}

#[test]
#[ignore = "needs IMPORT_ORACLE"]
fn ollamas_files_import_by_name_or_by_path_and_a_pull_points_to_them() {
    let user = user();
    std::os::unix::fs::symlink(oracle("ollama/.ollama"), user.path(".ollama")).unwrap();
    user.run("pull gpt-oss-20b").fails(&[
        "gptoss import '",
        "library/gpt-oss/20b' --as gpt-oss-20b",
        "OFFLINE",
    ]);
    user.run("import gpt-oss:20b").succeeds(&["Installed: ollama/gpt-oss-20b"]);
    assert!(!user.model("gpt-oss-20b").exists());
    assert_matches(&user, "ollama--gpt-oss-20b", "o200k");
    let sampling = gptoss_engine::generation_config::read(&user.model("ollama--gpt-oss-20b")).unwrap();
    assert_eq!(sampling.unwrap().filter.top_k, 7);

    let manifest = "from/early-ollama/.ollama/models/manifests/registry.ollama.ai/library/gpt-oss/latest";
    user.run(&format!("import {manifest}")).succeeds(&["Installed: ollama/gpt-oss in"]);
    assert_matches(&user, "ollama--gpt-oss", "o200k");
}
