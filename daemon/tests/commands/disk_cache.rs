//! The prefix cache on disk, through unloads, stops and kills of the real binary.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::appliance::{Appliance, Daemon, eventually};
use crate::serve::{client, send_signal};
use crate::user::User;

const FOLDER: &str = ".cache/gptoss/prefixes/default";

fn files(appliance: &Appliance) -> Vec<PathBuf> {
    let keys = fs::read_dir(appliance.user.path(FOLDER)).into_iter().flatten();
    let files = keys.filter_map(|key| fs::read_dir(key.unwrap().path()).ok()).flatten();
    files.map(|file| file.unwrap().path()).collect()
}

fn text(seed: usize) -> String {
    (0..300).map(|index| char::from(b'a' + ((seed + index * index / 7) % 26) as u8)).collect()
}

fn post(daemon: &Daemon, key: &str, route: &str, body: Value) -> Value {
    let response =
        client().post(format!("{}/v1/{route}", daemon.url)).bearer_auth(key).json(&body).send().unwrap();
    assert_eq!(response.status(), 200);
    response.json().unwrap()
}

/// The cached tokens, and the reply with its logprobs.
fn complete(daemon: &Daemon, key: &str, seed: usize) -> (u64, Value) {
    let body = json!({"prompt": text(seed), "max_tokens": 8, "ignore_eos": true, "seed": 1, "logprobs": 5});
    let reply = post(daemon, key, "completions", body);
    (reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap(), reply["choices"].clone())
}

fn stop(daemon: Daemon) {
    send_signal(&daemon.process, "TERM");
    daemon.process.wait().succeeds(&[]);
}

#[test]
fn a_prefix_outlasts_an_unload_a_switch_and_a_restart_with_the_same_bits() {
    let appliance = Appliance::new(User::new(), &["acme/a", "acme/b"]);
    appliance.configure("model.name = 'acme/a'");
    // Equal sizes and dates of change must not make two checkpoints share their pages.
    for model in ["acme--a", "acme--b"] {
        for file in fs::read_dir(appliance.user.model(model)).unwrap() {
            fs::File::open(file.unwrap().path()).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
    }
    let daemon = appliance.start();
    let run = |command| appliance.user.run(command).succeeds(&[]);
    let (cached, first) = complete(&daemon, "none", 1);
    assert_eq!((cached, files(&appliance).len()), (0, 0));
    run("unload");
    run("load");
    assert_eq!(complete(&daemon, "none", 1), (256, first));

    let (_, second) = complete(&daemon, "none", 2);
    run("use acme/b");
    assert_eq!(complete(&daemon, "none", 2).0, 0);
    run("use acme/a");
    assert_eq!(complete(&daemon, "none", 2), (256, second));

    let (_, third) = complete(&daemon, "none", 3);
    stop(daemon);
    let daemon = appliance.start();
    assert_eq!(complete(&daemon, "none", 3), (256, third));

    stop(daemon);
    fs::remove_dir_all(appliance.user.path(".cache/gptoss/packed")).unwrap();
    let daemon = appliance.start();
    assert_eq!(complete(&daemon, "none", 3).0, 0, "the copy that was removed may have been damaged");

    for setting in ["cache.dtype = 'fp8'", "model.dense = 'bf16'"] {
        appliance.configure(&format!("model.name = 'acme/a'\n{setting}"));
        run("reload");
        assert_eq!(complete(&daemon, "none", 3).0, 0, "{setting}");
    }
}

#[test]
fn a_kill_in_mid_write_and_damaged_files_give_no_wrong_token() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    appliance.configure("cache.tokens = 8192");
    let daemon = appliance.start();
    let replies = |daemon: &Daemon| (0..16).map(|seed| complete(daemon, "none", seed).1).collect::<Vec<_>>();
    let right = replies(&daemon);
    send_signal(&daemon.process, "TERM");
    while files(&appliance).is_empty() {
        std::thread::yield_now();
    }
    drop(daemon);

    let daemon = appliance.start();
    assert_eq!(replies(&daemon), right);
    stop(daemon);
    for file in files(&appliance).iter().step_by(3) {
        let mut bytes = fs::read(file).unwrap();
        bytes[1000] ^= 0x40;
        fs::write(file, bytes).unwrap();
    }
    let mut daemon = appliance.start();
    assert_eq!(replies(&daemon), right);
    daemon.process.after("its checksum is wrong");
}

#[test]
fn a_disk_that_takes_no_page_costs_only_a_warning() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    let daemon = appliance.start();
    let right = complete(&daemon, "none", 1);
    // The folder of the requests without a key cannot be made.
    fs::write(appliance.user.path(FOLDER).join("0".repeat(32)), "").unwrap();
    send_signal(&daemon.process, "TERM");
    daemon.process.wait().succeeds(&["cannot write the prefix cache to disk"]);
    assert_eq!(complete(&appliance.start(), "none", 1), right);
}

#[test]
fn a_flush_a_revocation_and_a_deletion_erase_files_even_without_a_model() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    let run = |command: &str| appliance.user.run(command).succeeds(&[]);
    let [ann, bob] =
        ["ann", "bob"].map(|name| run(&format!("key add {name}")).output.lines().last().unwrap().to_owned());
    let daemon = appliance.start();
    let save = || {
        run("unload");
        files(&appliance).len()
    };
    complete(&daemon, &ann, 1);
    let of_ann = save();
    run("load");
    assert_eq!(complete(&daemon, &bob, 1).0, 0);
    assert_eq!(save(), 2 * of_ann);
    run("key revoke bob");
    eventually("bob's files are gone", || files(&appliance).len() == of_ann);

    run("load");
    let response = post(&daemon, &ann, "responses", json!({"input": "hi", "max_output_tokens": 1}));
    assert!(save() > of_ann);
    let url = format!("{}/v1/responses/{}", daemon.url, response["id"].as_str().unwrap());
    assert_eq!(client().delete(url).bearer_auth(&ann).send().unwrap().status(), 200);
    assert_eq!(files(&appliance).len(), of_ann);

    appliance.call("FlushCache").succeeds(&[]);
    assert_eq!(files(&appliance).len(), 0);
}

#[test]
fn store_false_stays_off_the_disk_unless_the_owner_allows_it() {
    let appliance = Appliance::new(User::new(), &["acme/a"]);
    let daemon = appliance.start();
    let run = |command: &str| appliance.user.run(command).succeeds(&[]);
    let ask_and_unload = || {
        post(&daemon, "none", "responses", json!({"input": "hi", "max_output_tokens": 1, "store": false}));
        post(&daemon, "none", "completions", json!({"prompt": text(1), "max_tokens": 1, "store": false}));
        let messages = json!([{"role": "user", "content": "ho"}]);
        post(
            &daemon,
            "none",
            "chat/completions",
            json!({"messages": messages, "max_tokens": 1, "store": false}),
        );
        run("unload");
        files(&appliance).len()
    };
    assert_eq!(ask_and_unload(), 0);
    appliance.configure("cache.disk_unstored = true");
    run("reload");
    run("load");
    assert!(ask_and_unload() > 0);
}
