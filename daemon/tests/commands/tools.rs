//! `gptoss doctor`, `chat`, `connect`, `completions` and `manual`.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::appliance::Appliance;
use crate::finding::write_checkpoint;
use crate::mock_hub::SHARD;
use crate::user::{BINARY, User, names_in};

/// Random weights pass every other check.
pub const ONLY_THE_ANSWERS: &str = "these checks failed: known answers\n";

#[test]
fn doctor_takes_the_steps_of_a_start_and_gives_the_cure_for_each_failure() {
    let user = User::new().with("VLLM_USE_V1", "secret").with("GPTOSS_DEVICE_KIND", "cpu");
    write_checkpoint(&user.path("tune"));
    let doctor = |more: &str| user.run(&format!("doctor --model tune --set model.context=512 {more}"));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    doctor(&format!("--listen {}", taken.local_addr().unwrap())).fails(&[
        "FAILED   port",
        "server.listen",
        "skipped  bandwidth",
    ]);
    assert!(!user.path(".cache/gptoss").exists(), "it loaded a model beside a possible server");
    let output = doctor("--listen 0")
        .fails(&["VLLM_USE_V1: no effect", "ok       vocabulary", " GB/s", ONLY_THE_ANSWERS])
        .output;
    assert!(!output.contains("secret"));
    doctor("--listen 0 --set model.known_answers=false").succeeds(&["warning  known answers"]);
    doctor("--listen 0 --set memory.limit=2MiB").fails(&["FAILED   memory", "raise memory.limit"]);
    doctor("--set model.dens=bf16").fails(&["FAILED   settings", "did you mean model.dense?"]);
    user.run("doctor --listen 0").fails(&["FAILED   checkpoint", "gptoss pull gpt-oss-20b"]);
    fs::write(user.path("tune/gptoss-vocabulary.json"), "{").unwrap();
    doctor("--listen 0").fails(&["FAILED   vocabulary"]);
    fs::write(user.path("tune").join(SHARD), "cut").unwrap();
    doctor("--listen 0").fails(&["FAILED   checkpoint", SHARD]);
}

#[test]
fn accuracy_prints_a_row_for_each_dtype_and_leaves_the_verdict_to_a_load() {
    let user = User::new().with("GPTOSS_DEVICE_KIND", "cpu");
    write_checkpoint(&user.path("tune"));
    let rows = ["\nint8  ", "\nint6  ", "\nmxfp4  ", "By these figures: model.dense = int"];
    user.run("accuracy --model tune").succeeds(&rows);
    user.run("plan --model tune --set model.context=512")
        .succeeds(&["model.dense = auto (the next load measures"]);
}

#[test]
fn beside_a_daemon_doctor_names_the_folder_of_its_models_though_it_serves_none_of_them() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    let user = &appliance.user;
    let _daemon = appliance.start();
    write_checkpoint(&user.path("tune"));
    user.run("use ./tune").succeeds(&[]);
    let finding = format!("disk           {} has", user.path(".local/share/gptoss/models").display());
    user.run("doctor --set model.folder=elsewhere").fails(&[&finding, ONLY_THE_ANSWERS]);
}

#[test]
fn beside_a_daemon_doctor_asks_it_and_chat_and_connect_find_it() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    let user = &appliance.user;
    let daemon = appliance.start();
    // A load would write it again.
    fs::remove_dir_all(user.path(".cache/gptoss")).unwrap();
    let output = user.run("doctor --json").fails(&[ONLY_THE_ANSWERS]).output;
    let report: Value = serde_json::from_str(output.rsplit_once("error: ").unwrap().0).unwrap();
    let checks = report["checks"].as_array().unwrap();
    for name in ["daemon", "settings", "driver", "checkpoint", "port"] {
        assert!(
            checks.iter().any(|check| check["name"] == name && check["verdict"] == "ok"),
            "{name} in {report}"
        );
    }
    assert_eq!(report["daemon"]["model"], "acme/a");
    assert!(!user.path(".cache/gptoss").exists());

    let shell = |script: &str| user.spawn(Command::new("/bin/sh").args(["-ec", script, BINARY])).wait();
    let asked = || appliance.status()["cache"]["asked"].as_u64().unwrap();
    let chat = |lines: &str| {
        let before = asked();
        shell(&format!("printf '{lines}' | \"$0\" chat --effort none --max-tokens 1")).succeeds(&[]);
        asked() - before
    };
    let one_turn = chat("a\\n");
    assert_eq!(chat("a\\n/clear\\na\\n/quit\\na\\n"), 2 * one_turn);
    assert!(chat("a\\na\\n") > 2 * one_turn, "the second turn has the first in it");
    user.run(&format!("chat {}", "long".repeat(200))).fails(&["maximum context length is 512"]);

    let connect = |client: &str, then: &str| shell(&format!("eval \"$(\"$0\" connect {client})\"; {then}"));
    connect("openai", "echo $OPENAI_BASE_URL $OPENAI_API_KEY")
        .succeeds(&[&format!("{}/v1 none", daemon.url)]);
    connect("anthropic --url https://spark:8000/v1/", "echo $ANTHROPIC_BASE_URL.")
        .succeeds(&["https://spark:8000."]);
    let with_url = format!("claude-code --url {}", daemon.url);
    connect(&with_url, "echo $CLAUDE_CODE_MAX_CONTEXT_TOKENS.").succeeds(&["512."]);
    connect("opencode", "echo $OPENCODE_CONFIG_CONTENT")
        .succeeds(&[r#""limit":{"context":512,"output":128}"#]);
    connect("aider", r#"cat "$AIDER_MODEL_METADATA_FILE""#).succeeds(&[r#""max_input_tokens":384"#]);
    let home = PathBuf::from(connect("codex", r#"printf %s "$CODEX_HOME""#).succeeds(&[]).output.trim_end());
    let settings = fs::read_to_string(home.join("config.toml")).unwrap();
    let codex: toml::Table = settings.parse().unwrap();
    assert_eq!(
        codex["model_providers"]["gptoss"]["base_url"].as_str().unwrap(),
        format!("{}/v1", daemon.url)
    );
    let catalogue = fs::read(home.join(codex["model_catalog_json"].as_str().unwrap())).unwrap();
    let model = &serde_json::from_slice::<Value>(&catalogue).unwrap()["models"][0];
    assert_eq!([&model["slug"], &model["context_window"]], [&json!(codex["model"].as_str()), &json!(512)]);
    let edited = format!("approval_policy = 'never'\n{settings}");
    fs::write(home.join("config.toml"), &edited).unwrap();
    connect("codex", "true").succeeds(&[]);
    assert_eq!(fs::read_to_string(home.join("config.toml")).unwrap(), edited);
    user.run("connect codex --url spark:8000").with_code(2, &["http://HOST:PORT"]);
    let url = daemon.url.clone();
    drop(daemon);
    user.run(&format!("connect claude --url {url}")).succeeds(&[
        "cannot ask",
        "assume 131072 tokens",
        "TOKENS=131072",
    ]);
    user.run(&format!("chat hi --url {url}")).fails(&["cannot reach", "--url"]);
}

#[test]
fn the_manual_and_the_completions_know_the_commands() {
    let user = User::new();
    user.run("manual man1").succeeds(&[]);
    let pages = names_in(&user.path("man1"));
    assert!(pages.contains(&"gptoss.1".into()) && pages.contains(&"gptoss-doctor.1".into()), "{pages:?}");
    user.run("completions bash").succeeds(&["complete -F", "unload"]);
    user.run("completions zsh").succeeds(&["#compdef gptoss"]);
}
