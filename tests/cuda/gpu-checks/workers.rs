//! A model that is split over a leader and a `gptoss worker`.
//!
//! `tests/cuda/parallel` gives the worker a network namespace of its own, at the far end of a virtual cable.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use gptoss_engine::group::Secret;
use gptoss_engine::options::ParallelOptions;
use gptoss_engine::packed;
use gptoss_tests::stand_in::Tiny;
use serde_json::json;

use crate::daemon::{Daemon, Rig};
use crate::splits::{self, IMPATIENT, PATIENT, assert_fails_and_forms_again, signal};

/// As `tests/cuda/parallel` sets them up.
const IN_NAMESPACE: [&str; 4] = ["ip", "netns", "exec", "worker"];
const WORKER_HOST: &str = "192.0.2.2";
const WORKER: &str = "192.0.2.2:8100";

/// Writes a secret of one repeated digit, and gives the setting that names its file.
fn secret(rig: &Rig, digit: &str) -> String {
    let path = rig.path(&format!("secret-{digit}"));
    Secret::parse(&digit.repeat(24)).unwrap().write(&path).unwrap();
    format!("parallel.secret_file={}", path.display())
}

/// `prefix` comes before the binary. The worker packs its share into a folder of its own.
fn start_worker(rig: &Rig, prefix: &[&str], settings: &str) -> Daemon {
    let mut process = Command::new("env");
    process.args(prefix).arg(&rig.binary).arg("worker");
    let [cache, models] = ["workers-cache", "workers-models"].map(|name| rig.path(name));
    let own = format!("cache.folder={} model.folder={}", cache.display(), models.display());
    rig.spawn(process, &format!("{own} {} {settings}", secret(rig, "1"))).ready()
}

fn worker(rig: &Rig, settings: &str) -> Daemon {
    start_worker(
        rig,
        &IN_NAMESPACE,
        &format!("parallel.listen={WORKER} GPUSIM_NCCL_ADDRESS={WORKER_HOST} {settings}"),
    )
}

fn leader(rig: &Rig, tiny: Tiny, settings: &str) -> Daemon {
    rig.start("serve", tiny, &format!("parallel.workers={WORKER} {} {settings}", secret(rig, "1")))
}

fn set_cable(state: &str) {
    let status = Command::new("env").args(IN_NAMESPACE).args(["ip", "link", "set", "cable", state]).status();
    assert!(status.unwrap().success());
}

/// A named pipe in the place of a file stands for a disk that hangs.
fn make_pipe(path: &Path) {
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
}

/// Gives the daemon that has passed.
fn assert_follows_transformers(rig: &Rig, worker: &Daemon, settings: &str, title: &str) -> Daemon {
    let address = worker.line("ready: offering").rsplit(' ').next().unwrap();
    let parallel = ParallelOptions {
        workers: vec![address.into()],
        secret_file: rig.path("secret-1"),
        ..Default::default()
    };
    splits::assert_drafts_follow_transformers(rig, &splits::options(rig, parallel), title);
    let settings = format!(
        "parallel.workers={address} {PATIENT} scheduler.chunk=75 scheduler.decode_share=0 {settings}"
    );
    let daemon = leader(rig, Tiny::Uneven, &settings).ready();
    splits::assert_follows_transformers(&daemon.api, title);
    daemon
}

pub fn two_machines_follow_transformers(rig: &Rig) {
    let worker = worker(rig, &format!("{PATIENT} weights.placement=mapped"));
    // A stranger that says nothing keeps no leader out.
    let _stranger = TcpStream::connect(WORKER).unwrap();
    let daemon = assert_follows_transformers(rig, &worker, "", "two machines");
    daemon.said(&["rank 1: weights.placement = mapped", "rank 1: self-test = passed", "transport = NET/IB"]);
    daemon.never_said("warning").never_said("NCCL INFO");
    [&daemon, &worker].into_iter().for_each(|side| splits::assert_nccl_keeps_to("cable", side));
}

