//! Two daemons on one machine never plan the same memory.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::claims::Unseen;
use gptoss_engine::options::{DeviceKind, Options};
use gptoss_engine::plan::MemoryPlan;

use crate::finding::write_checkpoint;
use crate::serve::send_signal;
use crate::user::{BINARY, Ended, PATIENCE, Running, User};

const NOBODY: u32 = 65_534;

/// Each test plans much of the machine's memory, so they take turns.
static TURN: Mutex<()> = Mutex::new(());

/// A user with the model `tune`, and flags under which one daemon fits and two do not.
///
/// The KV cache is 30% of the available memory, and the reserve leaves 45%. The cache is never touched, so the
/// system goes on counting it as available, just as it does mapped weights.
fn crowded_machine() -> (User, String) {
    let user = User::new();
    write_checkpoint(&user.path("tune"));
    let sample_tokens = 1 << 20;
    let options = Options {
        device: Some(DeviceKind::Cpu),
        cache_tokens: Some(sample_tokens),
        ..Options::new(user.path("unused"))
    };
    let plan = MemoryPlan::new(&Checkpoint::open(&user.path("tune")).unwrap(), &options, &[]).unwrap();
    let backend = gptoss_engine::backend::Backend::choose(&options, &mut Vec::new()).unwrap();
    let available = backend.memory(Unseen::default()).unwrap().available;
    let tokens = available * 30 / 100 / (plan.cache_bytes() / sample_tokens as u64);
    let reserve_mib = (available * 55 / 100) >> 20;
    let flags = format!(
        "--model tune --device cpu --listen 127.0.0.1:0 --set kernels.threads=1 --set model.context=512 \
         --set model.known_answers=false --set memory.requests=16MiB \
         --set cache.tokens={tokens} --set memory.reserve={reserve_mib}MiB"
    );
    (user, flags)
}

/// Claims are machine-wide, so other tests' daemons can take the room that was left for ours. `attempt` returns
/// the refusal if that has happened, and is then run again.
fn when_there_is_room<Done>(attempt: impl Fn() -> Result<Done, Ended>) -> Done {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Ok(done) => return done,
            Err(refusal) => {
                let refusal = refusal.fails(&["does not fit"]);
                assert!(Instant::now() < deadline, "there was never room:\n{}", refusal.output);
                std::thread::sleep(Duration::from_secs(1));
            }
        }
    }
}

fn blames(refusal: &Ended, process: u32) -> bool {
    refusal.output.contains(&format!("gptoss process {process} of user"))
}

fn ready(mut daemon: Running) -> Result<Running, Ended> {
    if daemon.says("ready: ") { Ok(daemon) } else { Err(daemon.wait()) }
}

/// Checks that a daemon loads, and is never refused for the sake of `earlier`, a process of this test.
fn assert_loads_after(user: &User, flags: &str, earlier: u32) {
    when_there_is_room(|| {
        let outcome = ready(user.start(&format!("serve {flags}")));
        outcome.inspect_err(|refusal| assert!(!blames(refusal, earlier), "{}", refusal.output))
    });
}

/// Under root the daemon runs as `nobody`. Anyone else can give it only another home.
fn start_as_another_user(other: &User, flags: &str) -> Running {
    let mut command = Command::new(BINARY);
    if rustix::process::geteuid().is_root() {
        // The build's folder may be closed to others. A child copies, so that no thread here holds the file open.
        assert!(Command::new("cp").arg(BINARY).arg(other.path("gptoss")).status().unwrap().success());
        fs::set_permissions(other.path(""), Permissions::from_mode(0o777)).unwrap();
        command = Command::new(other.path("gptoss"));
        command.uid(NOBODY).gid(NOBODY);
    }
    other.spawn(command.arg("serve").args(flags.split(' ')))
}

#[test]
fn another_users_daemon_is_named_in_the_refusal_even_while_stopped_and_forgotten_after_kill_9() {
    let _turn = TURN.lock();
    let (user, flags) = crowded_machine();
    let other = User::new();
    write_checkpoint(&other.path("tune"));
    let first = when_there_is_room(|| ready(start_as_another_user(&other, &flags)));
    let process = first.child.id();
    let own_id = rustix::process::geteuid();
    let owner = if own_id.is_root() { NOBODY } else { own_id.as_raw() };
    let named = format!("gptoss process {process} of user {owner} has planned");

    user.run(&format!("serve {flags}")).fails(&["does not fit", &named, "for tune", "stop gptoss process"]);
    send_signal(&first, "STOP");
    user.run(&format!("plan {flags}")).fails(&["does not fit", &named, "does not answer"]);

    // This sends SIGKILL.
    drop(first);
    assert_loads_after(&user, &flags, process);
}

#[test]
fn of_two_daemons_that_start_at_once_exactly_one_loads() {
    let _turn = TURN.lock();
    let (user, flags) = crowded_machine();
    for _ in 0..3 {
        when_there_is_room(|| {
            let daemons = [(); 2].map(|()| user.start(&format!("serve {flags}")));
            let [first_id, second_id] = daemons.each_ref().map(|daemon| daemon.child.id());
            match daemons.map(ready) {
                [Ok(_), Ok(_)] => panic!("both have loaded"),
                [Ok(loaded), Err(refusal)] | [Err(refusal), Ok(loaded)] => {
                    if !blames(&refusal, loaded.child.id()) {
                        return Err(refusal);
                    }
                    refusal.fails(&["does not fit"]);
                    Ok(())
                }
                [Err(first), Err(second)] => {
                    let is_mutual = blames(&first, second_id) && blames(&second, first_id);
                    assert!(!is_mutual, "each gave way to the other:\n{}{}", first.output, second.output);
                    Err(first)
                }
            }
        });
    }
}

#[test]
fn a_daemon_that_unloads_its_model_gives_up_its_claim() {
    let _turn = TURN.lock();
    let (user, flags) = crowded_machine();
    let command = format!("serve {flags} --set model.idle_unload=1s");
    let mut first = when_there_is_room(|| ready(user.start(&command)));
    first.after("unloaded");
    assert_loads_after(&user, &flags, first.child.id());
}
