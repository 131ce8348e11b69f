//! Which model a name finds, as `gptoss plan` reports it.

use std::fs;
use std::path::{Path, PathBuf};

use gptoss_tests::stand_in::{Tiny, write_sparse_120b};

use crate::mock_hub::{CHECKPOINT, SHARD};
use crate::user::User;

pub fn write_checkpoint(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    CHECKPOINT.iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
}

/// Links to blobs, as Hugging Face's tools leave them.
pub fn write_snapshot(repository: &Path, commit: &str) -> PathBuf {
    let snapshot = repository.join("snapshots").join(commit);
    write_checkpoint(&repository.join("blobs").join(commit));
    fs::create_dir_all(&snapshot).unwrap();
    for name in CHECKPOINT.keys() {
        std::os::unix::fs::symlink(format!("../../blobs/{commit}/{name}"), snapshot.join(name)).unwrap();
    }
    snapshot
}

#[track_caller]
fn assert_finds(user: &User, model: &str, name: &str, folder: &Path) {
    user.run(&format!("plan --model {model}"))
        .succeeds(&[&format!("{name} in {}\n", folder.display()), "It fits."]);
}

#[test]
fn a_folder_is_found_however_its_path_is_written_and_keeps_its_own_name() {
    let user = User::new();
    let folder = user.path("tunes/légal");
    write_checkpoint(&folder);
    for path in ["tunes/légal", "./tunes/légal/", "~/tunes/légal"] {
        assert_finds(&user, path, "légal", &folder);
    }
    user.run("plan --model ./tunes/other").fails(&["there is no folder", "tunes/other"]);
}

#[test]
fn a_path_that_exists_is_never_taken_for_a_repository_but_does_not_hide_the_demo() {
    let user = User::new();
    fs::create_dir_all(user.path("tunes/mine")).unwrap();
    fs::write(user.path("tunes/mine/model.gguf"), "GGUF").unwrap();
    user.run("plan --model tunes/mine").fails(&["GGUF", "gptoss import"]);
    fs::create_dir(user.path("demo")).unwrap();
    user.run("plan --model demo").fails(&["gptoss pull demo"]);
}

#[test]
fn a_download_of_only_original_is_found_from_either_folder() {
    let user = User::new();
    let original = user.path("gpt-oss-20b/original");
    Tiny::Original.write(&original).unwrap();
    for path in ["gpt-oss-20b", "gpt-oss-20b/original/"] {
        assert_finds(&user, path, "gpt-oss-20b", &original);
    }
}

#[test]
fn the_hugging_face_cache_is_found_wherever_its_variables_put_it() {
    for (variable, cache) in [
        ("UNSET", ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "x/huggingface/hub"),
        ("HF_HOME", "x/hub"),
        ("HF_HUB_CACHE", "x"),
    ] {
        let user = User::new().with(variable, "~/x");
        let snapshot = write_snapshot(&user.path(cache).join("models--acme--tune"), "abc");
        assert_finds(&user, "acme/tune", "acme/tune", &snapshot);
        user.run("pull acme/tune").succeeds(&["snapshots/abc"]);
        fs::write(snapshot.join("config.json"), r#"{"model_type": "llama"}"#).unwrap();
        user.run("pull acme/tune").fails(&["cannot import", "llama"]);
    }
}

#[test]
fn our_folder_comes_before_the_main_snapshot_and_a_partial_one_does_not_count() {
    let user = User::new();
    let repository = user.path(".cache/huggingface/hub/models--openai--gpt-oss-20b");
    let [main, other] = ["main0", "other"].map(|commit| write_snapshot(&repository, commit));
    fs::create_dir(repository.join("refs")).unwrap();
    fs::write(repository.join("refs/main"), "main0\n").unwrap();
    let own = user.model("gpt-oss-20b");
    write_checkpoint(&own);
    for folder in [own, main, other] {
        assert_finds(&user, "gpt-oss:20b", "gpt-oss-20b", &folder);
        fs::remove_file(folder.join(SHARD).canonicalize().unwrap()).unwrap();
    }
    user.run("plan --model gpt-oss:20b").fails(&[SHARD, "is missing", "gptoss pull gpt-oss-20b"]);
}

#[test]
fn with_no_name_the_largest_gpt_oss_that_fits_is_taken_and_never_the_demo() {
    let user = User::new();
    write_checkpoint(&user.model("demo"));
    user.run("plan").fails(&["no gpt-oss is installed", "gptoss pull gpt-oss-120b", "--model demo"]);

    write_sparse_120b(&user.model("gpt-oss-120b")).unwrap();
    let plan = "plan --set memory.limit=8GiB";
    user.run(plan).fails(&["gpt-oss-120b is installed but cannot run", "gptoss pull gpt-oss-20b"]);
    user.run(&format!("{plan} --model gpt-oss-120b")).fails(&["weights", "memory.limit"]);
    write_checkpoint(&user.model("gpt-oss-20b"));
    user.run(plan).succeeds(&["gpt-oss-120b is installed but cannot run", "gpt-oss-20b in"]);

    fs::remove_dir_all(user.model("gpt-oss-120b")).unwrap();
    write_checkpoint(&user.model("gpt-oss-120b"));
    user.run(plan).succeeds(&["gpt-oss-120b in"]);
    assert!(!user.path(".cache").exists(), "a plan writes nothing");
}
