//! A soak for races between overlapping kernels, which may show once in thousands of steps.
//!
//! Two devices decode the same tokens. One replays graphs with dependent launch, and the other runs each kernel
//! after the last. No kernel depends on timing, so every bit must agree. The simulator checks the rules of overlap
//! itself and never overlaps, so it gets only a few small steps.

use gptoss_kernels::cuda::{Config, CudaDevice, Family, GemmOp};
use gptoss_kernels::{
    Attention, Device, Filter, KvDtype, PAGE_TOKENS, Sample, SampleMode, SampleRequest, Shape, Span,
    WeightDtype,
};

use crate::support::{capacity, is_simulated, open};
use crate::synthetic::{Random, narrow_shape, true_shape};

/// The rows of a step, and the split of the QKV and output projections. An H100's tuner chooses the widest.
const CASES: [(usize, usize); 5] = [(1, 4), (1, 8), (8, 4), (32, 4), (32, 8)];
const MAX_ROWS: usize = 32;
const PREFILL_CHUNK: usize = 512;

struct Soak {
    shape: Shape,
    keys: usize,
    /// For each case.
    steps: usize,
}

impl Soak {
    fn for_this_gpu() -> Self {
        let layers = [Attention::Window, Attention::Full].repeat(2);
        if is_simulated() {
            return Self { shape: Shape { layers, experts: 16, ..narrow_shape() }, keys: 300, steps: 3 };
        }
        Self {
            shape: Shape { layers, experts: 32, vocab_size: 8192, ..true_shape() },
            keys: 4000,
            steps: 2000,
        }
    }

    /// Each sequence's pages.
    fn tables(&self) -> Vec<Vec<u32>> {
        let pages = (self.keys + self.steps).div_ceil(PAGE_TOKENS) as u32;
        (0..MAX_ROWS as u32).map(|sequence| (sequence * pages..(sequence + 1) * pages).collect()).collect()
    }

    /// Computes the keys of the first sequence, and copies them to the others.
    fn prefill(&self, device: &mut CudaDevice, tables: &[Vec<u32>]) {
        let text: Vec<u32> = (0..self.keys as u32).map(|index| index * 37 % 64).collect();
        for (index, tokens) in text.chunks(PREFILL_CHUNK).enumerate() {
            let position = index * PREFILL_CHUNK;
            let pages = &tables[0];
            device
                .forward(&[Span { position, tokens, outputs: 0, full_table: pages, window_table: pages }])
                .unwrap();
        }
        for table in &tables[1..] {
            for (&from, &to) in tables[0].iter().zip(table).take(self.keys.div_ceil(PAGE_TOKENS)) {
                device.copy_page(Attention::Full, from, to).unwrap();
                device.copy_page(Attention::Window, from, to).unwrap();
            }
        }
    }
}

/// Every row is scored exactly, and sampled by way of the coarse LM head.
fn requests(rows: usize, step: usize) -> Vec<SampleRequest> {
    let mode = SampleMode::Sample {
        temperature: 1.0,
        filter: Filter::NONE,
        noise: step as u64,
        logit_biases: Vec::new(),
        allowed: None,
    };
    let of_row = |output| {
        [Some(4), None].map(|scores| SampleRequest { output, mode: mode.clone(), top_logprobs: scores })
    };
    (0..rows).flat_map(of_row).collect()
}

#[test]
#[ignore = "needs a CUDA driver"]
fn overlapping_launches_give_the_bits_of_serial_ones_in_every_step() {
    let soak = Soak::for_this_gpu();
    let weights = Random(0).weights(&soak.shape, WeightDtype::Int8);
    let tables = soak.tables();
    let room = capacity(PREFILL_CHUNK, tables.concat().len(), KvDtype::Bf16);
    let overlapping = Config::of(Family::Marlin);
    let serial = Config { graphs: false, dependent_launch: false, ..overlapping };
    let mut devices = [overlapping, serial].map(|config| open(&weights, room, config));
    devices.iter_mut().for_each(|device| soak.prefill(device, &tables));

    let mut random = Random(1);
    for (rows, split) in CASES {
        for device in &mut devices {
            let mut config = device.config();
            for op in [GemmOp::Qkv, GemmOp::Output] {
                config.tile_configs[op as usize].split = split;
            }
            device.configure(config).unwrap();
        }
        for step in 0..soak.steps {
            let tokens: Vec<[u32; 1]> = (0..rows).map(|_| [random.below(64) as u32]).collect();
            let span = |row: usize| {
                let pages = &tables[row];
                Span {
                    position: soak.keys + step,
                    tokens: &tokens[row],
                    outputs: 1,
                    full_table: pages,
                    window_table: pages,
                }
            };
            let batch: Vec<_> = (0..rows).map(span).collect();
            let [found, expected] = devices.each_mut().map(|device| {
                device.forward(&batch).unwrap();
                device.sample(&requests(rows, step)).unwrap();
                device.collect().unwrap().into_iter().map(Result::unwrap).collect::<Vec<Sample>>()
            });
            assert_eq!(found, expected, "a race in step {step} of {rows} rows, split {split}");
        }
        println!(
            "{rows} rows, split {split}: {} steps from {} keys on gave the same bits",
            soak.steps, soak.keys
        );
    }
}
