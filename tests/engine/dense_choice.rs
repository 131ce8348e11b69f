//! `model.dense = auto` measures once, and the comparison measures what it says.

use std::fs;
use std::sync::{Arc, Mutex, OnceLock};

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::comparison::compare;
use gptoss_engine::options::WeightDtype::{Bf16, Int6, Int8, Mxfp4};
use gptoss_engine::packed;
use gptoss_engine::plan::MemoryPlan;
use gptoss_engine::progress::{LoadStage, Progress};
use gptoss_kernels::{Decision, Subject};
use gptoss_tests::stand_in::Tiny;

use crate::support::Fixture;

fn on_auto(tiny: Tiny) -> Fixture {
    let mut fixture = Fixture::new(tiny);
    fixture.options.dense = None;
    fixture.options.context = Some(512);
    fixture
}

/// Makes attention add a 256th as much, and so int6 almost harmless.
fn weaken_attention(fixture: &Fixture) {
    for layer in 0..2 {
        fixture.edit_tensor(&format!("model.layers.{layer}.self_attn.o_proj.weight"), |_, bytes| {
            for value in bytes.as_chunks_mut().0 {
                *value = gptoss_kernels::number::to_bf16(gptoss_kernels::number::from_bf16(*value) / 256.0);
            }
        });
    }
}

fn of_dense(decisions: &[Decision]) -> Decision {
    decisions.iter().find(|decision| decision.subject == Subject::Dense).unwrap().clone()
}

fn plan(fixture: &Fixture) -> MemoryPlan {
    MemoryPlan::new(&Checkpoint::open(&fixture.model).unwrap(), &fixture.options, &[]).unwrap()
}

/// Loads the model. Gives the decision, and whether the load measured.
fn load(fixture: &mut Fixture) -> (Decision, bool) {
    let stages = Arc::new(Mutex::new(Vec::new()));
    let seen = stages.clone();
    fixture.options.progress = Progress::new(move |stage| seen.lock().unwrap().push(stage.clone()));
    let decision = of_dense(&fixture.load().unwrap().decisions);
    let has_measured =
        stages.lock().unwrap().iter().any(|stage| matches!(stage, LoadStage::Comparing { .. }));
    (decision, has_measured)
}

fn packed_folder(fixture: &Fixture) -> std::path::PathBuf {
    packed::folder(&fixture.options.cache_folder, &fixture.model.canonicalize().unwrap())
}

fn files(fixture: &Fixture) -> Vec<String> {
    let entries = fs::read_dir(packed_folder(fixture)).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn auto_measures_each_checkpoint_once_and_keeps_only_the_files_that_it_uses() {
    let mut fixture = on_auto(Tiny::Basic);
    let unmeasured = plan(&fixture);
    assert_eq!(of_dense(unmeasured.decisions()).value, "auto");
    let (decision, has_measured) = load(&mut fixture);
    assert_eq!((decision.value.as_str(), has_measured), ("int8", true), "{decision}");
    assert_eq!(files(&fixture), ["dense-int8", "dense.json", "experts"]);
    assert_eq!(load(&mut fixture), (decision, false));

    weaken_attention(&fixture);
    let (decision, has_measured) = load(&mut fixture);
    assert_eq!((decision.value.as_str(), has_measured), ("int6", true), "{decision}");
    assert_eq!(load(&mut fixture), (decision.clone(), false));
    assert_eq!(files(&fixture), ["dense-int6", "dense.json", "experts"]);
    assert_eq!(of_dense(plan(&fixture).decisions()), decision);
    assert!(plan(&fixture).footprint().weights < unmeasured.footprint().weights);

    // The same verdict comes again after damage, and on more threads.
    fs::write(packed_folder(&fixture).join("dense.json"), "{").unwrap();
    assert!(of_dense(plan(&fixture).decisions()).reason.contains("damaged"));
    fixture.options.threads = Some(2);
    assert_eq!(load(&mut fixture), (decision, true));

    let chosen = fixture.logprobs();
    fixture.options.dense = Some(Int6);
    assert_eq!(fixture.logprobs(), chosen);
}

#[test]
fn without_room_to_measure_auto_warns_and_leaves_the_verdict_to_a_later_load() {
    let mut fixture = on_auto(Tiny::Basic);
    fixture.options.context = Some(64);
    fixture.options.cache_tokens = Some(64);
    fixture.options.request_memory = Some(1 << 20);
    fixture.options.memory_limit = Some(plan(&fixture).total_bytes());
    let (decision, has_measured) = load(&mut fixture);
    assert!(decision.is_warning && decision.value == "int8" && !has_measured, "{decision}");
    fixture.options.memory_limit = None;
    assert!(load(&mut fixture).1);
}

#[test]
fn a_load_that_is_cancelled_while_it_measures_stores_no_verdict() {
    let mut fixture = on_auto(Tiny::Basic);
    let own = Arc::new(OnceLock::<Progress>::new());
    let to_cancel = own.clone();
    fixture.options.progress = Progress::new(move |stage| {
        if *stage == (LoadStage::Comparing { dense: Int8, percent: 50 }) {
            to_cancel.get().unwrap().cancel();
        }
    });
    own.set(fixture.options.progress.clone()).unwrap();
    assert_eq!(fixture.load().err().unwrap().to_string(), "the load was cancelled");
    assert_eq!(files(&fixture), ["dense-int8", "experts"]);
}

#[test]
fn bf16_scores_as_itself_and_fewer_bits_score_worse_whichever_files_are_open() {
    let mut fixture = on_auto(Tiny::Massive);
    let checkpoint = Checkpoint::open(&fixture.model).unwrap();
    let dtypes = [Bf16, Int8, Int6, Mxfp4];
    let comparison = compare(&checkpoint, &fixture.options, &dtypes).unwrap();
    let [bf16, int8, int6, mxfp4] = dtypes.map(|dense| comparison.score(dense).unwrap());
    assert!(
        bf16.mean_kl.abs() < 1e-6 && bf16.same_top_tokens == comparison.verdict().unwrap().tokens,
        "{comparison}"
    );
    assert!(
        1e-5 < int8.mean_kl && int8.mean_kl < int6.mean_kl && int6.mean_kl < mxfp4.mean_kl,
        "{comparison}"
    );
    assert_eq!(files(&fixture), ["dense-int8", "experts"]);

    // So the weights that are packed in memory are those that the files would hold.
    fixture.options.dense = Some(Int6);
    assert_eq!(compare(&checkpoint, &fixture.options, &dtypes).unwrap(), comparison);
}
