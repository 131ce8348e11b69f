//! Every kernel in a GPU's fatbin runs, and gives the CPU's logprobs.

use std::collections::BTreeSet;

use gptoss_kernels::cpu::{CpuDevice, CpuPath};
use gptoss_kernels::cuda::{Config, Family, Placement, TileConfig, UniqueId, image};
use gptoss_kernels::{
    Attention, AuxNorm, Device, DraftWeights, Filter, KvDtype, MASK_ROW, PendingToken, Sample, SampleMode,
    SampleRequest, Shape, Share, Span, States, WeightDtype, Weights,
};
use gptoss_tests::expected::Errors;

use crate::log::Events;
use crate::support::{capacity, families, gpu, one_span, open};
use crate::synthetic::{Random, narrow_shape};

pub const GB10_SHARED_BYTES: u64 = 101_376;

/// The entry points in a target's PTX.
pub fn shipped_kernels(target: &str) -> BTreeSet<String> {
    let text = String::from_utf8_lossy(image(target).unwrap());
    text.split(".entry ").skip(1).map(|entry| entry.split_once('(').unwrap().0.to_owned()).collect()
}

/// A prompt with some outputs, and then a step that decodes.
fn scores(device: &mut dyn Device) -> Vec<f32> {
    let (text, mut scores): (Vec<u32>, _) = ((0..36).map(|index| index * 37 % 64).collect(), Vec::new());
    for (positions, outputs) in [(0..33, 17), (33..36, 3)] {
        let [span] = one_span(positions.start, positions.len());
        device.forward(&[Span { tokens: &text[positions], outputs, ..span }]).unwrap();
        let request =
            |output| SampleRequest { output, mode: SampleMode::Given(output as u32), top_logprobs: Some(0) };
        device.sample(&(0..outputs).map(request).collect::<Vec<_>>()).unwrap();
        scores.extend(
            device.collect().unwrap().into_iter().map(|sampled| sampled.unwrap().logprobs.unwrap().logprob),
        );
    }
    scores
}

/// Two layers, whose odd matrices are borrowed from models of other sizes.
fn draft_model(model: &Weights, dense: WeightDtype) -> DraftWeights {
    let hidden = model.shape.hidden;
    let layers = vec![Attention::Full; 2];
    let shape = Shape { experts: 1, experts_per_token: 1, layers, ..model.shape.clone() };
    let matrix = |vocab_size, hidden| {
        Random(2).weights(&Shape { vocab_size, hidden, ..shape.clone() }, dense).lm_head.exact
    };
    let mut network = Random(1).weights(&shape, dense);
    network.layers[0].qkv.matrix = matrix(shape.qkv_width(), 2 * hidden);
    network.layers[1].gate_up.matrix = matrix(2 * shape.intermediate, hidden);
    network.layers[1].down.matrix = matrix(hidden, shape.intermediate);
    let norm = |layer: usize| model.layers[layer].experts_norm.clone();
    DraftWeights {
        network,
        aux_layers: vec![1, 2],
        aux_norm: Some(AuxNorm {
            weights: [norm(0), norm(1)].concat(),
            width: hidden * (1 + usize::from(dense == WeightDtype::Bf16)),
        }),
        combine: matrix(hidden, 2 * hidden),
        state_norm: norm(1),
        norm_before_residual: dense == WeightDtype::Bf16,
        norm_output: dense == WeightDtype::Int8,
        mask_aux_states: [norm(1), norm(0)].concat(),
    }
}

/// From the aux hidden states of the last step and a mask, then twice from its own results.
fn draft_logprobs(device: &mut dyn Device) -> Vec<f32> {
    let aux_states = States::Aux(&[2, 0, MASK_ROW, 1]);
    let mut scores = Vec::new();
    for (positions, outputs, states) in
        [(0..4, 3, aux_states), (4..6, 2, States::Results(&[2, 1])), (6..7, 1, States::Results(&[0]))]
    {
        let [span] = one_span(positions.start, positions.len());
        device
            .draft(&[Span { tokens: &[5, 9, 2, 60, 33, 1, 8][positions], outputs, ..span }], states)
            .unwrap();
        let requests: Vec<_> = (0..outputs)
            .map(|output| SampleRequest { output, mode: SampleMode::Given(0), top_logprobs: Some(8) })
            .collect();
        let sampled = device.sample_drafts(&requests).unwrap().into_iter();
        scores.extend(
            sampled.flat_map(|sampled| sampled.unwrap().logprobs.unwrap().top).map(|(_, logprob)| logprob),
        );
    }
    scores
}

