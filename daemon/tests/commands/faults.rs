//! The machine fails the daemon: each fault ends in a message that names it, and the next start serves.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gptoss_engine::packed;
use gptoss_tests::stand_in::write_sparse_120b;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;

use crate::appliance::{Appliance, complete, eventually};
use crate::finding::write_checkpoint;
use crate::mock_hub::{Fault, MockHub, SHARD};
use crate::user::{BINARY, User, names_in};

fn packed_folder(appliance: &Appliance) -> PathBuf {
    let checkpoint = appliance.user.model("acme--a").canonicalize().unwrap();
    packed::folder(&appliance.user.path(".cache/gptoss"), &checkpoint)
}

/// A request that the daemon may not live to answer.
fn send(url: &str) {
    let request = crate::serve::client().post(format!("{url}/v1/completions")).body(r#"{"prompt": "hi"}"#);
    assert!(request.send().and_then(|response| response.error_for_status()).is_err());
}

#[test]
fn a_full_disk_or_a_kill_during_a_pack_leaves_nothing_that_is_trusted() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    let with_small_files = |trap: &str| {
        let script = format!("{trap} ulimit -c 0; ulimit -f 64; exec \"$0\" serve --model acme/a");
        appliance.user.spawn(Command::new("/bin/sh").args(["-c", &script, BINARY])).wait()
    };
    with_small_files("trap '' XFSZ;").fails(&["cannot keep the kernel-ready weights", "cache.folder"]);
    assert!(names_in(&packed_folder(&appliance)).is_empty());
    // Untrapped, the signal ends it in mid-write, with no more warning than `kill -9` gives.
    assert_eq!(with_small_files("").code, None);
    assert_eq!(names_in(&packed_folder(&appliance)), ["partial"]);
    assert_eq!(appliance.start().complete(json!({})).0, 200);
    assert_eq!(names_in(&packed_folder(&appliance)), ["dense-int8", "dense.json", "experts"]);
}

#[test]
fn weights_that_are_cut_while_they_serve_end_the_process_and_are_written_again() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    let daemon = appliance.start();
    let seeded = json!({"seed": 1});
    let before = daemon.complete(seeded.clone()).1;
    File::create(packed_folder(&appliance).join("experts")).unwrap();
    send(&daemon.url);
    daemon.process.wait().fails(&["a file of weights was cut while it was in use"]);
    assert_eq!(appliance.start().complete(seeded).1["choices"], before["choices"]);
}

/// Fills the start of the file with `byte`, as a disk might: its size and its date stay.
fn corrupt(path: &Path, byte: u8) {
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[byte; 4096], 0).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn a_silently_damaged_copy_is_noticed_and_packed_again() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    appliance.configure("model.dense = 'int8'");
    let scored = json!({"temperature": 0, "logprobs": 1});
    let before = appliance.start().complete(scored.clone()).1["choices"].clone();
    let experts = packed_folder(&appliance).join("experts");

    corrupt(&experts, 0);
    let doctor = || appliance.user.run("doctor --model acme/a");
    doctor().fails(&["FAILED   digests", "experts is damaged"]);
    doctor().fails(&["ok       digests", crate::tools::ONLY_THE_ANSWERS]);

    corrupt(&experts, 0);
    let mut daemon = appliance.start();
    let mut await_repair = |cause: &dyn Fn()| {
        cause();
        daemon.process.after("is damaged in the 16 MiB from byte 0");
        daemon.process.after("matches its digests");
        assert_eq!(complete(&daemon.url, scored.clone()).1["choices"], before);
    };
    await_repair(&|| ());
    await_repair(&|| {
        corrupt(&experts, 0);
        doctor().fails(&["FAILED   digests", "packing it again"]);
    });
    let url = appliance.status()["url"].as_str().unwrap().to_owned();
    await_repair(&|| {
        // This reaches the scales of the first matrix, which thus become NaN.
        corrupt(&packed_folder(&appliance).join("dense-int8"), 0xff);
        send(&url);
    });
}

