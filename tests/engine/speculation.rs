//! Drafts change no bit of an answer, and a draft model is fed what it was made for.

use std::path::PathBuf;

use gptoss_engine::Engine;
use gptoss_engine::draft_sources::eagle;
use gptoss_engine::options::{Method, SpeculationOptions};
use gptoss_engine::request::Request;
use gptoss_kernels::noise;
use gptoss_tests::foreseeable::{self, AUX_LAYERS, FAR};
use gptoss_tests::hostile::{Foresight, with_grammars};
use gptoss_tests::scenarios::{Answer, alone, alone_and_crowded, requests};
use gptoss_tests::stand_in::Tiny;
use serde_json::json;

use crate::support::{Fixture, answer_of, edit_json};

#[test]
fn a_hostile_proposer_changes_no_bit_at_any_temperature_with_tools_and_grammars() {
    for (seed, tiny, length) in [(0, Tiny::Basic, 7), (1, Tiny::Odd, 2), (2, Tiny::Basic, 4)] {
        let mut fixture = Fixture::new(tiny);
        let foresight = Foresight::default();
        let tokenizer = fixture.tokenizer();
        let start = |model| Engine::start(model, tokenizer.clone()).unwrap();
        let plain = start(foresight.learn(fixture.load().unwrap()));
        fixture.options.policy.chunk = Some(40);
        fixture.options.cache_tokens = Some(448);
        let drafting = start(foresight.attack(fixture.load().unwrap(), &tokenizer, Some(length)));
        let requests = with_grammars(requests(seed, 16, 260, 140), &tokenizer);
        for [expected, found] in alone_and_crowded(seed, &requests, plain, || drafting.clone()) {
            assert!(expected == found, "seed {seed}");
        }
        let totals = drafting.stats().totals;
        assert!(
            totals.accepted_tokens > 300 && totals.drafted_tokens > totals.accepted_tokens + 100,
            "{totals:?}"
        );
    }
}

#[test]
fn forced_tokens_and_ngram_drafts_change_no_bit_while_steps_overlap() {
    let fixture = Fixture::new(Tiny::Basic);
    let foresight = Foresight::default();
    let tokenizer = fixture.tokenizer();
    let plain = Engine::start(foresight.learn(fixture.load().unwrap()), tokenizer.clone()).unwrap();
    let drafting = Engine::start(foresight.overlap(fixture.load().unwrap()), tokenizer.clone()).unwrap();
    let requests = with_grammars(requests(3, 8, 130, 140), &tokenizer);
    let expected: Vec<Answer> = requests.iter().map(|request| alone(&plain, request)).collect();
    assert!(requests.iter().map(|request| alone(&drafting, request)).eq(expected.clone()));
    // Random weights do not repeat themselves, so only forced tokens have been right so far.
    let forced = drafting.stats().totals.accepted_tokens;
    assert!(forced > 50, "{forced}");

    // The second time a reply is its own draft, up to and including its stop string or token.
    for (request, expected) in requests.iter().zip(&expected) {
        for _ in 0..2 {
            assert!(answer_of(&drafting, request.clone()) == *expected);
        }
    }
    assert!(drafting.stats().totals.accepted_tokens > 3 * forced + 50);
}

fn draft_folder(fixture: &Fixture) -> PathBuf {
    fixture.model.with_file_name("draft")
}

/// A model whose next token can be foreseen, and a draft model that reads `aux_layers` and looks `far` tokens back.
fn with_draft_model(aux_layers: [usize; 3], far: usize, own_ids: bool) -> Fixture {
    let mut fixture = Fixture::empty();
    let draft = draft_folder(&fixture);
    foreseeable::write_model(&fixture.model).unwrap();
    foreseeable::write_draft_model(&draft, aux_layers, far, own_ids).unwrap();
    fixture.options.policy.chunk = Some(50);
    fixture.options.speculation =
        SpeculationOptions { method: Some(Method::Eagle3), draft: Some(draft), length: Some(3) };
    fixture
}

/// The tokens that a step with drafts gives: in a reply at temperature 1, and in another whose prompt comes from the
/// prefix cache up to the middle of a page.
fn tokens_a_step(mut fixture: Fixture) -> [f64; 2] {
    let drafting = fixture.engine();
    fixture.options.speculation.method = Some(Method::Off);
    let plain = fixture.engine();
    [0, 1].map(|seed| {
        let prompt = (0..170).map(|position| noise::bits(5, position) % 256).chain([seed]).collect();
        let mut request = Request { max_tokens: Some(80), ignore_eos: true, ..Request::new(prompt) };
        request.sampling.seed = Some(seed.into());
        let before = drafting.stats().totals;
        assert!(answer_of(&drafting, request.clone()) == alone(&plain, &request));
        // The stats are published at the end of the step that sent the last event.
        while drafting.stats().totals.completion_tokens < before.completion_tokens + 80 {
            std::thread::yield_now();
        }
        let after = drafting.stats().totals;
        assert_eq!(after.cached_tokens, u64::from(170 * seed));
        1.0 + (after.accepted_tokens - before.accepted_tokens) as f64 / (after.drafts - before.drafts) as f64
    })
}

