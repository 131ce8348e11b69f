//! A model that is split over the four simulated GPUs of one machine.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use gptoss_engine::checkpoint::Config;
use gptoss_engine::disk_cache::{DiskCache, DiskOptions};
use gptoss_engine::options::{Method, Options, ParallelOptions, SpeculationOptions};
use gptoss_engine::request::Request;
use gptoss_engine::tokenizer::{Sources, Tokenizer};
use gptoss_engine::{Engine, Model};
use gptoss_kernels::noise;
use gptoss_tests::expected::Expected;
use gptoss_tests::foreseeable::{self, AUX_LAYERS, FAR};
use gptoss_tests::hostile::with_grammars;
use gptoss_tests::scenarios::{Answer, Distance, alone, alone_and_crowded, record, requests};
use gptoss_tests::scoring::{engine, totals_after};
use gptoss_tests::stand_in::Tiny;
use serde_json::json;

use crate::daemon::{Daemon, Rig};
use crate::splits::{self, IMPATIENT, PATIENT, assert_fails_and_forms_again, signal};

fn on_gpus(rig: &Rig, gpus: usize) -> Options {
    splits::options(rig, ParallelOptions { gpus, ..ParallelOptions::default() })
}

fn tokenizer(folder: &Path) -> Arc<Tokenizer> {
    Arc::new(Tokenizer::for_checkpoint(folder, &Sources::default()).unwrap())
}

pub fn two_and_four_gpus_follow_transformers(rig: &Rig) {
    for gpus in [2, 4] {
        let title = format!("{gpus} GPUs");
        let settings = format!("parallel.gpus={gpus} {PATIENT} scheduler.chunk=75 scheduler.decode_share=0");
        let daemon = rig.start("serve", Tiny::Uneven, &settings).ready();
        assert_eq!(daemon.ranks().len(), gpus);
        splits::assert_nccl_keeps_to("lo", &daemon);
        daemon.said(&[&format!("rank {}: self-test = passed", gpus - 1)]).never_said("warning");
        splits::assert_follows_transformers(&daemon.api, &title);
        let steps_ahead =
            || daemon.launches().iter().filter(|launch| launch.kernel == "embed_sampled").count();
        let before = steps_ahead();
        daemon.api.complete(&json!({"prompt": [2], "max_tokens": 11, "seed": 1, "ignore_eos": true}));
        assert!(steps_ahead() - before >= 5 * gpus, "every rank runs ahead in at least half of the steps");
        drop(daemon);
        splits::assert_drafts_follow_transformers(rig, &on_gpus(rig, gpus), &title);
    }
}

/// Only the first rank samples, from coarse logits that every rank has scanned a part of.
pub fn a_group_samples_the_tokens_of_one_gpu_under_filters_and_grammars(rig: &Rig) {
    let folder = rig.path(Tiny::Basic.name());
    let mut requests = with_grammars(requests(1, 6, 20, 16), &tokenizer(&folder));
    requests.iter_mut().for_each(|request| request.logprobs = None);
    requests[0].logprobs = Some(2);
    let answers = |gpus| {
        let engine = engine(&folder, &on_gpus(rig, gpus));
        Vec::from_iter(requests.iter().flat_map(|request| alone(&engine, request)))
    };
    let pairs: Vec<_> = answers(1).into_iter().zip(answers(2)).map(<[_; 2]>::from).collect();
    let Distance { errors, same_tokens } = Distance::of(&pairs);
    println!("  {errors}; {:.0}% of the tokens are the same", 100.0 * same_tokens);
    assert!(same_tokens >= crate::engine::MIN_SAME_TOKENS);
}

pub fn a_crowd_changes_no_bit_on_two_deterministic_gpus(rig: &Rig) {
    let folder = rig.path(Tiny::Basic.name());
    let mut roomy = on_gpus(rig, 2);
    roomy.gpu.deterministic = true;
    let mut starved = Options { context: None, cache_tokens: Some(448), ..roomy.clone() };
    starved.policy.chunk = Some(37);
    let requests = requests(0, 8, 300, 40);
    for [alone, crowded] in
        alone_and_crowded(0, &requests, engine(&folder, &roomy), || engine(&folder, &starved))
    {
        assert_eq!(alone, crowded);
    }
}

