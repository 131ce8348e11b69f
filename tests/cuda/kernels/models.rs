//! Whole tiny models, through the `Device` interface.

use std::ops::Range;

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::packed;
use gptoss_kernels::cpu::{CpuDevice, CpuPath};
use gptoss_kernels::cuda::{Config, CudaDevice, Family, Placement, TileConfig};
use gptoss_kernels::{
    Attention, Capacity, Device, Inspect, KvDtype, PAGE_TOKENS, ReplaceDense, SampleMode, SampleRequest,
    Span, WeightDtype, Weights,
};
use gptoss_tests::expected::{Errors, Expected};
use gptoss_tests::stand_in::Tiny;

use crate::support::{DENSE_FAMILIES, capacity, families, gpu, open};

/// Passes the window, and gives decoding enough keys to split them.
const TOKENS: usize = 280;
const PAGES: usize = TOKENS.div_ceil(PAGE_TOKENS);

fn weights(tiny: Tiny, dense: WeightDtype) -> Weights {
    let folder = tiny.temporary();
    let cache = tempfile::tempdir().unwrap();
    packed::open(
        &Checkpoint::open(folder.path()).unwrap(),
        dense,
        gptoss_kernels::Share::WHOLE,
        cache.path(),
        &Default::default(),
    )
    .unwrap()
    .weights
}

fn room(kind: KvDtype) -> Capacity {
    capacity(300, 3 * PAGES, kind)
}

/// Each sequence has pages of its own, out of order.
fn pages(sequence: usize) -> Vec<u32> {
    (0..PAGES).rev().map(|page| (3 * page + sequence) as u32).collect()
}

/// A sequence, positions of the text, and how many of the last are outputs.
type Piece = (usize, Range<usize>, usize);

fn run(
    device: &mut dyn Device,
    text: &[u32],
    pieces: &[Piece],
    request: impl Fn(usize, usize) -> SampleRequest,
) -> Vec<gptoss_kernels::Sample> {
    let tables = [0, 1, 2].map(pages);
    let span = |(sequence, positions, outputs): &Piece| Span {
        position: positions.start,
        tokens: &text[positions.clone()],
        outputs: *outputs,
        full_table: &tables[*sequence],
        window_table: &tables[*sequence],
    };
    device.forward(&pieces.iter().map(span).collect::<Vec<_>>()).unwrap();
    let outputs = pieces.iter().flat_map(|(_, positions, outputs)| positions.end - outputs..positions.end);
    device
        .sample(&outputs.enumerate().map(|(output, position)| request(output, position)).collect::<Vec<_>>())
        .unwrap();
    device.collect().unwrap().into_iter().map(Result::unwrap).collect()
}

/// The logprob of the token after each output.
fn score(device: &mut dyn Device, text: &[u32], pieces: &[Piece]) -> Vec<f32> {
    let given = |output, position: usize| SampleRequest {
        output,
        mode: SampleMode::Given(text[position + 1]),
        top_logprobs: Some(0),
    };
    run(device, text, pieces, given).into_iter().map(|sampled| sampled.logprobs.unwrap().logprob).collect()
}

/// Scores the text in chunks of every kind: long, a graph's bucket and just past one, and single tokens.
/// Some share their step with other sequences, with outputs or without.
fn score_in_mixed_steps(device: &mut dyn Device, text: &[u32]) -> Vec<f32> {
    let mut scores = Vec::new();
    let mut other = 0;
    for (length, beside, outputs) in [
        (1, 0, 0),
        (150, 21, 1),
        (1, 2, 2),
        (17, 0, 0),
        (8, 0, 0),
        (70, 0, 0),
        (24, 3, 0),
        (1, 0, 0),
        (1, 0, 0),
        (2, 1, 1),
        (4, 0, 0),
        (1, 30, 0),
    ] {
        let mut pieces =
            vec![(1, other..other + beside, outputs), (0, scores.len()..scores.len() + length, length)];
        pieces.retain(|(_, positions, _)| !positions.is_empty());
        other += beside;
        scores.extend(&score(device, text, &pieces)[outputs..]);
    }
    assert_eq!(scores.len(), TOKENS);
    scores
}

