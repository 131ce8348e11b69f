//! `gptoss import`, `models` and `rm`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use serde_json::Value;

use crate::finding::{write_checkpoint, write_snapshot};
use crate::mock_hub::{CHECKPOINT, SHARD, files_in};
use crate::user::{User, names_in};

const PLAN: &str = "--set model.context=512 --set device.kind=cpu --listen 0";

#[test]
fn an_import_from_the_hugging_face_cache_follows_links_and_outlives_the_cache() {
    let user = User::new();
    let snapshot = write_snapshot(&user.path(".cache/huggingface/hub/models--openai--gpt-oss-20b"), "0123");
    fs::write(snapshot.join("README.md"), "Not for the loader").unwrap();
    user.run("import gpt-oss-120b").fails(&["no whole gpt-oss-120b", "gptoss pull gpt-oss-120b"]);
    user.run("import gpt-oss:20b").succeeds(&["Installed: gpt-oss-20b"]);
    user.run("import gpt-oss-20b").fails(&["installed already", "gptoss rm gpt-oss-20b"]);
    fs::remove_dir_all(user.path(".cache/huggingface")).unwrap();
    assert!(files_in(&user.model("gpt-oss-20b")) == *CHECKPOINT);
    assert_eq!(names_in(&user.model(".partial")), [".gpt-oss-20b.lock"]);
}

#[test]
fn a_shard_is_linked_only_if_nobody_else_can_change_it_and_all_can_read_it() {
    let user = User::new();
    write_checkpoint(&user.path("tune"));
    let shard = user.path("tune").join(SHARD);
    let is_linked = |name: &str| {
        user.run(&format!("import tune --as acme/{name}")).succeeds(&[]);
        let imported = user.model(&format!("acme--{name}"));
        assert_eq!(imported.join("config.json").metadata().unwrap().nlink(), 1);
        imported.join(SHARD).metadata().unwrap().ino() == shard.metadata().unwrap().ino()
    };
    for (mode, expected) in [(0o664, false), (0o640, false), (0o644, true)] {
        fs::set_permissions(&shard, Permissions::from_mode(mode)).unwrap();
        assert_eq!(is_linked(&format!("{mode:o}")), expected, "{mode:o}");
    }
    if !rustix::process::geteuid().is_root() {
        return eprintln!("SKIPPED the part about other users' files, which takes root");
    }
    chown(user.model(""), Some(65_534), Some(65_534)).unwrap();
    assert!(is_linked("roots"));
    let owner = |path: &str| user.model(path).metadata().unwrap().uid();
    assert_eq!([owner("acme--roots"), owner("acme--roots/config.json"), owner(".partial")], [65_534; 3]);
    assert_eq!(shard.metadata().unwrap().uid(), 0, "the original keeps its owner");
    chown(&shard, Some(1234), None).unwrap();
    assert!(!is_linked("anothers"));
}

#[test]
fn a_damaged_checkpoint_is_not_imported() {
    let user = User::new();
    write_checkpoint(&user.path("my+tune"));
    user.run("import my+tune").fails(&["--as ORG/NAME"]);
    fs::write(user.path("my+tune").join(SHARD), "cut").unwrap();
    user.run("import my+tune --as acme/tune").fails(&[SHARD]);
    user.run("import ./absent").fails(&["there is no file or folder"]);
    user.run("models").succeeds(&["There are no models"]);
}

#[test]
fn models_counts_all_that_rm_frees_and_rm_spares_what_is_not_ours() {
    let user = User::new();
    write_checkpoint(&user.path("tune"));
    let snapshot = write_snapshot(&user.path(".cache/huggingface/hub/models--acme--lent"), "0123");
    write_checkpoint(&user.model(".partial/acme--half"));
    fs::create_dir(user.model("photos")).unwrap();
    user.run("import tune").succeeds(&["Installed: local/tune"]);
    for model in ["local/tune", "acme/lent", "./tune"] {
        user.run(&format!("doctor --model {model} {PLAN}")).fails(&[crate::tools::ONLY_THE_ANSWERS]);
    }
    let list =
        || serde_json::from_str::<Vec<Value>>(&user.run("models --json").succeeds(&[]).output).unwrap();
    let entries = list();
    let field = |name| entries.iter().map(|entry| entry[name].as_str().unwrap()).collect::<Vec<_>>();
    assert_eq!(field("kind"), ["installed", "partial", "borrowed", "derived-only"]);
    assert_eq!(entries[0]["bytes"], CHECKPOINT.values().map(Vec::len).sum::<usize>());
    assert!(
        entries[0]["derived_bytes"].as_u64() > Some(0)
            && entries[0]["derived_bytes"] == entries[3]["derived_bytes"]
    );

    user.run("rm local/tuen").fails(&["did you mean local/tune?"]);
    user.run("rm photos").fails(&["there is no"]);
    user.run("rm ..").fails(&["there is no"]);
    field("name").iter().for_each(|name| _ = user.run(&format!("rm {name}")).succeeds(&["Removed"]));
    assert_eq!(list().iter().map(|entry| &entry["name"]).collect::<Vec<_>>(), ["acme/lent"]);
    assert!(names_in(&user.path(".cache/gptoss/packed")).is_empty());
    assert!(files_in(&snapshot) == *CHECKPOINT && files_in(&user.path("tune")) == *CHECKPOINT);
}