#[test]
fn a_draft_model_that_was_built_for_the_model_is_accepted_and_only_with_its_own_aux_layers_and_positions() {
    for own_ids in [false, true] {
        let yields = tokens_a_step(with_draft_model(AUX_LAYERS, FAR, own_ids));
        println!("own ids {own_ids}: {yields:.2?}");
        assert!(yields.iter().all(|&tokens| tokens >= 3.0));
    }
    for (aux_layers, far) in
        [([0, 1, 2], FAR), ([2, 3, 4], FAR), (AUX_LAYERS, FAR - 1), (AUX_LAYERS, FAR + 1)]
    {
        let yields = tokens_a_step(with_draft_model(aux_layers, far, false));
        println!("aux layers {aux_layers:?}, {far} back: {yields:.2?}");
        assert!(yields.iter().all(|&tokens| tokens < 1.8));
    }
}

#[test]
fn a_draft_model_with_a_large_vocabulary_still_guesses_its_first_and_last_tokens_from_a_4_bit_head() {
    const VOCAB_SIZE: usize = 34_048;
    let mut fixture = with_draft_model(AUX_LAYERS, FAR, false);
    foreseeable::write_padded_model(&fixture.model, VOCAB_SIZE).unwrap();
    edit_json(&draft_folder(&fixture).join("config.json"), |config| {
        config["draft_vocab_size"] = json!(VOCAB_SIZE);
        config["transformer_layer_config"]["vocab_size"] = json!(VOCAB_SIZE);
    });
    // The controller would choose by this machine's timing.
    fixture.options.speculation.length = Some(1);
    let model = fixture.load().unwrap();
    assert_eq!(model.proposers.draft_model.as_ref().unwrap().target_ids.as_ref().unwrap().len(), 32_768);
    let engine = Engine::start(model, fixture.tokenizer()).unwrap();

    let prompt = (0..110).map(|position| noise::bits(5, position) % 160).collect();
    let mut request = Request { max_tokens: Some(120), ignore_eos: true, ..Request::new(prompt) };
    request.sampling.temperature = 0.0;
    answer_of(&engine, request);
    let totals = engine.stats().totals;
    println!("{} of {} drafts accepted", totals.accepted_tokens, totals.drafted_tokens);
    // With the last ids mapped wrongly, at most half would be.
    assert!(totals.drafts > 50 && 10 * totals.accepted_tokens >= 7 * totals.drafted_tokens, "{totals:?}");
}

#[test]
fn a_draft_model_loads_as_its_trainers_write_it() {
    let opened = |edit: &dyn Fn(&mut serde_json::Value)| {
        let fixture = with_draft_model(AUX_LAYERS, FAR, false);
        edit_json(&draft_folder(&fixture).join("config.json"), edit);
        eagle::check_files(&draft_folder(&fixture)).unwrap();
        let checkpoint = gptoss_engine::checkpoint::Checkpoint::open(&fixture.model).unwrap();
        eagle::DraftModel::open(&draft_folder(&fixture), checkpoint.shape()).unwrap().decision().reason
    };
    let with_window = opened(&|config| {
        config["transformer_layer_config"]["layer_types"] = json!(["sliding_attention"]);
        config["transformer_layer_config"]["sliding_window"] = json!(2048);
    });
    let words = "window of 2048 tokens is not applied: it attends to the whole sequence";
    assert!(with_window.contains(words), "{with_window}");
    // Its `fc.weight` is then unused.
    let without_aux_states =
        opened(&|config| config["eagle_config"] = json!({"use_aux_hidden_state": false}));
    assert!(without_aux_states.contains("after [4] layers"), "{without_aux_states}");
    for (listed, read) in [([0, 2, 3], "[1, 3, 4]"), ([1, 2, 4], "[1, 2, 4]")] {
        let for_sglang = opened(&|config| {
            let keys = config.as_object_mut().unwrap();
            keys.retain(|key, _| {
                key != "speculators_model_type" && key != "eagle_aux_hidden_state_layer_ids"
            });
            config["eagle_config"] = json!({"eagle_aux_hidden_state_layer_ids": listed});
        });
        assert!(for_sglang.contains(read), "{for_sglang}");
    }
}

#[test]
fn a_draft_model_that_does_not_fit_is_refused_with_the_mismatch() {
    for (pointer, value, words) in [
        (
            "/transformer_layer_config/hidden_size",
            json!(2880),
            "`hidden_size` is 2880, but the model's is 256",
        ),
        ("/transformer_layer_config/vocab_size", json!(201_088), "is 201088, but the model's is 320"),
        ("/transformer_layer_config/model_type", json!("gpt_oss"), "an EAGLE-3 draft model's is \"llama\""),
        ("/draft_vocab_size", json!(160), "no file holds `lm_head.weight`"),
        ("/speculators_model_type", json!("peagle"), "no file holds `mask_hidden`"),
        ("/transformer_layer_config/head_dim", json!(128), "heads of 128"),
        ("/transformer_layer_config/num_hidden_layers", json!(2), "no file holds `layers.1."),
        ("/eagle_aux_hidden_state_layer_ids", json!([24, 30, 36]), "the model has 4 layers"),
        (
            "/eagle_aux_hidden_state_layer_ids",
            json!([1, 2]),
            "`fc.weight` is BF16 [256, 768], but must be [256, 512]",
        ),
    ] {
        let fixture = with_draft_model(AUX_LAYERS, FAR, false);
        let path = draft_folder(&fixture).join("config.json");
        edit_json(&path, |config| *config.pointer_mut(pointer).unwrap() = value);
        let message = fixture.load().err().unwrap().to_string();
        assert!(message.starts_with("speculation.draft") && message.contains(words), "{message}");
    }
    let mut without_folder = with_draft_model(AUX_LAYERS, FAR, false);
    without_folder.options.speculation.draft = None;
    assert!(without_folder.load().err().unwrap().to_string().contains("set speculation.draft"));
}
