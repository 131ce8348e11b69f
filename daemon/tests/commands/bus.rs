//! Control over D-Bus, by `busctl` and by our own commands.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use serde_json::json;
use zbus::connection::Builder;
use zbus::{OwnedVariant, interface};

use crate::appliance::{Appliance, OBJECT, complete, endless_stream, eventually};
use crate::mock_hub::{MockHub, SHARD};
use crate::user::User;

fn with_two_models(more: &str) -> Appliance {
    let appliance = Appliance::new(User::new(), &["acme/a", "acme/b"]);
    appliance.configure(&format!("model.name = 'acme/a'\n{more}"));
    appliance
}

#[test]
fn switching_under_load_loses_no_request_and_never_has_both_models() {
    let appliance = with_two_models("");
    let daemon = appliance.start();
    let is_done = AtomicBool::new(false);
    let served_by = Mutex::new(Vec::new());
    let url = &daemon.url;
    std::thread::scope(|scope| {
        let clients = [(); 3].map(|()| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    let (status, reply) = complete(url, json!({"max_tokens": 20}));
                    assert_eq!((status, &reply["usage"]["completion_tokens"]), (200, &json!(20)), "{reply}");
                    served_by.lock().unwrap().push(reply["model"].as_str().unwrap().to_owned());
                }
            })
        });
        // Ends the clients after a failure too.
        let _done = Done(&is_done);
        for (model, effort) in [("acme/b", "high"), ("acme/a", "low"), ("acme/b", "none")] {
            appliance.call(&format!("SetEffort s {effort}")).succeeds(&[]);
            appliance.call(&format!("SwitchModel s {model}")).succeeds(&[]);
            assert_eq!(daemon.mapped(), [model.replace('/', "--")]);
            served_by.lock().unwrap().clear();
            eventually("it serves", || {
                assert!(clients.iter().all(|client| !client.is_finished()));
                served_by.lock().unwrap().iter().any(|name| name == model)
            });
        }
    });
}

struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn a_selected_model_and_effort_survive_a_restart_until_the_setting_is_edited() {
    let appliance = with_two_models("");
    let user = &appliance.user;
    let after_a_restart = || {
        let _daemon = appliance.start();
        let status = appliance.status();
        format!("{} {}", status["model"].as_str().unwrap(), status["effort"].as_str().unwrap())
    };
    let daemon = appliance.start();
    user.run("use acme/b").succeeds(&["serving acme/b"]);
    user.run("effort HIGH").succeeds(&["is high"]);
    let body =
        json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "return_token_ids": true});
    let reply = crate::serve::post(&format!("{}/v1/chat/completions", daemon.url), &body);
    let reply: serde_json::Value = reply.json().unwrap();
    // This tokenizer's tokens are bytes.
    let prompt: String = reply["prompt_token_ids"]
        .as_array()
        .unwrap()
        .iter()
        .map(|id| id.as_u64().unwrap() as u8 as char)
        .collect();
    assert!(prompt.contains("Reasoning: high"), "{prompt}");
    drop(daemon);
    assert_eq!(after_a_restart(), "acme/b high");

    appliance.configure("model.name = 'acme/a'\nmodel.effort = 'low'");
    assert_eq!(after_a_restart(), "acme/b low");
    let daemon = appliance.start();
    user.run("use auto").succeeds(&["serving acme/a"]);
    drop(daemon);
    assert_eq!(after_a_restart(), "acme/a low");
    fs::write(user.path(".local/share/gptoss/choices.json"), "{\"vers").unwrap();
    assert!(appliance.start().process.after("ignoring ").contains("choices.json"));
}

