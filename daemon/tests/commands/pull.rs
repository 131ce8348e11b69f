//! What a pull leaves on the disk.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::mock_hub::{CHECKPOINT, Fault, Files, INDEX, MockHub, SHARD, files_in};
use crate::user::{BINARY, User, names_in};

/// The folder has the files of `expected`, a receipt, and nothing else.
#[track_caller]
pub fn assert_holds(folder: &Path, expected: &Files) {
    let mut files = files_in(folder);
    assert!(files.remove("gptoss-pull.json").is_some());
    assert!(files == *expected, "{} holds {:?}", folder.display(), files.keys());
}

fn edit_json(hub: &MockHub, name: &str, edit: impl FnOnce(&mut Value)) {
    let mut state = hub.state();
    let mut value = serde_json::from_slice(&state.files[name]).unwrap();
    edit(&mut value);
    state.files.insert(name.into(), value.to_string().into());
}

fn wait_for_bytes(path: &Path, count: u64) {
    let has_them = (0..30_000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        path.metadata().is_ok_and(|metadata| metadata.len() == count)
    });
    assert!(has_them, "{} never had {count} bytes", path.display());
}

/// Leaves the first 1,000 bytes of the shard and all of the others, as `kill -9` does.
fn kill_a_pull(hub: &MockHub, user: &User) {
    hub.state().faults.push_back(Fault::Stall(1000));
    let _pull = user.start("pull acme/tune");
    // The shards come side by side, so those after the stalled one arrive too.
    for (name, bytes) in CHECKPOINT.iter().filter(|(name, _)| name.ends_with(".safetensors")) {
        let count = if name == SHARD { 1000 } else { bytes.len() as u64 };
        wait_for_bytes(&user.model(".partial/acme--tune").join(name), count);
    }
}

