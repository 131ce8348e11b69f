//! Projects gpt-oss-120b's speed on a GB10, from the cost model's times for samples of its work.
//!
//! Nothing here is a measurement. `docs/internals/performance-analysis.md` explains the method.

use gptoss_kernels::cuda::{Config, CudaDevice, Family, Stage, Value};
use gptoss_kernels::number::to_bf16;
use gptoss_kernels::{
    Attention, Bytes, Device, KvDtype, Matrix, PAGE_TOKENS, SampleRequest, Shape, Share, WeightDtype,
};
use gptoss_tests::projection::{PERFORMANCE_PAGE, Projection};

use crate::decode::{fill_cache, sampling};
use crate::log::{Events, Launch, total};
use crate::support::{capacity, one_span, open};
use crate::synthetic::{Random, aligned, narrow_shape, true_shape};

const LAYERS: f64 = 36.0;
const CHUNK: usize = 8192;

fn show(title: &str, launches: &[Launch]) {
    println!("{title}");
    for launch in launches {
        let [added, memory, when_full] = ["nanoseconds", "memory_nanoseconds", "nanoseconds_when_full"]
            .map(|name| launch.number(name) / 1e3);
        println!("  {}: {added:.1} us, {memory:.1} of memory, {when_full:.1} on a full GPU", launch.kernel());
    }
}

/// The first layer has nothing prefetched and the last prefetches nothing, so only the second is like most.
pub const SIMULATED_LAYERS: usize = 3;

pub fn sample_of_120b() -> Shape {
    Shape { layers: vec![Attention::Full; SIMULATED_LAYERS], ..true_shape() }
}

/// A device with `share` of `sample_of_120b`, and with a cache that is filled.
pub fn decoding_device(share: Share, dense: WeightDtype, prefetch: bool) -> CudaDevice {
    let model = sample_of_120b();
    let shape = share.shape(&model);
    let mut weights = Random(0).weights(&Shape { experts: 4, ..model.clone() }, dense);
    // The first rank rescores what the others scan, so all take their rows from one LM head.
    let lm_head = &mut weights.lm_head;
    for matrix in [&mut lm_head.exact].into_iter().chain(&mut lm_head.coarse) {
        let rows = share.lm_head_rows(&model);
        let [start, end] = [rows.start, rows.end].map(|row| matrix.dtype().matrix_bytes(row, model.hidden));
        *matrix = Matrix::new(matrix.dtype(), rows.len(), model.hidden, matrix.bytes().slice(start..end));
    }
    // Each layer has weights of its own, or L2 would have them already.
    let without_experts = Shape { intermediate: 64, vocab_size: 64, ..shape.clone() };
    for (index, layer) in weights.layers.iter_mut().enumerate() {
        let seed = index as u64 + 1;
        let own = Random(seed << 32).weights(&without_experts, dense).layers.remove(0);
        layer.qkv = own.qkv;
        layer.sinks = own.sinks;
        layer.output = own.output;
        layer.router = own.router;
        // Only the first four experts are chosen, so the others need no memory.
        let bias = (0..shape.experts).flat_map(|expert| to_bf16(if expert < 4 { 0.0 } else { -1e4 }));
        layer.router.bias = aligned(2 * shape.experts, |bytes| bytes.copy_from_slice(&Vec::from_iter(bias)));
        let mut random = Random(seed);
        let width = share.expert_columns(&model, index).len();
        for (linear, rows, columns) in
            [(&mut layer.gate_up, 2 * width, shape.hidden), (&mut layer.down, shape.hidden, width)]
        {
            let chosen = 0..4 * rows;
            let matrix = random.matrix(WeightDtype::Mxfp4, shape.experts * rows, columns, &[chosen], 0);
            *linear = random.biased(matrix, 0.5);
        }
    }
    weights.shape = shape;

    let config = Config { prefetch, ..Config::of(Family::Marlin) };
    let mut device = open(&weights, capacity(1, 2, KvDtype::Bf16), config);
    device.capture_graphs().unwrap();
    fill_cache(&mut device);
    device
}

pub fn decode_a_token(device: &mut CudaDevice) -> Events {
    Events::during(|| {
        device.forward(&one_span(127, 1)).unwrap();
        device.sample(&[SampleRequest { output: 0, mode: sampling(None), top_logprobs: None }]).unwrap();
        device.collect().unwrap();
    })
}