/// NCCL refuses two ranks of one host on one GPU, so the worker passes for another host.
pub fn two_ranks_on_one_gpu_follow_transformers(rig: &Rig) {
    let settings = format!("parallel.listen=127.0.0.1:0 {PATIENT} NCCL_HOSTID=worker");
    let daemon =
        assert_follows_transformers(rig, &start_worker(rig, &[], &settings), "", "two ranks on one GPU");
    for subject in ["NCCL = ", "transport = NET/", "all-reduce = "] {
        println!("  {}", daemon.line(subject));
    }
}

pub fn a_killed_worker_and_a_cut_link_fail_the_request_and_the_group_forms_again(rig: &Rig) {
    let settings = format!("{IMPATIENT} kernels.experts=marlin");
    let first = worker(rig, &settings);
    let mut second = None;
    let mut daemon = leader(rig, Tiny::Basic, &settings).ready();
    let assert_waits = |daemon: &mut Daemon| {
        daemon.says("cannot reach the worker");
        let (status, body) = daemon.api.attempt(&json!({"prompt": [1]})).unwrap();
        assert_eq!((status, &body["error"]["code"]), (503, &json!("waiting_for_rank")), "{body}");
    };

    let restart = |daemon: &mut Daemon| {
        assert_waits(daemon);
        second = Some(worker(rig, &settings));
    };
    assert_fails_and_forms_again(&mut daemon, "rank", |_| signal("KILL", first.id()), restart);

    let mut second = second.unwrap();
    let plug_in = |daemon: &mut Daemon| {
        assert_waits(daemon);
        second.says("its leader has been silent for 10s").says("has ended");
        assert!(second.ranks().is_empty(), "the worker has freed its GPU");
        set_cable("up");
    };
    assert_fails_and_forms_again(&mut daemon, "10s", |_| set_cable("down"), plug_in);

    // A rank that is stuck cannot end itself, whether its leader says goodbye or is cut off.
    for is_cut_off in [false, true] {
        let stuck = second.ranks()[0];
        let freeze = |_: &Daemon| {
            signal("STOP", stuck);
            set_cable(if is_cut_off { "down" } else { "up" });
        };
        let plug_in = |_: &mut Daemon| {
            second.says("has ended with signal: 9");
            assert!(!second.ranks().contains(&stuck));
            set_cable("up");
        };
        assert_fails_and_forms_again(&mut daemon, "10s", freeze, plug_in);
    }

    // The leader hears of a crash before the worker releases the page cache, which this pipe holds up for good.
    let pipe = workers_files(rig)
        .find(|path| path.to_string_lossy().contains("/basic-"))
        .unwrap()
        .with_file_name("pipe");
    make_pipe(&pipe);
    signal("KILL", second.ranks()[0]);
    daemon.says("the ranks are started again");
    fs::remove_file(pipe).unwrap();
    assert!(daemon.line(&format!("rank 1 on {WORKER} has ")).contains("has ended;"));
}

pub fn damage_in_a_workers_files_is_packed_again_and_voids_the_leaders_verdicts(rig: &Rig) {
    let _worker = worker(rig, PATIENT);
    let settings = format!("{PATIENT} kernels.experts=marlin model.dense=auto");
    let mut daemon = leader(rig, Tiny::Basic, &settings).ready();
    daemon.says("matches its digests").said(&["accuracy of model.dense = int6", "tokens of the model's own"]);
    drop(daemon);

    // As a failing disk would, this changes a byte and leaves the date.
    let is_share = |path: &PathBuf| path.to_str().is_some_and(|path| path.ends_with("experts-rank-1-of-2"));
    let newest = |path: &PathBuf| path.metadata().unwrap().modified().unwrap();
    let path = workers_files(rig).filter(is_share).max_by_key(newest).unwrap();
    let date = newest(&path);
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&path, bytes).unwrap();
    fs::File::open(&path).unwrap().set_modified(date).unwrap();

    let mut daemon = leader(rig, Tiny::Basic, &settings).ready();
    daemon.says("it is packed again").never_said("measuring the accuracy");
    assert!(daemon.line(&format!("rank 1 on {WORKER}: ")).contains("experts-rank-1-of-2"));
    daemon.says("measuring the accuracy").says("matches its digests");
}

