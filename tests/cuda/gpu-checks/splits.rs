//! What must hold of a split model, wherever its ranks are.

use std::process::Command;
use std::time::{Duration, Instant};

use gptoss_engine::options::{Options, ParallelOptions};
use gptoss_tests::expected::Expected;
use gptoss_tests::scoring::decoded_with_drafts;
use gptoss_tests::stand_in::Tiny;
use serde_json::{Value, json};

use crate::accuracy::{TOKENS, decode_in_streams};
use crate::daemon::{Api, Daemon, Rig};
use crate::engine;

/// The simulator needs far longer for a step than any GPU.
pub const PATIENT: &str = "parallel.timeout=600";
/// For the checks that wait for the timeout, whose steps are of one token.
pub const IMPATIENT: &str = "parallel.timeout=10";
/// The manual promises that timeout and one step, for which a busy simulator gets the rest.
const TIME_TO_FAIL: Duration = Duration::from_secs(30);
const REPLY_TOKENS: usize = 24;

/// For an engine in this process that leads a group.
pub fn options(rig: &Rig, parallel: ParallelOptions) -> Options {
    let timeout = Duration::from_secs(600);
    let parallel = ParallelOptions { program: rig.binary.clone(), timeout, ..parallel };
    let mut options = Options { parallel, ..engine::options(rig) };
    options.gpu.placement = Some(gptoss_engine::options::Placement::Copied);
    options
}

/// Scores the uneven stand-in's text as a prompt in chunks, and token by token from cached prefixes.
pub fn assert_follows_transformers(api: &Api, title: &str) {
    let expected = Expected::tiny(Tiny::Uneven);
    let tokens = &expected.tokens[..TOKENS];
    let scored = api.beside_a_stream(|| api.score(tokens));
    expected.judge(&scored, 1.0).assert_passed(&format!("{title}, scored"));
    expected
        .judge(&decode_in_streams(api, tokens), 1.0)
        .assert_passed(&format!("{title}, decoded with cache hits"));
}

pub fn assert_drafts_follow_transformers(rig: &Rig, options: &Options, title: &str) {
    let expected = Expected::tiny(Tiny::Uneven);
    // It passes the window, and the end of two pages.
    let scores = decoded_with_drafts(&rig.path(Tiny::Uneven.name()), options, &expected.tokens[..140]);
    expected.judge(&scores, 1.0).assert_passed(&format!("{title}, decoded with drafts"));
}

/// Every rank of `daemon` has told NCCL to open its ports only on that interface.
pub fn assert_nccl_keeps_to(interface: &str, daemon: &Daemon) {
    let ranks = daemon.ranks();
    assert!(!ranks.is_empty());
    for rank in ranks {
        let environment = std::fs::read_to_string(format!("/proc/{rank}/environ")).unwrap();
        assert!(environment.contains(&format!("NCCL_SOCKET_IFNAME=={interface}\0")));
    }
}

pub fn signal(name: &str, process: u32) {
    assert!(
        Command::new("kill").args([&format!("-{name}"), &process.to_string()]).status().unwrap().success()
    );
}

fn seeded_reply(tokens: usize) -> Value {
    json!({
        "prompt": [1], "max_tokens": tokens, "seed": 1, "ignore_eos": true, "return_token_ids": true, "cache_prompt": false,
    })
}

fn ids_of(answer: &Value) -> Vec<Value> {
    answer["choices"][0]["token_ids"].as_array().cloned().unwrap_or_default()
}

/// Has `damage` break the group in the middle of a reply. That must end in an error with `words`, after right tokens only.
/// Once `mend` has run, the daemon must serve the same reply as before.
pub fn assert_fails_and_forms_again(
    daemon: &mut Daemon,
    words: &str,
    damage: impl FnOnce(&Daemon),
    mend: impl FnOnce(&mut Daemon),
) {
    let mut request = seeded_reply(1000);
    request["stream"] = true.into();
    let mut events = daemon.api.stream(&request);
    let mut seen: Vec<Value> = events.by_ref().take(3).collect();
    damage(daemon);
    let damaged = Instant::now();
    seen.extend(events);
    let error = seen.pop().unwrap();
    let message = error["error"]["message"].as_str().unwrap_or_else(|| panic!("it ended with {error}"));
    println!("  after {:.1} s: {message}", damaged.elapsed().as_secs_f64());
    assert!(message.contains(words), "{message}");
    assert!(damaged.elapsed() < TIME_TO_FAIL);

    daemon.says("the ranks are started again");
    mend(daemon);
    daemon.says("ready: serving");
    let before: Vec<Value> = seen.iter().flat_map(ids_of).collect();
    let after = ids_of(&daemon.api.complete(&seeded_reply(before.len().max(REPLY_TOKENS))));
    assert!(before.len() >= 3 && after.starts_with(&before), "{before:?}, and then {after:?}");
}