/// The nanoseconds of a layer in the middle of a decoding step, and those of the step outside its layers.
fn decode_nanoseconds(dense: WeightDtype, prefetch: bool) -> (f64, f64) {
    let launches = decode_a_token(&mut decoding_device(Share::WHOLE, dense, prefetch)).launches();
    show(&format!("Decoding with {} dense weights, prefetch {prefetch}", dense.name()), &launches);
    let attention = launches.iter().filter(|launch| launch.kernel().contains("attention"));
    let ends: Vec<f64> = attention.map(|launch| launch.number("ends_at")).collect();
    let layer = ends[2] - ends[1];
    let step = launches[launches.len() - 1].number("ends_at") - launches[0].follows_at();
    (layer, step - SIMULATED_LAYERS as f64 * layer)
}

/// A step that runs ahead follows the last one at once, so the host's time does not count.
#[test]
fn decoding_is_as_fast_as_the_manual_projects_and_prefetching_pays() {
    let speed = |dense: WeightDtype, prefetch| {
        let (layer, outside) = decode_nanoseconds(dense, prefetch);
        let speed = 1e9 / (LAYERS * layer + outside);
        println!("{:.1} us a layer and {:.1} outside them: {speed:.1} tok/s", layer / 1e3, outside / 1e3);
        speed
    };
    let [int8, int6] = [WeightDtype::Int8, WeightDtype::Int6].map(|dense| {
        let simulated = speed(dense, true);
        let projected = Projection::of_120b().decode(dense, KvDtype::Bf16, 127, 1, 4);
        assert!((projected / simulated - 1.0).abs() < 0.02, "the manual projects {projected:.1}");
        simulated
    });
    assert!(int6 > int8 && int8 > 1.04 * speed(WeightDtype::Int8, false));
}

/// Runs stages of a prefill of `tokens` at `depth`, with zeros as their `inputs`. Each stage starts with L2 empty.
fn prefill_stages(
    shape: &Shape,
    depth: usize,
    tokens: usize,
    family: Family,
    inputs: &[Value],
    stages: &[Stage],
) -> Vec<Launch> {
    let weights = Random(0).weights(shape, WeightDtype::Int8);
    // No keys are split in a chunk that fills the GPU, and deterministic kernels differ in nothing else here.
    let config = Config { deterministic: true, ..Config::of(Family::Marlin) };
    let mut device =
        open(&weights, capacity(tokens, (depth + tokens).div_ceil(PAGE_TOKENS), KvDtype::Bf16), config);
    if depth > 0 {
        fill_cache(&mut device);
    }
    let mut probe = device.probe(&one_span(depth, tokens), family).unwrap();
    inputs.iter().for_each(|&value| probe.clear(value).unwrap());
    let launches =
        Events::during(|| stages.iter().for_each(|&stage| probe.run(stage, 0).unwrap())).launches();
    show(&format!("{stages:?} of {tokens} tokens at a depth of {depth}"), &launches);
    launches
}

fn family(tokens: usize) -> Family {
    Config { prefill: Family::Mxfp4, ..Config::of(Family::Marlin) }.family(tokens)
}

/// A few experts stand for all 128: each has the mean load of a run of them, in the order of their popularity.
fn experts_nanoseconds(tokens: usize) -> f64 {
    /// The ranks of the sample's experts. A model's popular experts lie in no order.
    const RANKS: [usize; 8] = [3, 6, 0, 5, 2, 7, 4, 1];
    let mut loads = Projection::of_120b().loads(tokens);
    loads.sort_unstable();
    let run = loads.len() / RANKS.len();
    let mean_load = |rank: usize| loads[rank * run..][..run].iter().sum::<usize>().div_ceil(run);
    // Each slot has a token of its own, since L2 cannot keep a chunk's activations from one expert to the next.
    let choices = (0..RANKS.len()).flat_map(|expert| vec![expert; mean_load(RANKS[expert])]);
    let logits: Vec<f32> =
        choices.flat_map(|chosen| (0..RANKS.len()).map(move |expert| f32::from(expert == chosen))).collect();
    let slots = logits.len() / RANKS.len();

    let shape = Shape {
        hidden: 2880,
        intermediate: 2880,
        experts: RANKS.len(),
        experts_per_token: 1,
        ..narrow_shape()
    };
    let mut weights = Random(0).weights(&shape, WeightDtype::Int8);
    // Without a bias, both GEMMs multiply zeros, which the simulator does sooner.
    weights.layers[0].gate_up.bias = Bytes::new(vec![0; weights.layers[0].gate_up.bias.len()]);
    let mut device = open(
        &weights,
        capacity(slots, slots.div_ceil(PAGE_TOKENS), KvDtype::Bf16),
        Config::of(Family::Marlin),
    );
    let mut probe = device.probe(&one_span(0, slots), family(tokens)).unwrap();
    probe.clear(Value::Residual).unwrap();
    probe.write(Value::RouterLogits, &logits).unwrap();
    probe.run(Stage::RouteAsGiven, 0).unwrap();
    let launches = Events::during(|| probe.run(Stage::Experts, 0).unwrap()).launches();
    show(&format!("A sample of the experts, for {tokens} tokens"), &launches);
    total(&launches, "nanoseconds_when_full") * run as f64
}

