//! What is served agrees with `transformers`.

use std::ops::Range;
use std::thread;

use gptoss_kernels::cuda::{Family, PREFILL_FROM};
use gptoss_tests::expected::Expected;
use gptoss_tests::stand_in::Tiny;
use serde_json::json;

use crate::daemon::{Api, Rig, logprobs};

/// Enough to pass the window and to fill several pages.
pub const TOKENS: usize = 200;
/// Past the size at which a GB10 changes to its prefill kernels.
pub const LARGE_STEP: usize = PREFILL_FROM + 8;
const DECODING_STREAMS: usize = 5;

/// Gives the scores at `positions`, each from a step of one token: the cache holds all of a prompt but its
/// last token, and a bias makes the reply the text's next one.
fn decode(api: &Api, tokens: &[u32], positions: Range<usize>) -> Vec<f32> {
    let score = |position: usize| {
        let prompt = &tokens[..=position];
        let next = tokens[position + 1];
        let answer = api.complete(&json!({
            "prompt": prompt, "max_tokens": 1, "temperature": 0, "logit_bias": {next.to_string(): 100},
            "ignore_eos": true, "logprobs": 0, "return_token_ids": true, "cache_salt": positions.start.to_string(),
        }));
        assert_eq!(answer["choices"][0]["token_ids"], json!([next]));
        let cached = &answer["usage"]["prompt_tokens_details"]["cached_tokens"];
        assert_eq!(*cached, if position == positions.start { 0 } else { position });
        logprobs(&answer)[0]
    };
    positions.clone().map(score).collect()
}

/// Several streams each decode a part of the text, so that some read prompts while others decode.
pub fn decode_in_streams(api: &Api, tokens: &[u32]) -> Vec<f32> {
    let edge = |stream: usize| stream * (tokens.len() - 1) / DECODING_STREAMS;
    thread::scope(|scope| {
        let start = |stream| scope.spawn(move || decode(api, tokens, edge(stream)..edge(stream + 1)));
        let streams: Vec<_> = (0..DECODING_STREAMS).map(start).collect();
        streams.into_iter().flat_map(|stream| stream.join().unwrap()).collect()
    })
}

pub fn each_family_follows_transformers(rig: &Rig) {
    let expected = Expected::tiny(Tiny::Basic);
    let tokens = &expected.tokens[..TOKENS];
    for family in Family::ALL.into_iter().filter(|family| family.unsupported(&rig.gpu).is_none()) {
        let name = family.name();
        let factor = if family == Family::Mxfp4 { 2.0 } else { 1.0 };
        let daemon =
            rig.serve(&format!("kernels.experts={name} scheduler.chunk=75 scheduler.decode_share=0"));
        let api = &daemon.api;
        let at_start = daemon.launches().len();
        let title = |manner| format!("sm_{}, {name}, {manner}", rig.gpu.sm);
        let scored = api.beside_a_stream(|| api.score(tokens));
        expected.judge(&scored, factor).assert_passed(&title("scored"));
        expected.judge(&decode_in_streams(api, tokens), factor).assert_passed(&title("decoded"));
        if rig.is_simulated {
            let served = &daemon.launches()[at_start..];
            for in_graph in [true, false] {
                assert!(
                    served
                        .iter()
                        .any(|launch| launch.kernel.starts_with(name) && launch.in_graph == in_graph)
                );
            }
        }
    }
}

pub fn the_default_choice_follows_transformers_on_a_large_step(rig: &Rig) {
    let expected = Expected::tiny(Tiny::Basic);
    let daemon = rig.serve("");
    let at_start = daemon.launches().len();
    let uses_mxfp4 = rig.gpu.sm == 121;
    let scores = daemon.api.score(&expected.tokens[..520]);
    expected.judge(&scores, 1.0).assert_passed(&format!("sm_{}, auto, 520 tokens in one step", rig.gpu.sm));
    let scores = daemon.api.score(&expected.tokens[..LARGE_STEP]);
    let title = format!("sm_{}, auto, scored in one step", rig.gpu.sm);
    expected.judge(&scores, if uses_mxfp4 { 2.0 } else { 1.0 }).assert_passed(&title);
    if rig.is_simulated {
        assert_eq!(
            daemon.launches()[at_start..].iter().any(|launch| launch.kernel.contains("mxfp4")),
            uses_mxfp4
        );
    }
}

pub fn both_placements_give_the_same_bits(rig: &Rig) {
    if !(rig.gpu.integrated && rig.gpu.pageable_access) {
        return rig.refuses("weights.placement=mapped", &["weights.placement cannot be mapped"]);
    }
    let [mapped, copied] = ["mapped", "copied"].map(|placement| {
        let daemon = rig.serve(&format!("weights.placement={placement} kernels.experts=marlin"));
        daemon.said(&[&format!("weights.placement = {placement} (as set")]);
        daemon.api.score(&Expected::tiny(Tiny::Basic).tokens[..20])
    });
    assert_eq!(mapped, copied);
}