#[test]
fn a_switch_that_fails_leaves_the_old_model_serving() {
    let appliance = with_two_models("service.switch_drain = '100ms'");
    let user = &appliance.user;
    let mut daemon = appliance.start();
    let running = endless_stream(&daemon.url);
    user.run("use acme/b").fails(&["nothing was changed", "service.switch_drain"]);
    drop(running);
    appliance.configure("model.name = 'acme/a'");
    user.run("reload").succeeds(&[]);

    user.run("use acme/c").fails(&["gptoss pull acme/c"]);
    user.run("use nonsense").fails(&["is no model"]);
    crate::finding::write_checkpoint(&user.path("cut"));
    fs::write(user.path("cut").join(SHARD), "cut").unwrap();
    user.run("use cut").fails(&[SHARD]);
    assert_eq!(appliance.status()["requests"]["total"], 1, "the model was never unloaded");

    // This shows only when the engine starts.
    fs::remove_file(user.model("acme--b").join("gptoss-vocabulary.json")).unwrap();
    user.run("use acme/b").fails(&["cannot load acme/b", "vocabulary", "now serving acme/a"]);
    daemon.process.after("loading acme/b");
    assert_eq!(daemon.complete(json!({})).1["model"], "acme/a");
    assert!(!user.path(".local/share/gptoss/choices.json").exists());
}

#[test]
fn unload_returns_with_the_memory_free_and_requests_are_told_why_until_load() {
    let appliance = with_two_models("service.drain = '100ms'");
    let user = &appliance.user;
    let daemon = appliance.start();
    user.run("models").succeeds(&["acme--a (loaded)\n", "acme--b\n"]);
    user.run("rm acme/a").fails(&["is loaded"]);
    let _never_read = endless_stream(&daemon.url);
    assert_eq!(daemon.mapped(), ["acme--a"]);
    user.run("unload").succeeds(&["unloaded"]);
    assert_eq!(daemon.mapped(), [""; 0]);
    assert!(daemon.refusal("model_unloaded").contains("`gptoss load`"));
    user.run("load").succeeds(&["serving acme/a"]);
    assert_eq!(daemon.complete(json!({})).0, 200);
}

#[test]
fn the_properties_follow_the_work_and_signal_their_changes() {
    let hub = MockHub::new();
    let appliance = Appliance::new(User::of_hub(&hub.url), &["gpt-oss-20b"]);
    let daemon = appliance.start();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let changed = Arc::new(Mutex::new(BTreeSet::<String>::new()));
    let mut signals = runtime.block_on(async {
        let connection = Builder::address(appliance.bus_address.as_str()).build().await.unwrap();
        let rule = format!("type='signal',path='{}',member='PropertiesChanged'", OBJECT[1]);
        zbus::MessageStream::for_match_rule(rule.as_str(), &connection, None).await.unwrap()
    });
    let seen = changed.clone();
    runtime.spawn(async move {
        while let Some(Ok(signal)) = signals.next().await {
            let (_, values, _): (String, HashMap<String, OwnedVariant>, Vec<String>) =
                signal.body().deserialize().unwrap();
            seen.lock().unwrap().extend(values.into_keys());
        }
    });
    let await_signals = |names: &[&str]| {
        names.iter().for_each(|name| eventually(name, || changed.lock().unwrap().contains(*name)));
    };
    let get = |names| appliance.user.spawn(&mut appliance.busctl("get-property", names)).wait();
    get("State Model Kernels MemoryPlan").succeeds(&[
        "s \"ready\"",
        "s \"gpt-oss-20b\"",
        "\"device.kind\" \"cpu\"",
        "\"weights\"",
    ]);

    let cached = || {
        daemon.complete(json!({"prompt": "x".repeat(200)})).1["usage"]["prompt_tokens_details"]["cached_tokens"].clone()
    };
    assert_eq!([cached(), cached()], [0, 199]);
    await_signals(&["Requests", "CacheUse", "Speed"]);
    appliance.user.run("status").succeeds(&[
        "ready: serving gpt-oss-20b",
        " tok/s",
        "device.kind = cpu (as set",
    ]);
    appliance.call("FlushCache").succeeds(&["t "]);
    assert_eq!((&appliance.status()["cache"]["kept"], cached()), (&json!(0), json!(0)));

    appliance.call("Pull s acme/tune").succeeds(&["acme--tune"]);
    appliance.call("ListModels").succeeds(&["a(sstb) 2 \"acme/tune\"", "false \"gpt-oss-20b\"", "true"]);
    appliance.call("SetEffort s loud").fails(&["is not a reasoning effort"]);
    for method in ["SetEffort s low", "SwitchModel s acme/tune", "Unload"] {
        appliance.call(method).succeeds(&[]);
    }
    await_signals(&["State", "Detail", "Model", "Effort", "Kernels", "MemoryPlan"]);
}