#[test]
fn a_load_without_descriptors_is_not_taken_for_a_damaged_checkpoint() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    appliance.configure("model.idle_unload = '100ms'\nservice.bus = 'off'");
    let mut daemon = appliance.start();
    daemon.process.after("unloaded for want of requests");
    let process = daemon.process.child.id();
    let is_free = |number: &u64| fs::read_link(format!("/proc/{process}/fd/{number}")).is_err();
    // One for the request, and one to list the folder or to open a shard, of which there are three.
    let limit = (0..).filter(is_free).nth(2);
    prlimit(Pid::from_raw(process as i32), Resource::Nofile, Rlimit { current: limit, maximum: limit })
        .unwrap();
    send(&daemon.url);
    daemon.process.wait().fails(&["raise the limit on open files"]);
}

#[test]
fn a_damaged_model_is_named_with_its_file_and_no_smaller_one_takes_its_place() {
    let hub = MockHub::new();
    let appliance = Appliance::new(User::of_hub(&hub.url), &["gpt-oss-20b"]);
    let user = &appliance.user;
    let shard = appliance.user.model("gpt-oss-120b").join(SHARD);
    user.run("pull gpt-oss-120b").succeeds(&[]);
    fs::write(&shard, "cut").unwrap();
    user.run("plan --model gpt-oss-120b").fails(&[SHARD, "has 3 bytes", "gptoss pull gpt-oss-120b"]);
    fs::remove_file(&shard).unwrap();
    let daemon = appliance.start();
    assert!(daemon.refusal("no_model").contains(&format!("{SHARD}\" is missing")));
    hub.state().faults.push_back(Fault::Stall(10));
    let stalled = user.start("pull gpt-oss-120b");
    appliance.await_notice("STATUS=gpt-oss-120b is damaged: the pull that mends it has not ended");
    drop(stalled);
    user.run("pull gpt-oss-120b").succeeds(&[]);
    appliance.await_notice("STATUS=serving gpt-oss-120b");
}

#[test]
fn a_start_that_does_not_fit_tries_again_by_itself() {
    let appliance = Appliance::new(User::new(), &[]);
    write_sparse_120b(&appliance.user.model("gpt-oss-120b")).unwrap();
    appliance.configure("memory.limit = '8GiB'");
    let daemon = appliance.start();
    daemon.refusal("waiting_for_memory");
    write_checkpoint(&appliance.user.path("smaller"));
    fs::rename(appliance.user.path("smaller"), appliance.user.model("gpt-oss-20b")).unwrap();
    eventually("it serves", || daemon.complete(json!({})).0 == 200);
}

#[test]
fn a_state_folder_that_cannot_be_written_is_named_and_used_once_it_can() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    appliance.configure("state.folder = '~/state'");
    fs::write(appliance.user.path("state"), "a file in the way").unwrap();
    let daemon = appliance.start();
    let store = || {
        let body = json!({"input": "hi", "max_output_tokens": 1});
        crate::serve::post(&format!("{}/v1/responses", daemon.url), &body).status()
    };
    assert_eq!(store(), 503);
    appliance.user.run("effort low").fails(&["a restart will forget it", "state"]);
    fs::remove_file(appliance.user.path("state")).unwrap();
    assert_eq!(store(), 200);
    appliance.user.run("effort high").succeeds(&[]);
}

#[test]
fn a_chosen_model_that_is_gone_says_how_to_get_back() {
    let appliance = Appliance::new(User::new(), &["gpt-oss-20b", "acme/a"]);
    let daemon = appliance.start();
    appliance.user.run("use acme/a").succeeds(&[]);
    drop(daemon);
    fs::remove_dir_all(appliance.user.model("acme--a")).unwrap();
    let daemon = appliance.start();
    assert!(daemon.refusal("no_model").contains("`gptoss use auto`"));
    appliance.user.run("use auto").succeeds(&["serving gpt-oss-20b"]);
}