#[test]
fn a_pull_fetches_only_what_is_needed_and_a_second_fetches_nothing() {
    let hub = MockHub::new();
    let user = User::of_hub(&format!("{}/", hub.url));
    user.run("pull gpt-oss:20b").succeeds(&[
        "openai/gpt-oss-20b",
        "100%",
        "gptoss serve --model gpt-oss-20b",
    ]);
    assert_holds(&user.model("gpt-oss-20b"), &CHECKPOINT);
    assert_eq!(names_in(&user.model(".partial")), [".gpt-oss-20b.lock"]);

    hub.state().requests.clear();
    user.run("pull openai/gpt-oss-20b").succeeds(&["Installed: gpt-oss-20b"]);
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_killed_pull_installs_nothing_and_the_next_goes_on_from_there() {
    let hub = MockHub::new();
    let user = User::of_hub(&hub.url);
    kill_a_pull(&hub, &user);
    user.run("plan --model acme/tune").fails(&["not installed", "gptoss pull acme/tune"]);
    user.run("pull acme/tune").succeeds(&[]);
    assert_eq!(hub.offsets(".safetensors"), [0, 0, 0, 1000]);
    assert_holds(&user.model("acme--tune"), &CHECKPOINT);
}

#[test]
fn what_a_killed_pull_left_is_not_taken_on_trust() {
    let hub = MockHub::new();
    let user = User::of_hub(&hub.url);
    kill_a_pull(&hub, &user);
    let staging = user.model(".partial/acme--tune");
    fs::write(staging.join(SHARD), [7; 1000]).unwrap();
    fs::write(staging.join("config.json"), vec![b' '; CHECKPOINT["config.json"].len()]).unwrap();
    fs::write(staging.join(INDEX), vec![b' '; 1 << 20]).unwrap();
    user.run("pull acme/tune").succeeds(&["config.json has the wrong hash"]);
    assert_eq!(hub.offsets(SHARD), [0, 1000, 0]);
    assert_holds(&user.model("acme--tune"), &CHECKPOINT);
}

#[test]
fn a_push_between_two_pulls_leaves_nothing_of_the_old_revision() {
    let hub = MockHub::new();
    let user = User::of_hub(&hub.url);
    kill_a_pull(&hub, &user);
    let mut pushed = CHECKPOINT.clone();
    pushed.insert("renamed.safetensors".into(), CHECKPOINT[SHARD].clone());
    pushed.insert(
        INDEX.into(),
        str::from_utf8(&CHECKPOINT[INDEX]).unwrap().replace(SHARD, "renamed.safetensors").into(),
    );
    pushed.retain(|name, _| name != SHARD && name != "generation_config.json");
    hub.state().files = pushed.clone();
    hub.state().commit = "b".repeat(40);
    user.run("pull acme/tune").succeeds(&[&"b".repeat(40)]);
    assert_holds(&user.model("acme--tune"), &pushed);
}

#[test]
fn a_second_pull_waits_for_the_first_and_takes_over_if_it_dies() {
    let hub = MockHub::with_faults(&[Fault::Stall(1000)]);
    let user = User::of_hub(&hub.url).with("HF_HUB_DOWNLOAD_TIMEOUT", "3600");
    let first = user.start("pull acme/tune");
    wait_for_bytes(&user.model(".partial/acme--tune").join(SHARD), 1000);
    let mut others = [user.start("pull acme/tune"), user.start("pull acme/tune")];
    others.iter_mut().for_each(|other| drop(other.after("waiting for another pull")));
    drop(first);
    others.into_iter().for_each(|other| drop(other.wait().succeeds(&["Installed"])));
    assert_eq!(hub.offsets(SHARD), [0, 1000]);
    assert_holds(&user.model("acme--tune"), &CHECKPOINT);
}

#[test]
fn a_pull_mends_a_model_with_a_cut_shard_and_keeps_other_files() {
    let hub = MockHub::new();
    let user = User::of_hub(&hub.url);
    user.run("pull acme/tune").succeeds(&[]);
    let mut expected = CHECKPOINT.clone();
    expected.insert("notes.txt".into(), b"mine".into());
    fs::write(user.model("acme--tune/notes.txt"), "mine").unwrap();
    fs::write(user.model("acme--tune").join(SHARD), &CHECKPOINT[SHARD][..500]).unwrap();

    hub.state().token = Some("now private".into());
    user.run("pull acme/tune").fails(&["401"]);
    assert!(user.model("acme--tune/notes.txt").exists());

    hub.state().token = None;
    user.run("pull acme/tune").succeeds(&["is not whole"]);
    assert_eq!(hub.offsets(".safetensors"), [0, 0, 0, 500]);
    assert_holds(&user.model("acme--tune"), &expected);
}

#[test]
fn a_folder_that_no_pull_made_is_left_alone() {
    let hub = MockHub::new();
    let user = User::of_hub(&hub.url);
    fs::create_dir_all(user.model("acme--tune")).unwrap();
    fs::write(user.model("acme--tune/notes.txt"), "mine").unwrap();
    user.run("pull acme/tune").fails(&["acme--tune is in the way"]);
    assert_eq!(names_in(&user.model("acme--tune")), ["notes.txt"]);
    user.run("pull acme/tune --set model.folder=~/.local/share/gptoss/models/acme--tune/notes.txt")
        .fails(&["cannot write to", "model.folder"]);
}

#[test]
fn the_disk_must_hold_the_model_and_its_kernel_ready_copy_before_any_weights_are_fetched() {
    let hub = MockHub::new();
    let user = User::of_hub(&hub.url);
    let disk = rustix::fs::statvfs(user.path("")).unwrap();
    hub.state().claimed_size = Some(disk.f_bavail * disk.f_frsize / 4 * 3);
    user.run("pull acme/tune").fails(&["free", "model.folder", "kernel-ready", "cache.folder"]);
    assert!(hub.offsets(".safetensors").is_empty());
}

#[test]
fn a_disk_that_takes_no_more_ends_the_pull_and_keeps_what_came() {
    let hub = MockHub::new();
    let user = User::of_hub(&hub.url);
    kill_a_pull(&hub, &user);
    let with_small_files = "trap '' XFSZ; ulimit -f 64; exec \"$0\" pull acme/tune";
    let pull = user.spawn(Command::new("/bin/sh").args(["-c", with_small_files, BINARY]));
    pull.wait().fails(&["cannot write", ".safetensors", "another pull goes on"]);
    user.run("pull acme/tune").succeeds(&[]);
    assert!(matches!(hub.offsets(SHARD)[..], [0, 1000, resumed] if resumed > 1000));
    assert_holds(&user.model("acme--tune"), &CHECKPOINT);
}

#[test]
fn a_shard_name_that_is_not_a_plain_file_name_is_refused() {
    for name in [
        "../../x.safetensors",
        "sub/x.safetensors",
        ".x.safetensors",
        "x?.safetensors",
        "\x1b[2J.safetensors",
        "gptoss-pull.json",
    ] {
        let hub = MockHub::new();
        hub.state().files.insert(name.into(), b"hostile".into());
        edit_json(&hub, INDEX, |index| index["weight_map"]["lm_head.weight"] = json!(name));
        let user = User::of_hub(&hub.url);
        let ended = user.run("pull acme/tune").fails(&[&format!("{name:?}, which is no")]);
        assert!(hub.offsets("").is_empty() && !ended.output.contains('\x1b'));
        assert_eq!(names_in(&user.model("")), [".partial"]);
    }
}

#[test]
fn another_kind_of_model_is_refused_before_its_weights_are_fetched() {
    let refused = |change: &dyn Fn(&MockHub), words: &str| {
        let hub = MockHub::new();
        change(&hub);
        User::of_hub(&hub.url).run("pull acme/tune").fails(&[words]);
        assert!(hub.offsets("").is_empty());
    };
    let only = |name: &str| Files::from([(name.into(), b"{}".into())]);
    refused(&|hub| edit_json(hub, "config.json", |config| config["model_type"] = json!("llama")), "llama");
    let in_4_bits =
        |config: &mut Value| config["quantization_config"] = json!({"quant_method": "bitsandbytes"});
    refused(&|hub| edit_json(hub, "config.json", in_4_bits), "bitsandbytes");
    refused(&|hub| hub.state().files = only("tune.gguf"), "cut short");
    refused(&|hub| hub.state().files = only("README.md"), "check the name");
    refused(&|hub| drop(hub.state().files.remove(SHARD)), SHARD);
}

#[test]
fn files_that_the_loader_refuses_are_not_installed() {
    let hub = MockHub::new();
    hub.state().files.insert(SHARD.into(), CHECKPOINT[SHARD][..5000].into());
    let user = User::of_hub(&hub.url);
    user.run("pull acme/tune").fails(&["cut download", SHARD]);
    assert!(hub.offsets("").is_empty());
    assert!(!user.model("acme--tune").exists());
}

#[test]
fn a_misspelt_name_gets_the_right_one() {
    User::new().run("pull gpt-oss-120").with_code(2, &["did you mean gpt-oss-120b?"]);
}