/// Stands in for polkit.
struct Authority(Arc<AtomicBool>);

#[interface(name = "org.freedesktop.PolicyKit1.Authority")]
impl Authority {
    fn check_authorization(
        &self,
        subject: (String, HashMap<String, OwnedVariant>),
        action: &str,
        _details: HashMap<String, String>,
        _flags: u32,
        _cancellation: &str,
    ) -> ((bool, bool, HashMap<String, String>),) {
        let is_declared = include_str!("../../../packaging/polkit/org.gptoss.server1.policy")
            .contains(&format!("id=\"{action}\""));
        let is_well_formed = is_declared && subject.0 == "system-bus-name" && subject.1.contains_key("name");
        ((is_well_formed && self.0.load(Ordering::Relaxed), false, HashMap::new()),)
    }
}

#[test]
fn anyone_may_read_and_only_those_whom_polkit_admits_may_change() {
    let mut appliance = with_two_models("service.bus = 'system'");
    appliance.user = appliance.user.with("DBUS_SYSTEM_BUS_ADDRESS", &appliance.bus_address);
    let _daemon = appliance.start();
    let as_stranger = |verb, arguments| {
        let mut command = appliance.busctl(verb, arguments);
        if rustix::process::geteuid().is_root() {
            command.uid(65_534).gid(65_534);
        }
        let output = command.output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_eq!(as_stranger("get-property", "Model"), "s \"acme/a\"\n");
    assert!(as_stranger("call", "ListModels").starts_with("a(sstb) 2"));
    let before = appliance.status();
    let is_refused =
        |order| assert_eq!(as_stranger("call", order), "Call failed: Access denied\n", "{order}");
    is_refused("Unload");

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let admits = Arc::new(AtomicBool::new(false));
    let _inside = runtime.enter();
    let polkit = Builder::address(appliance.bus_address.as_str()).name("org.freedesktop.PolicyKit1");
    let _polkit = runtime
        .block_on(polkit.serve_at("/org/freedesktop/PolicyKit1/Authority", Authority(admits.clone())).build())
        .unwrap();
    [
        "SwitchModel s acme/b",
        "SetEffort s high",
        "Unload",
        "Load",
        "Pull s demo",
        "FlushCache",
        "CheckCopy",
        "CheckModel",
        "Reload",
        "Usage u 1",
        "ListRequests",
        "Cancel t 1",
        "CancelKey s ann",
    ]
    .into_iter()
    .for_each(is_refused);
    assert_eq!(appliance.status(), before);
    admits.store(true, Ordering::Relaxed);
    assert_eq!(as_stranger("call", "SetEffort s high"), "");
    assert_eq!(appliance.status()["effort"], "high");
    assert_eq!(as_stranger("call", "ListRequests"), "a(tssssdtt) 0\n");
}

#[test]
fn without_a_bus_it_serves_on_and_it_returns_when_the_bus_does() {
    let mut appliance = with_two_models("");
    appliance.bus = None;
    let mut daemon = appliance.start();
    for _ in 0..2 {
        daemon.process.after("serving without D-Bus");
        assert_eq!(daemon.complete(json!({})).0, 200);
        appliance.user.run("status").fails(&["found no running gptoss", "systemctl start gptoss"]);
        appliance.start_bus();
        daemon.process.after(" as org.gptoss.Server1");
        assert_eq!(appliance.status()["warnings"], json!([]));
        appliance.bus = None;
    }
}