pub fn pages_of_uneven_ranks_come_back_from_disk_bit_for_bit(rig: &Rig) {
    let cache = DiskCache::default();
    cache.configure(DiskOptions {
        folder: rig.path("prefixes"),
        size: 1 << 30,
        age: Duration::from_secs(3600),
        daily_writes: 1 << 30,
        keeps_unstored: false,
    });
    let prompt = Expected::tiny(Tiny::Uneven).tokens[..140].to_vec();
    let mut request =
        Request { max_tokens: Some(4), logprobs: Some(5), ignore_eos: true, ..Request::new(prompt) };
    request.sampling.seed = Some(1);
    let serve = |gpus| {
        let mut options = on_gpus(rig, gpus);
        options.gpu.deterministic = true;
        let engine = engine(&rig.path(Tiny::Uneven.name()), &options);
        engine.attach_disk(&cache).unwrap();
        let mut answer = Answer::default();
        engine.events(request.clone()).unwrap().into_iter().for_each(|event| record(&mut answer, event));
        engine.shut_down("unloaded", Duration::from_secs(300));
        (engine.stats().totals.disk_tokens, answer)
    };
    let (from_disk, prefilled) = serve(2);
    assert_eq!((from_disk, serve(2)), (0, (128, prefilled)));
    assert_eq!(serve(1).0, 0, "one GPU lays a page out differently");
}

pub fn a_draft_model_on_the_first_rank_foretells_what_the_second_computes(rig: &Rig) {
    let [model, head] = ["foreseeable", "head"].map(|name| rig.path(name));
    foreseeable::write_model(&model).unwrap();
    foreseeable::write_draft_model(&head, AUX_LAYERS, FAR, false).unwrap();
    let speculation = SpeculationOptions { method: Some(Method::Eagle3), draft: Some(head), length: Some(2) };
    let engine = engine(&model, &Options { speculation, ..on_gpus(rig, 2) });
    let prompt = (0..111).map(|position| noise::bits(5, position) % 256).collect();
    let mut request = Request { max_tokens: Some(16), ignore_eos: true, ..Request::new(prompt) };
    request.sampling.seed = Some(0);
    engine.events(request).unwrap().into_iter().for_each(drop);
    let totals = totals_after(&engine, 16);
    assert!(totals.accepted_tokens as f64 >= 0.8 * totals.drafts as f64 && totals.drafts > 0, "{totals:?}");
}

pub fn three_ranks_run_random_weights_and_give_a_profile(rig: &Rig) {
    let folder = rig.path(Tiny::Uneven.name());
    let config =
        Config::parse(&serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap());
    let mut model = Model::random(&config.unwrap(), &on_gpus(rig, 3)).unwrap();
    assert!(model.device.measure_bandwidth().unwrap() > 0.0);
    let profiler = model.device.profiler();
    let engine = Engine::start(model, tokenizer(&folder)).unwrap();
    profiler.start();
    let answer = alone(&engine, &Request { max_tokens: Some(3), ignore_eos: true, ..Request::new(vec![1]) });
    let profile = profiler.stop();
    let collectives = profile.iter().find(|(operation, _)| operation.name() == "collectives").unwrap().1;
    // Each step has two for each of two layers, and two for its sample.
    assert_eq!((answer[1].len(), collectives.calls), (3, 3 * 6));
}

/// Serves `basic` on two GPUs, with a control socket for [`command`].
fn serve_for_commands(rig: &Rig, name: &str, settings: &str) -> Daemon {
    let sockets = rig.path("sockets");
    fs::create_dir_all(&sockets).unwrap();
    let variable = format!("GPTOSS_SERVICE_SOCKET_FOLDER={}", sockets.display());
    let state = format!("state.folder={}", rig.path(name).display());
    rig.serve(&format!("parallel.gpus=2 {PATIENT} {variable} {state} {settings}"))
}