fn follows_transformers(tiny: Tiny, dense: WeightDtype, families: &[Family]) {
    let weights = weights(tiny, dense);
    let expected = Expected::tiny(tiny);
    for &family in families {
        let mut device = open(&weights, room(KvDtype::Bf16), Config::of(family));
        let scores = score_in_mixed_steps(&mut device, &expected.tokens);
        let title = format!("{}, {}, dense {}", tiny.name(), family.name(), dense.name());
        expected.judge(&scores, if family == Family::Mxfp4 { 2.0 } else { 1.0 }).assert_passed(&title);
        if (tiny, dense) == (Tiny::Basic, WeightDtype::Bf16) && family != Family::Mxfp4 {
            expected.judge_near_misses(&scores).assert_passed(&title);
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_family_follows_transformers_on_an_unusual_model() {
    follows_transformers(Tiny::Odd, WeightDtype::Int8, &families());
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_family_follows_transformers_in_int8_and_bf16() {
    follows_transformers(Tiny::Basic, WeightDtype::Int8, &families());
    follows_transformers(Tiny::Basic, WeightDtype::Bf16, &families());
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_family_copes_with_outliers_and_a_residual_beyond_f16() {
    follows_transformers(Tiny::Outliers, WeightDtype::Int8, &families());
    follows_transformers(Tiny::Massive, WeightDtype::Int8, &families());
}

#[test]
#[ignore = "needs a CUDA driver"]
fn four_bit_dense_weights_and_an_fp8_cache_follow_transformers() {
    let expected = Expected::tiny(Tiny::Basic);
    for family in families() {
        let factor = if family == Family::Mxfp4 { 2.0 } else { 1.0 };
        let scores = |dense, kind| {
            let mut device = open(&weights(Tiny::Basic, dense), room(kind), Config::of(family));
            score_in_mixed_steps(&mut device, &expected.tokens)
        };
        let four_bits = expected.with_mxfp4_dense().judge(&scores(WeightDtype::Mxfp4, KvDtype::Bf16), factor);
        four_bits.assert_passed(&format!("{}, dense mxfp4", family.name()));
        let fp8 = expected.judge_fp8_cache(&scores(WeightDtype::Int8, KvDtype::Fp8), factor);
        fp8.assert_passed(&format!("{}, FP8 cache", family.name()));
    }
}

/// No fixture has both roundings at once, so the CPU's reference path judges.
#[test]
#[ignore = "needs a CUDA driver"]
fn four_bit_dense_weights_and_an_fp8_cache_follow_the_cpu() {
    let weights = weights(Tiny::Basic, WeightDtype::Mxfp4);
    let text = Expected::tiny(Tiny::Basic).tokens;
    let kind = KvDtype::Fp8;
    let limit = 0.12;
    let mut cpu = CpuDevice::new(weights.clone(), room(kind), CpuPath::Reference, 1).unwrap();
    let expected = score_in_mixed_steps(&mut cpu, &text);
    for family in families() {
        let scores = score_in_mixed_steps(&mut open(&weights, room(kind), Config::of(family)), &text);
        let errors = Errors::between(&scores, &expected);
        println!("{}, {kind:?} cache: {errors}", family.name());
        assert!(errors.median < if family == Family::Mxfp4 { 2.0 * limit } else { limit });
    }
}

/// No fixture has int6 weights, so the CPU's reference path judges, on the same weights.
#[test]
#[ignore = "needs a CUDA driver"]
fn six_bit_dense_weights_follow_the_cpu_with_the_same_bits_in_any_batch() {
    let weights = weights(Tiny::Odd, WeightDtype::Int6);
    let text = Expected::tiny(Tiny::Odd).tokens;
    let whole = [(0, 0..37, 37)];
    let mut cpu = CpuDevice::new(weights.clone(), room(KvDtype::Bf16), CpuPath::Reference, 1).unwrap();
    let expected = score(&mut cpu, &text, &whole);
    for family in DENSE_FAMILIES {
        let config = Config { deterministic: true, ..Config::of(family) };
        let mut device = open(&weights, room(KvDtype::Bf16), config);
        let scores = score(&mut device, &text, &whole);
        let errors = Errors::between(&scores, &expected);
        assert!(errors.median < 0.03, "{family:?}: {errors}");
        assert_eq!(score(&mut device, &text, &[(1, 0..3, 3)]), scores[..3], "{family:?}");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn graphs_dependent_launch_and_placement_change_no_bit() {
    let weights = weights(Tiny::Odd, WeightDtype::Int8);
    let text = Expected::tiny(Tiny::Odd).tokens;
    let steps = [
        vec![(0, 0..3, 3), (1, 0..1, 1)],
        vec![(0, 3..5, 2), (1, 1..2, 1)],
        vec![(1, 2..3, 1)],
        vec![(0, 5..6, 1)],
    ];
    let scores = |device: &mut CudaDevice| steps.each_ref().map(|pieces| score(device, &text, pieces));
    for family in families() {
        let mut replaying = open(&weights, room(KvDtype::Bf16), Config::of(family));
        replaying.capture_graphs().unwrap();
        let config = Config { graphs: false, dependent_launch: false, ..Config::of(family) };
        let told = std::cell::Cell::new(0);
        let on_copied = |piece: &[u8]| told.set(told.get() + piece.len());
        let mut launching = CudaDevice::with_copy_callback(
            &gpu(),
            weights.clone(),
            room(KvDtype::Bf16),
            Placement::Copied,
            config,
            &on_copied,
        )
        .unwrap();
        assert_eq!(scores(&mut replaying), scores(&mut launching), "{family:?}");
        assert_eq!(replaying.bytes_read(), launching.bytes_read());
        assert!(told.get() > weights.layers.len() * weights.layers[0].gate_up.matrix.bytes().len());
        assert!(launching.measure_bandwidth().unwrap() > 0.0);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn deterministic_bits_depend_on_neither_batch_nor_chunk() {
    let weights = weights(Tiny::Odd, WeightDtype::Int8);
    let text = Expected::tiny(Tiny::Odd).tokens;
    for family in families() {
        let config =
            Config { deterministic: true, prefill: Family::Plain, prefill_from: 2, ..Config::of(family) };
        let mut device = open(&weights, room(KvDtype::Bf16), config);
        let whole = score(&mut device, &text, &[(2, 0..TOKENS, TOKENS)]);
        assert_eq!(score_in_mixed_steps(&mut device, &text), whole, "{family:?}");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn steps_that_verify_drafts_score_as_the_prompt_does() {
    let weights = weights(Tiny::Odd, WeightDtype::Int8);
    let expected = Expected::tiny(Tiny::Odd);
    let text = &expected.tokens;
    for deterministic in [true, false] {
        let config = Config { deterministic, ..Config::of(Family::Marlin) };
        let mut device = open(&weights, room(KvDtype::Bf16), config);
        let whole = score(&mut device, text, &[(0, 0..TOKENS, TOKENS)]);
        score(&mut device, text, &[(1, 0..120, 0)]);
        // One sequence passes the window's edge and a page's, and the other has enough keys to split.
        let mut found = Vec::new();
        let mut wanted = Vec::new();
        let mut starts = [240, 120];
        for length in 1..=8 {
            let pieces = [(0, length), (1, 9 - length)].map(|(sequence, length)| {
                starts[sequence] += length;
                (sequence, starts[sequence] - length..starts[sequence], length)
            });
            // Rejected drafts leave their keys in the cache, for the next step to overwrite.
            score(&mut device, &text[1..], &pieces);
            found.extend(score(&mut device, text, &pieces));
            pieces.into_iter().for_each(|(_, positions, _)| wanted.extend_from_slice(&whole[positions]));
        }
        let errors = Errors::between(&found, &wanted);
        assert!(if deterministic { found == wanted } else { errors.median < 0.03 }, "{errors}");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_tile_config_gives_nearly_the_same_logprobs() {
    let weights = weights(Tiny::Odd, WeightDtype::Int8);
    let text = Expected::tiny(Tiny::Odd).tokens;
    let mut device = open(&weights, room(KvDtype::Bf16), Config::of(Family::Plain));
    let expected = score(&mut device, &text, &[(0, 0..37, 37)]);
    for (split, tiled_from) in [(1, 1000), (2, 1000), (4, 1000), (8, 1000), (1, 0)] {
        device
            .configure(Config {
                tile_configs: [TileConfig { split, tiled_from }; 4],
                ..Config::of(Family::Marlin)
            })
            .unwrap();
        let errors = Errors::between(&score(&mut device, &text, &[(0, 0..37, 37)]), &expected);
        assert!(errors.median < 0.03, "split {split}, tiled from {tiled_from}: {errors}");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_partly_written_page_can_be_copied_and_continued() {
    let weights = weights(Tiny::Basic, WeightDtype::Int8);
    let text = Expected::tiny(Tiny::Basic).tokens;
    let mut device = open(&weights, room(KvDtype::Bf16), Config::of(Family::Marlin));
    assert_eq!(score(&mut device, &text, &[(0, 0..20, 0)]), [0.0; 0]);
    for pool in [Attention::Full, Attention::Window] {
        device.copy_page(pool, pages(0)[0], pages(1)[0]).unwrap();
        assert!(device.copy_page(pool, 0, 3 * PAGES as u32).is_err());
    }
    let scores = score(&mut device, &text, &[(0, 20..21, 1), (1, 20..21, 1)]);
    assert_eq!(scores[0], scores[1]);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn more_sample_requests_than_planned_take_several_rounds_and_unknown_ones_are_refused() {
    let weights = weights(Tiny::Odd, WeightDtype::Int8);
    let text = Expected::tiny(Tiny::Odd).tokens;
    let mut device = open(&weights, capacity(2, 3 * PAGES, KvDtype::Bf16), Config::of(Family::Marlin));
    let expected = score(&mut device, &text, &[(0, 0..2, 2)]);
    let given =
        |output, token| SampleRequest { output, mode: SampleMode::Given(token), top_logprobs: Some(0) };
    device.sample(&(0..11).map(|index| given(index % 2, text[index % 2 + 1])).collect::<Vec<_>>()).unwrap();
    let scores =
        device.collect().unwrap().into_iter().map(|sampled| sampled.unwrap().logprobs.unwrap().logprob);
    assert_eq!(scores.collect::<Vec<_>>(), expected.repeat(6)[..11]);
    assert!(device.sample(&[given(2, 0)]).is_err() && device.sample(&[given(0, 301)]).is_err());
}

#[test]
#[ignore = "needs a CUDA driver"]
fn replaced_dense_weights_give_the_logits_of_a_device_that_was_opened_with_them() {
    let text = Expected::tiny(Tiny::Odd).tokens;
    let config = Config::of(Family::Marlin);
    let logits = |device: &mut CudaDevice| {
        // The first step is too long for a CUDA graph, and the second takes one.
        let logprobs = score(device, &text, &[(0, 0..70, 5)]);
        let logits = device.logits(2..5).unwrap();
        for (row, logits) in logits.chunks(301).enumerate() {
            let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
            let logprob = logits[text[68 + row] as usize] - total.ln();
            assert!((logprob - logprobs[2 + row]).abs() < 1e-4, "{logprob} for {}", logprobs[2 + row]);
        }
        score(device, &text, &[(0, 70..71, 1)]);
        [logits, device.logits(0..1).unwrap()]
    };
    let mut device = open(&weights(Tiny::Odd, WeightDtype::Int8), room(KvDtype::Bf16), config);
    let in_int8 = logits(&mut device);
    for dense in [WeightDtype::Bf16, WeightDtype::Mxfp4] {
        let weights = weights(Tiny::Odd, dense);
        let expected = logits(&mut open(&weights, room(KvDtype::Bf16), config));
        device.replace_dense(weights).unwrap();
        assert!(logits(&mut device) == expected && expected != in_int8, "{}", dense.name());
    }
}