/// The nanoseconds of the parts of a layer that grow in proportion to a chunk's tokens, or to their keys.
struct PrefillRates {
    dense: f64,
    norms_and_router: f64,
    window_attention: f64,
    /// For each key that a token sees beyond a window's.
    further_key: f64,
}

impl PrefillRates {
    fn simulate() -> Self {
        const DENSE_TOKENS: usize = 512;
        const NORM_TOKENS: usize = 2048;
        /// Their tasks give each SM two blocks.
        const ATTENTION_TOKENS: usize = 192;
        const DEPTH: usize = 1024;
        let shape = Shape { intermediate: 64, vocab_size: 64, ..true_shape() };
        let run = |shape: &Shape, depth, tokens, inputs: &[Value], stages: &[Stage]| {
            prefill_stages(shape, depth, tokens, Family::Mxfp4, inputs, stages)
        };
        let dense =
            run(&shape, 0, DENSE_TOKENS, &[Value::Residual, Value::Attended], &[Stage::Qkv, Stage::Project]);
        let norms = run(
            &shape,
            0,
            NORM_TOKENS,
            &[Value::Residual, Value::ExpertOutputs],
            &[Stage::Norm, Stage::Route],
        );
        let [window, full] = [Attention::Window, Attention::Full].map(|kind| {
            let shape = Shape { kv_heads: 8, layers: vec![kind], ..narrow_shape() };
            let launches = run(&shape, DEPTH, ATTENTION_TOKENS, &[Value::Queries], &[Stage::Attend]);
            total(&launches, "nanoseconds_when_full") / ATTENTION_TOKENS as f64
        });
        Self {
            // The first launch is a norm.
            dense: total(&dense[1..], "nanoseconds_when_full") / DENSE_TOKENS as f64,
            norms_and_router: total(&norms, "nanoseconds") / NORM_TOKENS as f64,
            window_attention: window,
            further_key: (full - window) / (DEPTH + ATTENTION_TOKENS / 2 - shape.window) as f64,
        }
    }

    /// Of a layer, as the mean of the two kinds, in a prompt of `tokens`.
    fn attention(&self, tokens: usize) -> f64 {
        let further_keys = tokens / 2 - true_shape().window;
        self.window_attention + self.further_key * further_keys as f64 / 2.0
    }
}

#[test]
fn prefill_is_as_fast_as_the_manual_projects() {
    let rates = PrefillRates::simulate();
    let experts = [512, 2048, CHUNK].map(|tokens| experts_nanoseconds(tokens) / tokens as f64);
    let prompts = [(512, experts[0]), (2048, experts[1]), (CHUNK, experts[2]), (4 * CHUNK, experts[2])];
    let speeds = prompts.map(|(tokens, experts)| {
        let parts = [experts, rates.dense, rates.attention(tokens), rates.norms_and_router];
        println!("{tokens} tokens, ms a layer: {:.2?}", parts.map(|part| part * tokens as f64 / 1e6));
        let thousands = 1e6 / (LAYERS * parts.iter().sum::<f64>());
        format!("{thousands:.1}").replace('.', ",") + "00"
    });
    for row in [
        format!("| Prefill of 512 / 2,048 | {} / {} |", speeds[0], speeds[1]),
        format!("| Prefill of 8,192 / 32,768 | {} / {} |", speeds[2], speeds[3]),
    ] {
        assert!(PERFORMANCE_PAGE.contains(&row), "docs/performance.md lacks: {row}");
    }
}
