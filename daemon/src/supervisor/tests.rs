//! Transitions that depend on the machine's memory, the clock or the order of findings, which a test of the whole daemon
//! cannot move at will.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use gptoss_engine::Model;
use gptoss_engine::packed::{self, Auditable, Damage};
use gptoss_kernels::DeviceError;
use gptoss_tests::stand_in::Tiny;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::loading::LoadModel;
use super::machine::Machine;
use super::state::{Command, Event, LoadCause, Retry, State, Vacancy};
use super::{Hooks, Memory};
use crate::model_slot::ModelSlot;
use crate::settings::{Environment, Settings};
use crate::status;

fn settings_for(home: &Path, checkpoint: &Path) -> Settings {
    let environment = Environment::from_iter([
        ("HOME", home.to_str().unwrap()),
        ("GPTOSS_MODEL_NAME", checkpoint.to_str().unwrap()),
        ("GPTOSS_MODEL_CONTEXT", "512"),
        ("GPTOSS_MODEL_DENSE", "int8"),
        ("GPTOSS_DEVICE_KIND", "cpu"),
    ]);
    Settings::load(None, &environment, &[]).unwrap()
}

fn machine_with(settings: Settings, load_model: LoadModel) -> (Machine, UnboundedReceiver<Event>) {
    let hooks = Hooks {
        read_settings: Box::new(|| unreachable!("nothing reloads")),
        apply_settings: Box::new(|_| {}),
        load_model,
    };
    let (events, inbox) = mpsc::unbounded_channel();
    (Machine::new(ModelSlot::default(), settings, hooks, events), inbox)
}

async fn settle(machine: &mut Machine, inbox: &mut UnboundedReceiver<Event>, mut state: State) -> State {
    while !state.is_settled() {
        state = machine.transition(state, inbox.recv().await.unwrap()).unwrap();
    }
    state
}

#[tokio::test]
async fn each_further_load_that_loses_a_rank_doubles_the_wait_up_to_a_limit() {
    let home = tempfile::tempdir().unwrap();
    let checkpoint = Tiny::Basic.temporary();
    let lose_a_rank: LoadModel = |_, _| Err(DeviceError::RankLost("rank 1 has ended".into()).into());
    let (mut machine, mut inbox) = machine_with(settings_for(home.path(), checkpoint.path()), lose_a_rank);
    // A daemon that has just been started at a terminal would exit instead.
    machine.has_started = true;
    for seconds in [5, 10, 20, 40, 80, 160, 160] {
        let before = Instant::now();
        let state = machine.find(LoadCause::Automatic);
        let State::Empty(Vacancy::WaitingForRank(retry)) = settle(&mut machine, &mut inbox, state).await
        else {
            panic!("it does not wait for the rank");
        };
        let failed_at = retry.not_before - Duration::from_secs(seconds);
        assert!((before..=Instant::now()).contains(&failed_at), "the wait is not {seconds} s");
    }
}

#[tokio::test]
async fn a_command_does_not_wait_for_a_retry_whose_outcome_then_counts_for_nothing() {
    let home = tempfile::tempdir().unwrap();
    let checkpoint = Tiny::Basic.temporary();
    let (mut machine, mut inbox) = machine_with(settings_for(home.path(), checkpoint.path()), Model::load);
    let waiting = Vacancy::WaitingForRank(Retry { detail: String::new(), not_before: Instant::now() });
    let retrying = machine.transition(State::Empty(waiting), Event::Tick { shortage: None }).unwrap();
    let outcome_of_retry = inbox.recv().await.unwrap();

    let load = Event::Command(Command::Load, oneshot::channel().0);
    let state = machine.transition(retrying, load).unwrap();
    let state = machine.transition(state, outcome_of_retry).unwrap();
    assert!(matches!(state, State::Finding(LoadCause::Command { .. })));
    assert!(matches!(settle(&mut machine, &mut inbox, state).await, State::Ready));
}

/// A kernel-ready copy whose check finds the file of this name damaged.
struct DamagedIn(&'static str);

impl Auditable for DamagedIn {
    fn check_seals(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    fn find_damage(&self, _: &dyn Fn() -> bool) -> Result<Option<Damage>, String> {
        Ok(Some(Damage { path: self.0.into(), finding: format!("{} is damaged", self.0) }))
    }

    fn raise_doubt(&self) {}

    fn take_doubt(&self) -> bool {
        false
    }
}

/// A group's check ends at its first finding, so a second damaged share shows only after the next load.
#[tokio::test]
async fn damage_in_a_further_file_is_repaired_and_only_damage_in_a_repaired_one_ends_the_daemon() {
    static LOADS: AtomicUsize = AtomicUsize::new(0);
    let load_damaged: LoadModel = |checkpoint, options| {
        let file = ["first", "second", "first"][LOADS.fetch_add(1, Ordering::Relaxed)];
        Ok(Model { copy: Arc::new(DamagedIn(file)), ..Model::load(checkpoint, options)? })
    };
    let home = tempfile::tempdir().unwrap();
    let checkpoint = Tiny::Basic.temporary();
    let mut settings = settings_for(home.path(), checkpoint.path());
    settings.model.known_answers = false;
    let (mut machine, mut inbox) = machine_with(settings, load_damaged);
    let mut state = machine.first_state();
    let error = loop {
        state = settle(&mut machine, &mut inbox, state).await;
        machine.residence.as_ref().unwrap().auditor.0.check().unwrap_err();
        match machine.transition(state, Event::Tick { shortage: None }) {
            Ok(next) => state = next,
            Err(error) => break error.to_string(),
        }
    };
    assert!(error.starts_with("first is damaged, although it was just packed again"), "{error}");
    assert_eq!(LOADS.load(Ordering::Relaxed), 3);
}

#[tokio::test]
async fn a_load_gives_way_when_memory_falls_below_the_floor() {
    let home = tempfile::tempdir().unwrap();
    let checkpoint = Tiny::Basic.temporary();
    let settings = settings_for(home.path(), checkpoint.path());
    // The load waits for this lock before it packs.
    let packed =
        packed::folder(&settings.cache_folder().unwrap(), &checkpoint.path().canonicalize().unwrap());
    fs::create_dir_all(&packed).unwrap();
    let lock = File::open(&packed).unwrap();
    lock.lock().unwrap();

    let (mut machine, mut inbox) = machine_with(settings, Model::load);
    let mut state = machine.first_state();
    state = machine.transition(state, inbox.recv().await.unwrap()).unwrap();
    assert!(matches!(state, State::Loading(_)));

    let shortage = Some(Memory { scope: super::memory::Scope::Machine, available: 1 << 20, floor: 2 << 20 });
    state = machine.transition(state, Event::Tick { shortage }).unwrap();
    drop(lock);
    state = settle(&mut machine, &mut inbox, state).await;
    machine.publish(&state);
    assert!(matches!(state, State::Empty(Vacancy::WaitingForMemory(_))));
    let (shown, detail) = machine.slot.state();
    assert!(shown == status::State::Waiting && detail.contains("below the memory.floor of 2"), "{detail}");
    assert!(machine.slot.engine().is_none());
    assert_eq!(fs::read_dir(&packed).unwrap().count(), 0, "it went on packing");
}