fn workers_files(rig: &Rig) -> impl Iterator<Item = PathBuf> {
    let entries = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries(rig.path("workers-cache/packed")).flat_map(entries)
}

/// The rank's heartbeat goes on meanwhile.
pub fn a_rank_that_hangs_before_it_serves_is_named_and_ended(rig: &Rig) {
    let folder = rig.path("hanging-cache");
    let packed = packed::folder(&folder, &rig.path(Tiny::Basic.name()).canonicalize().unwrap());
    fs::create_dir_all(&packed).unwrap();
    make_pipe(&packed.join("digest.json"));
    let mut worker = worker(rig, &format!("cache.folder={}", folder.display()));
    let settings =
        format!("parallel.workers={WORKER} {} {IMPATIENT} service.longest_step=3s", secret(rig, "1"));
    for command in ["plan", "serve"] {
        rig.start(command, Tiny::Basic, &settings)
            .ends(1, &[&format!("rank 1 on {WORKER} has shown no progress in 3s")]);
        assert!(worker.says("has ended").ranks().is_empty());
    }
}

pub fn a_worker_refuses_another_secret_or_checkpoint_by_name(rig: &Rig) {
    leader(rig, Tiny::Basic, "")
        .ends(1, &[&format!("cannot reach the worker {WORKER}"), "start `gptoss worker`"]);

    // The worker's model has the leader's name, and differs in one byte in the middle of one tensor.
    let copy = rig.path("elsewhere").join(Tiny::Basic.name());
    Tiny::Basic.write(&copy).unwrap();
    let shard = fs::read_dir(&copy).unwrap().map(|entry| entry.unwrap().path());
    let shard = shard
        .filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"))
        .min()
        .unwrap();
    let mut bytes = fs::read(&shard).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&shard, bytes).unwrap();
    let mut worker = worker(rig, &format!("model.name={}", copy.display()));

    leader(rig, Tiny::Basic, &secret(rig, "2"))
        .ends(1, &["refuses: the two machines hold different secrets"]);
    worker.says("refused 192.0.2.1").never_said("starting a rank");
    let other = format!("basic in {} is not the same checkpoint as the leader's", copy.display());
    leader(rig, Tiny::Basic, "").ends(1, &[&format!("rank 1 on {WORKER}: {other}")]);
    worker.says(&other);
    leader(rig, Tiny::Uneven, "GPUSIM_NCCL_VERSION=22907")
        .ends(1, &["has NCCL 2.29.7, but", "has NCCL 2.32.7"]);
    leader(rig, Tiny::Uneven, "GPUSIM_GPU=sm_120").ends(1, &["has a GPU of sm_120, but", "GPUs of one kind"]);
}

pub fn a_worker_with_two_gpus_takes_the_leaders_precision_and_sockets_bring_a_warning(rig: &Rig) {
    let sockets = format!("{PATIENT} NCCL_IB_DISABLE=1 GPUSIM_DEVICES=2");
    let _worker = worker(rig, &format!("{sockets} parallel.gpus=2 model.dense=bf16 cache.dtype=bf16"));
    let daemon = leader(
        rig,
        Tiny::Uneven,
        &format!("{sockets} kernels.experts=marlin model.dense=int6 cache.dtype=fp8 NCCL_DEBUG=INFO"),
    )
    .ready();
    daemon
        .said(&["ranks = 3 (1 on this machine and 2 on workers)", &format!("rank 2 on {WORKER} has GPU 1")]);
    daemon.said(&["NCCL INFO Channel"]);
    let transport = daemon.api.decision("transport");
    assert!(transport["is_warning"] == true && transport["value"] == "NET/Socket, P2P/CUMEM", "{transport}");
    let names: Vec<_> =
        workers_files(rig).map(|path| path.file_name().unwrap().display().to_string()).collect();
    assert!(
        names.contains(&"dense-int6-rank-2-of-3".into()) && !names.iter().any(|name| name.contains("bf16")),
        "{names:?}"
    );
    daemon.api.complete(&json!({"prompt": [1], "max_tokens": 2}));
}
