//! Transitions that depend on the machine's memory, which a test of the whole daemon cannot move at will.

use std::fs::{self, File};

use gptoss_engine::{Model, packed};
use gptoss_tests::stand_in::Tiny;
use tokio::sync::mpsc;

use super::machine::Machine;
use super::state::{Event, State, Vacancy};
use super::{Hooks, Memory};
use crate::model_slot::ModelSlot;
use crate::settings::{Environment, Settings};
use crate::status;

#[tokio::test]
async fn a_load_gives_way_when_memory_falls_below_the_floor() {
    let home = tempfile::tempdir().unwrap();
    let checkpoint = Tiny::Basic.temporary();
    let environment = Environment::from_iter([
        ("HOME", home.path().to_str().unwrap()),
        ("GPTOSS_MODEL_NAME", checkpoint.path().to_str().unwrap()),
        ("GPTOSS_MODEL_CONTEXT", "512"),
        ("GPTOSS_DEVICE_KIND", "cpu"),
    ]);
    let settings = Settings::load(None, &environment, &[]).unwrap();
    // The load waits for this lock before it packs.
    let packed =
        packed::folder(&settings.cache_folder().unwrap(), &checkpoint.path().canonicalize().unwrap());
    fs::create_dir_all(&packed).unwrap();
    let lock = File::open(&packed).unwrap();
    lock.lock().unwrap();

    let hooks = Hooks {
        read_settings: Box::new(|| unreachable!("nothing reloads")),
        apply_settings: Box::new(|_| {}),
        load_model: Model::load,
    };
    let slot = ModelSlot::default();
    let (events, mut inbox) = mpsc::unbounded_channel();
    let mut machine = Machine::new(slot.clone(), settings, hooks, events);
    let mut state = machine.first_state();
    state = machine.transition(state, inbox.recv().await.unwrap()).unwrap();
    assert!(matches!(state, State::Loading(_)));

    let shortage = Some(Memory { scope: super::memory::Scope::Machine, available: 1 << 20, floor: 2 << 20 });
    state = machine.transition(state, Event::Tick { shortage }).unwrap();
    drop(lock);
    while !state.is_settled() {
        state = machine.transition(state, inbox.recv().await.unwrap()).unwrap();
    }
    machine.publish(&state);
    assert!(matches!(state, State::Empty(Vacancy::WaitingForMemory(_))));
    let (shown, detail) = slot.state();
    assert!(shown == status::State::Waiting && detail.contains("below the memory.floor of 2"), "{detail}");
    assert!(slot.engine().is_none());
    assert_eq!(fs::read_dir(&packed).unwrap().count(), 0, "it went on packing");
}