/// Gives whether it succeeded, and what it printed.
fn command(rig: &Rig, arguments: &[&str]) -> (bool, String) {
    let mut process = Command::new(&rig.binary);
    let output =
        process.args(arguments).env("GPTOSS_SERVICE_SOCKET_FOLDER", rig.path("sockets")).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// The cache of these tokens fits for `basic`'s two KV heads, and not for the five of `uneven`.
pub fn a_switch_counts_on_what_each_card_had_free_before_the_model(rig: &Rig) {
    let daemon = serve_for_commands(rig, "tight-state", "GPUSIM_MEMORY=2200MiB cache.tokens=1000000");
    let ranks = daemon.ranks();
    let (has_switched, refusal) = command(rig, &["use", rig.path(Tiny::Uneven.name()).to_str().unwrap()]);
    assert!(!has_switched && refusal.contains("does not fit") && daemon.ranks() == ranks, "{refusal}");
    assert!(refusal.contains("`gptoss unload`") && !refusal.contains("stop gptoss process"), "{refusal}");
}

pub fn the_commands_show_switch_unload_and_load_a_group(rig: &Rig) {
    let daemon = serve_for_commands(rig, "state", "");
    let run = |arguments: &[&str]| command(rig, arguments);
    let (_, findings) = run(&["doctor"]);
    assert!(findings.contains("the kernel-ready copy matches them"), "{findings}");
    for report in [run(&["status"]).1, findings] {
        for words in [
            "ranks = 2",
            "rank 1 on this machine has GPU 1",
            "NCCL = 2.32.7",
            "transport = P2P/CUMEM",
            "all-reduce = 30 us",
        ] {
            assert!(report.contains(words), "{words:?} is not in {report}");
        }
    }

    let use_model = |tiny: Tiny| run(&["use", rig.path(tiny.name()).to_str().unwrap()]);
    let ranks = daemon.ranks();
    let (has_switched, refusal) = use_model(Tiny::Odd);
    assert!(
        !has_switched && refusal.contains("at most 1 of the 2 GPUs") && daemon.ranks() == ranks,
        "{refusal}"
    );
    assert!(use_model(Tiny::Uneven).0);
    assert!(run(&["unload"]).0 && daemon.ranks().is_empty());
    assert!(run(&["load"]).0 && daemon.ranks().len() == 2);
    let expected = Expected::tiny(Tiny::Uneven);
    expected.judge(&daemon.api.score(&expected.tokens[..40]), 1.0).assert_passed("after a switch and a load");
}

pub fn a_group_that_cannot_work_is_refused_with_the_cure(rig: &Rig) {
    let refuses =
        |tiny, settings: &str, code, words: &[&str]| _ = rig.start("serve", tiny, settings).ends(code, words);
    let driver_alone = rig.path("driver");
    let simulator = std::env::var("LD_LIBRARY_PATH").unwrap();
    fs::create_dir(&driver_alone).unwrap();
    let driver = Path::new(simulator.split(':').next().unwrap()).join("libcuda.so.1");
    std::os::unix::fs::symlink(driver, driver_alone.join("libcuda.so.1")).unwrap();
    let without_nccl = format!("LD_LIBRARY_PATH={}", driver_alone.display());
    refuses(Tiny::Basic, &format!("parallel.gpus=2 {without_nccl}"), 1, &["needs NCCL", "install libnccl2"]);
    assert!(rig.serve(&without_nccl).ranks().is_empty());

    refuses(
        Tiny::Basic,
        "parallel.gpus=2 GPUSIM_NCCL_VERSION=22100",
        1,
        &["NCCL 2.27.7 or later", "this is 2.21.0"],
    );
    refuses(
        Tiny::Uneven,
        "parallel.gpus=4 GPUSIM_DEVICES=3",
        1,
        &["parallel.gpus is more than the 3", "set it to 3"],
    );
    refuses(Tiny::Basic, "parallel.gpus=4", 78, &["at most 2 of the 4 GPUs"]);
    refuses(Tiny::Basic, "parallel.gpus=2 device.kind=cpu", 78, &["only GPUs can share a model"]);
    refuses(
        Tiny::Uneven,
        "parallel.gpus=4 kernels.deterministic=true",
        78,
        &["turn kernels.deterministic off"],
    );
    rig.start("serve", Tiny::Basic, "parallel.gpus=2 GPUSIM_NCCL_CORRUPT=1")
        .ends(78, &["on this machine: NCCL's all-reduce gave wrong values"])
        .never_said("could not connect");

    // The KV cache of these tokens takes 5.3 GiB.
    let tight = "GPUSIM_MEMORY=5GiB cache.tokens=10000000";
    rig.start("plan", Tiny::Basic, tight).ends(1, &["does not fit", "parallel.gpus = 2"]);
    rig.start("plan", Tiny::Basic, &format!("{tight} parallel.gpus=2"))
        .ends(0, &["rank 1 on this machine, GPU 1", "It fits"]);
}

/// The second rank has more KV heads, so a reload lowers the limit to where only its pages no longer fit.
pub fn all_ranks_take_the_cache_that_fits_the_tightest(rig: &Rig) {
    let file = rig.path("limited.toml");
    fs::write(&file, "").unwrap();
    let settings = format!("parallel.gpus=2 {PATIENT} model.context=131072");
    let mut daemon =
        rig.start(&format!("serve --config {}", file.display()), Tiny::Uneven, &settings).ready();
    fs::write(&file, "memory.limit = '2050MiB'").unwrap();
    signal("HUP", daemon.id());
    daemon.says("reloaded the settings");
    assert!(daemon.line("rank 1: cache.tokens = ").contains("all that fits"));
    let tokens =
        |rank| daemon.line(&format!("rank {rank}: cache.tokens = ")).split_once(" = ").unwrap().1.to_owned();
    assert_eq!(tokens(0), tokens(1).replace("all that fits", "all that fits on every rank"));

    // A setting that only spells out what `auto` chose needs no load.
    let ranks = daemon.ranks();
    fs::write(&file, "memory.limit = '2050MiB'\ndevice.kind = 'cuda'").unwrap();
    signal("HUP", daemon.id());
    assert_eq!(daemon.says("reloaded the settings").ranks(), ranks);
    daemon.api.complete(&json!({"prompt": [1], "max_tokens": 1}));
}

pub fn a_rank_that_dies_stops_hangs_or_faults_fails_the_request_and_is_replaced(rig: &Rig) {
    let settings = format!("parallel.gpus=2 {IMPATIENT}");
    let mut daemon = rig.serve(&settings);
    // Both ranks count their own launches, and each makes half of these.
    let at_start = daemon.launches().iter().filter(|launch| launch.kernel.contains("attention")).count() / 2;
    assert_fails_and_forms_again(
        &mut daemon,
        "rank 1 on this machine",
        |daemon| signal("KILL", daemon.ranks()[1]),
        |_| (),
    );
    assert_fails_and_forms_again(&mut daemon, "10s", |daemon| signal("STOP", daemon.ranks()[0]), |_| ());

    // A client that retries at once is held until the group has formed.
    let mut events =
        daemon.api.stream(&json!({"prompt": [1], "max_tokens": 1000, "ignore_eos": true, "stream": true}));
    signal("KILL", daemon.ranks()[1]);
    assert!(events.any(|event| event["error"].is_object()));
    daemon.api.complete(&json!({"prompt": [1], "max_tokens": 1}));
    daemon.says("ready: serving");

    // Without a request, too.
    signal("KILL", daemon.ranks()[0]);
    daemon.says("rank 0 on this machine has ended; the ranks are started again").says("ready: serving");
    assert_eq!(daemon.ranks().len(), 2);
    drop(daemon);

    // A token has two launches of attention. The reply that is asked for again is short enough to stay clear of the fault.
    for (fault, words) in [("HANG", "no answer in 10s"), ("FAIL", "CUDA_ERROR_ILLEGAL_ADDRESS")] {
        let mut daemon: Daemon =
            rig.serve(&format!("{settings} GPUSIM_{fault}=attention:{}", at_start + 2 * 30 + 1));
        assert_fails_and_forms_again(&mut daemon, words, |_| (), |_| ());
    }
}