fn best_token(device: &mut dyn Device, top_logprobs: Option<usize>) -> u32 {
    let filter = Filter { top_k: 1, ..Filter::NONE };
    let mode =
        SampleMode::Sample { temperature: 1.0, filter, noise: 0, logit_biases: Vec::new(), allowed: None };
    device.sample(&[SampleRequest { output: 0, mode, top_logprobs }]).unwrap();
    device.collect().unwrap().remove(0).unwrap().token
}

/// The likeliest tokens after `token` alone.
fn best_after(device: &mut dyn Device, token: u32) -> Sample {
    device.forward(&[Span { tokens: &[token], ..one_span(0, 1)[0] }]).unwrap();
    sample_given(device, 0);
    device.collect().unwrap().remove(0).unwrap()
}

/// The same for token 9, which the device takes from its own sample.
fn best_after_running_ahead(device: &mut dyn Device) -> Sample {
    sample_given(device, 9);
    device.forward_ahead(&one_span(0, 1), &[PendingToken { row: 0, sample: 0 }]).unwrap();
    device.collect().unwrap();
    sample_given(device, 0);
    device.collect().unwrap().remove(0).unwrap()
}

fn sample_given(device: &mut dyn Device, token: u32) {
    device
        .sample(&[SampleRequest { output: 0, mode: SampleMode::Given(token), top_logprobs: Some(4) }])
        .unwrap();
}

#[test]
fn every_shipped_kernel_is_launched_and_fits_a_gb10() {
    // Each token takes every expert, so no rounding changes a route.
    let shape = Shape { hidden: 128, layers: vec![Attention::Window, Attention::Full], ..narrow_shape() };
    let events = Events::during(|| {
        for (dense, kind) in [
            (WeightDtype::Int8, KvDtype::Bf16),
            (WeightDtype::Int6, KvDtype::Bf16),
            (WeightDtype::Bf16, KvDtype::Fp8),
        ] {
            let weights = Random(0).weights(&shape, dense);
            let room = capacity(33, 1, kind);
            let mut cpu = CpuDevice::new(weights.clone(), room, CpuPath::Reference, 1).unwrap();
            cpu.attach_draft(draft_model(&weights, dense)).unwrap();
            let expected = scores(&mut cpu);
            let mut device = open(&weights, room, Config::of(Family::Plain));
            for family in families() {
                let tile_configs = [TileConfig { split: 4, tiled_from: 17 }; 4];
                device.configure(Config { tile_configs, ..Config::of(family) }).unwrap();
                let errors = Errors::between(&scores(&mut device), &expected);
                println!("{}, dense {}, {kind:?} cache: {errors}", family.name(), dense.name());
                assert!(errors.median < 0.003);
                let [exact, coarse] = [Some(0), None].map(|scores| best_token(&mut device, scores));
                assert_eq!(coarse, exact);
                device.attach_draft(draft_model(&weights, dense)).unwrap();
                scores(&mut device);
                let errors = Errors::between(&draft_logprobs(&mut device), &draft_logprobs(&mut cpu));
                println!("    its draft model: {errors}");
                assert!(errors.median < 0.003 && errors.p99 < 0.03);
            }
            device.allow_running_ahead(Placement::Copied).unwrap();
            assert_eq!(best_after_running_ahead(&mut device), best_after(&mut device, 9));
            assert!(device.measure_bandwidth().unwrap() > 0.0);

            device.join(UniqueId::new().unwrap(), &shape, Share::WHOLE).unwrap();
            for family in families() {
                device
                    .configure(Config {
                        tile_configs: [TileConfig { split: 4, tiled_from: 17 }; 4],
                        ..Config::of(family)
                    })
                    .unwrap();
                let errors = Errors::between(&scores(&mut device), &expected);
                println!("{} in a group of one: {errors}", family.name());
                assert!(errors.median < 0.003);
            }
        }
    });
    let launches = events.launches();
    let launched: BTreeSet<_> = launches.iter().map(|launch| launch.kernel().to_owned()).collect();
    assert_eq!(launched, shipped_kernels(gpu().target().unwrap()));
    for launch in launches {
        assert!(launch.number("shared_bytes") as u64 <= GB10_SHARED_BYTES, "{}", launch.kernel());
    }
}
