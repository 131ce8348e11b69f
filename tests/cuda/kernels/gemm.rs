//! Norms, GEMMs and routing at 120b's widths, against the CPU.

use gptoss_kernels::cuda::oracle::{self, rounded_to_bf16, rounded_to_mxfp8};
use gptoss_kernels::cuda::{Config, Family, Probe, Stage, TileConfig, Value};
use gptoss_kernels::layout::{Published, TILE_ROWS, pack};
use gptoss_kernels::number::{BLOCK, E2M1, from_e8m0};
use gptoss_kernels::{Bytes, HEAD_DIM, KvDtype, Matrix, PAGE_TOKENS, Shape, WeightDtype, Weights};

use crate::support::{BF16_RESULT, F32_RESULT, assert_close, capacity, families, gpu, one_span, open};
use crate::synthetic::{Random, narrow_shape, true_shape};

const NEVER: usize = usize::MAX;

fn config(family: Family, split: usize, tiled_from: usize) -> Config {
    Config { tile_configs: [TileConfig { split, tiled_from }; 4], ..Config::of(family) }
}

/// Each GEMM kernel for the experts.
fn expert_configs() -> Vec<Config> {
    families()
        .into_iter()
        .map(|family| config(family, 4, NEVER))
        .chain([config(Family::Marlin, 1, 0)])
        .collect()
}

fn title(config: Config) -> String {
    let TileConfig { split, tiled_from } = config.tile_configs[0];
    match (config.decode, tiled_from) {
        (Family::Marlin, 0) => "marlin tiled".into(),
        (Family::Marlin, _) => format!("marlin streaming in {split}"),
        (family, _) => family.name().into(),
    }
}

/// Every other row has a value of 50,000.
fn with_outliers(random: &mut Random, rows: usize, width: usize) -> Vec<f32> {
    let mut values = random.values(rows * width, 2.0);
    (1..rows).step_by(2).for_each(|row| values[row * width + random.below(width)] = 50_000.0);
    values
}

fn check_qkv(probe: &mut Probe<'_>, weights: &Weights, position: usize, residual: &[f32], title: &str) {
    let shape = &weights.shape;
    let layer = &weights.layers[0];
    probe.write(Value::Residual, residual).unwrap();
    probe.run(Stage::Qkv, 0).unwrap();
    let normed = probe.read(Value::Normed).unwrap();
    assert_close(
        &format!("{title}, norm"),
        &normed,
        &rounded_to_bf16(&oracle::normed(shape, residual, &layer.attention_norm)),
        shape.hidden,
        BF16_RESULT,
    );
    let queries = probe.read(Value::Queries).unwrap();
    let page = probe.read_page(0, (position / PAGE_TOKENS) as u32).unwrap();
    let mut found = Vec::new();
    let mut expected = Vec::new();
    for (row, sums) in oracle::linear(&layer.qkv, 0, 1, &normed).chunks(shape.qkv_width()).enumerate() {
        let (turned, values) = sums.split_at(shape.query_width() + shape.kv_width());
        expected.extend(
            turned.as_chunks().0.iter().flat_map(|head| oracle::rotated(shape, head, position + row)),
        );
        expected.extend(values);
        found.extend(
            queries[row * shape.query_width()..][..shape.query_width()].iter().map(|query| query * 8.0),
        );
        for index in (0..2).flat_map(|half| (0..shape.kv_heads).map(move |head| 2 * head + half)) {
            found
                .extend(&page[(index * PAGE_TOKENS + position % PAGE_TOKENS + row) * HEAD_DIM..][..HEAD_DIM]);
        }
    }
    assert_close(&format!("{title}, QKV"), &found, &expected, shape.qkv_width(), BF16_RESULT);
}

fn check_dense(dtype: WeightDtype) {
    let shape = Shape { intermediate: 64, experts: 4, vocab_size: 333, ..true_shape() };
    let mut random = Random(1);
    let position = 131_010;
    let weights = Random(0).weights(&shape, dtype);
    let mut device = open(&weights, capacity(32, 2048, KvDtype::Bf16), Config::of(Family::Plain));
    for (config, rows) in [
        (config(Family::Plain, 1, NEVER), 2),
        (config(Family::Marlin, 4, NEVER), 11),
        (config(Family::Marlin, 2, NEVER), 1),
        (config(Family::Marlin, 8, NEVER), 3),
        (config(Family::Marlin, 1, 0), 19),
    ] {
        let title = format!("{}, {}, {rows} rows", dtype.name(), title(config));
        device.configure(config).unwrap();
        let mut probe = device.probe(&one_span(position, rows), config.decode).unwrap();
        let residual = with_outliers(&mut random, rows, shape.hidden);
        check_qkv(&mut probe, &weights, position, &residual, &title);

        let attended = rounded_to_bf16(&with_outliers(&mut random, rows, shape.query_width()));
        probe.write(Value::Attended, &attended).unwrap();
        probe.run(Stage::Project, 0).unwrap();
        let added: Vec<f32> = probe
            .read(Value::Residual)
            .unwrap()
            .iter()
            .zip(&residual)
            .map(|(after, before)| after - before)
            .collect();
        let expected = oracle::linear(&weights.layers[0].output, 0, 1, &attended);
        assert_close(&format!("{title}, projection"), &added, &expected, shape.hidden, F32_RESULT);

        let normed = rounded_to_bf16(&residual);
        probe.write(Value::Normed, &normed).unwrap();
        let coarse = weights.lm_head.coarse.as_ref().map(|coarse| (Stage::CoarseLmHead, coarse));
        for (stage, matrix) in [(Stage::LmHead, &weights.lm_head.exact)].into_iter().chain(coarse) {
            probe.run(stage, 0).unwrap();
            let found = probe.read(Value::Logits).unwrap();
            let expected = oracle::gemm(matrix, 0..shape.vocab_size, &normed);
            assert_close(&format!("{title}, {stage:?}"), &found, &expected, shape.vocab_size, F32_RESULT);
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn dense_int8_gemms_match_the_cpu() {
    check_dense(WeightDtype::Int8);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn dense_int6_gemms_with_int8_keys_and_values_match_the_cpu() {
    check_dense(WeightDtype::Int6);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn dense_bf16_gemms_match_the_cpu() {
    check_dense(WeightDtype::Bf16);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn dense_mxfp4_gemms_match_the_cpu() {
    check_dense(WeightDtype::Mxfp4);
}

/// A one-hot input picks single weights, so every kernel must give each published value to the last bit.
#[test]
#[ignore = "needs a CUDA driver"]
fn every_mxfp4_scale_is_exact_in_narrow_and_wide_tiles_side_by_side() {
    const COLUMNS: usize = 192;
    // The least and the greatest scale of each tile. The short loop takes bases from 64 to 127.
    let mut spans =
        vec![(1, 254), (115, 131), (64, 79), (63, 78), (127, 142), (1, 17), (128, 143), (238, 254)];
    spans.extend((0..=239).step_by(15).chain([239]).map(|least| (least, least + 15)));
    let rows = spans.len() * TILE_ROWS;
    let mut random = Random(4);
    let mut scales = Vec::new();
    for (least, greatest) in spans.into_iter().flat_map(|span| [span; TILE_ROWS]) {
        let mut row = [0; COLUMNS / BLOCK].map(|_| (least + random.below(greatest + 1 - least)) as u8);
        row[random.below(3)] = least as u8;
        row[3 + random.below(3)] = greatest as u8;
        scales.extend(row);
    }
    // Under the two greatest scales only the codes up to 1.5 are finite.
    let pair =
        |index: usize| random.below(256) as u8 & if scales[2 * index / BLOCK] > 252 { 0xbb } else { 0xff };
    let blocks: Vec<u8> = (0..rows * COLUMNS / 2).map(pair).collect();
    let weight =
        |at: usize| E2M1[usize::from(blocks[at / 2] >> (at % 2 * 4) & 15)] * from_e8m0(scales[at / BLOCK]);

    let dtype = WeightDtype::Mxfp4;
    let mut strips = vec![0; dtype.matrix_bytes(rows, COLUMNS)];
    pack(Published::Mxfp4 { blocks: &blocks, scales: &scales }, 0..rows, COLUMNS, dtype, &mut strips)
        .unwrap();
    let mut weights = random.weights(&Shape { hidden: COLUMNS, vocab_size: rows, ..narrow_shape() }, dtype);
    weights.lm_head.exact = Matrix::new(dtype, rows, COLUMNS, Bytes::new(strips));
    weights.lm_head.coarse = None;
    let mut device = open(&weights, capacity(64, 1, KvDtype::Bf16), Config::of(Family::Plain));
    for (config, tokens) in [
        (config(Family::Plain, 1, NEVER), 64),
        (config(Family::Marlin, 1, NEVER), 8),
        (config(Family::Marlin, 4, NEVER), 64),
        (config(Family::Marlin, 8, NEVER), 24),
        (config(Family::Marlin, 1, 0), 64),
    ] {
        device.configure(config).unwrap();
        let mut probe = device.probe(&one_span(0, tokens), config.decode).unwrap();
        for first in (0..COLUMNS).step_by(tokens) {
            let columns = || first..first + tokens;
            let one_hot = |hot| (0..COLUMNS).map(move |column| f32::from(column == hot));
            probe.write(Value::Normed, &Vec::from_iter(columns().flat_map(one_hot))).unwrap();
            probe.run(Stage::LmHead, 0).unwrap();
            for (column, found) in columns().zip(probe.read(Value::Logits).unwrap().chunks(rows)) {
                let wrong = (0..rows).find(|row| found[*row] != weight(row * COLUMNS + column));
                assert_eq!(wrong, None, "{}: a row of column {column}", title(config));
            }
        }
    }
}

/// Runs the experts that `routes` gives each row, best first, and then the norm that sums them.
fn check_experts(weights: &Weights, config: Config, routes: &[Vec<usize>]) {
    let shape = &weights.shape;
    let layer = &weights.layers[0];
    let rows = routes.len();
    let mut device = open(weights, capacity(rows, rows.div_ceil(PAGE_TOKENS), KvDtype::Bf16), config);
    let mut probe = device.probe(&one_span(0, rows), config.decode).unwrap();
    let residual = with_outliers(&mut Random(2), rows, shape.hidden);
    let mut logits = vec![-9.0; rows * shape.experts];
    for (row, experts) in routes.iter().enumerate() {
        (0..).zip(experts).for_each(|(rank, expert)| logits[row * shape.experts + expert] = -(rank as f32));
    }
    probe.write(Value::Residual, &residual).unwrap();
    probe.write(Value::RouterLogits, &logits).unwrap();
    probe.time(&[(Stage::RouteAsGiven, 0), (Stage::Experts, 0)]).unwrap();

    let normed = oracle::normed(shape, &residual, &layer.experts_norm);
    let round = if config.decode == Family::Mxfp4 { rounded_to_mxfp8 } else { rounded_to_bf16 };
    let total: f32 = (0..shape.experts_per_token).map(|rank| (-(rank as f32)).exp()).sum();
    let assigned = routes.concat();
    let mut expected = vec![Vec::new(); rows * shape.experts_per_token];
    for expert in (0..shape.experts).filter(|expert| assigned.contains(expert)) {
        let own = || (0..assigned.len()).filter(|&index| assigned[index] == expert);
        let inputs: Vec<_> = own()
            .map(|index| &normed[index / shape.experts_per_token * shape.hidden..][..shape.hidden])
            .collect();
        for (index, output) in
            own().zip(oracle::expert(shape, layer, expert, &inputs.concat(), round).chunks(shape.hidden))
        {
            let weight = (-((index % shape.experts_per_token) as f32)).exp() / total;
            expected[index] = output.iter().map(|value| value * weight).collect();
        }
    }
    let outputs = probe.read(Value::ExpertOutputs).unwrap();
    assert_close(
        &format!("{}, {rows} rows", title(config)),
        &outputs,
        &expected.concat(),
        shape.hidden,
        BF16_RESULT,
    );

    let mut summed = residual;
    for (index, output) in outputs.chunks(shape.hidden).enumerate() {
        summed[index / shape.experts_per_token * shape.hidden..]
            .iter_mut()
            .zip(output)
            .for_each(|(sum, term)| *sum += term);
    }
    probe.run(Stage::Norm, 0).unwrap();
    assert_eq!(probe.read(Value::Residual).unwrap(), summed);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn experts_match_the_cpu() {
    let weights = Random(0).weights(
        &Shape { hidden: 2880, intermediate: 2880, experts_per_token: 2, ..narrow_shape() },
        WeightDtype::Int8,
    );
    for config in expert_configs() {
        let rows = if config.decode == Family::Plain { 2 } else { 11 };
        check_experts(
            &weights,
            config,
            &(0..rows).map(|row| if row % 3 == 0 { vec![3, 1] } else { vec![1, 3] }).collect::<Vec<_>>(),
        );
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn empty_light_and_overloaded_experts_match_the_cpu() {
    let weights = Random(0).weights(
        &Shape { hidden: 320, intermediate: 448, experts: 128, ..narrow_shape() },
        WeightDtype::Int8,
    );
    // Loads of 259, of 128 and 131, of 16 to 18, and of 1 and 2.
    let route = |row: usize| {
        vec![127, usize::from(row >= 128), 40 + row % 15, if row < 9 { 64 + row % 7 } else { 33 }]
    };
    for config in expert_configs() {
        check_experts(&weights, config, &(0..259).map(route).collect::<Vec<_>>());
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn scales_at_either_end_of_their_range_are_exact() {
    let shape = Shape { hidden: 2880, experts_per_token: 1, ..narrow_shape() };
    // Scale bytes of 1 to 3 and of 233 to 235. The activations make up for the first GEMM's.
    for (gate_up, down) in [(-117, 115), (115, -100)] {
        let mut random = Random(0);
        let mut weights = random.weights(&shape, WeightDtype::Int8);
        let layer = &mut weights.layers[0];
        layer.gate_up.matrix = random.whole_matrix(WeightDtype::Mxfp4, 4 * 128, 2880, gate_up);
        let matrix = random.whole_matrix(WeightDtype::Mxfp4, 4 * 2880, 64, down);
        layer.down = random.biased(matrix, 0.0);
        layer.experts_norm.iter_mut().for_each(|weight| *weight *= 2f32.powi(-gate_up));
        expert_configs()
            .into_iter()
            .for_each(|config| check_experts(&weights, config, &[vec![2], vec![0], vec![2]]));
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn weights_past_4_gib_are_found() {
    let mut random = Random(0);
    let shape = Shape { hidden: 2880, experts: 128, experts_per_token: 1, ..narrow_shape() };
    let mut weights = random.weights(&shape, WeightDtype::Int8);
    let inner = 11_136;
    weights.shape.intermediate = inner;
    let mut last_expert = |rows: usize, columns| {
        let matrix = random.matrix(
            WeightDtype::Mxfp4,
            128 * rows,
            columns,
            std::slice::from_ref(&(127 * rows..128 * rows)),
            0,
        );
        random.biased(matrix, 0.5)
    };
    (weights.layers[0].gate_up, weights.layers[0].down) =
        (last_expert(2 * inner, 2880), last_expert(2880, inner));
    assert!(WeightDtype::Mxfp4.matrix_bytes(127 * 2 * inner, 2880) > 1 << 32 && gpu().memory > 7 << 30);
    expert_configs().into_iter().for_each(|config| check_experts(&weights, config, &[vec![127]]));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_router_takes_the_best_four_with_ties_to_the_lowest_and_survives_nan() {
    let shape = Shape { hidden: 2880, experts: 128, ..narrow_shape() };
    let weights = Random(0).weights(&shape, WeightDtype::Int8);
    let mut device = open(&weights, capacity(70, 2, KvDtype::Bf16), Config::of(Family::Plain));
    for (family, rows) in
        [(Family::Marlin, 1), (Family::Marlin, 11), (Family::Marlin, 70), (Family::Plain, 3)]
    {
        let mut probe = device.probe(&one_span(0, rows), family).unwrap();
        let residual = with_outliers(&mut Random(3), rows, shape.hidden);
        probe.write(Value::Residual, &residual).unwrap();
        probe.run(Stage::Route, 0).unwrap();
        let normed = oracle::normed(&shape, &residual, &weights.layers[0].experts_norm);
        let logits = probe.read(Value::RouterLogits).unwrap();
        let expected = oracle::linear(&weights.layers[0].router, 0, 1, &normed);
        assert_close(
            &format!("router, {family:?}, {rows} rows"),
            &logits,
            &expected,
            shape.experts,
            F32_RESULT,
        );
        let mut top_experts = Vec::new();
        let mut shares = Vec::new();
        for logits in logits.chunks(shape.experts) {
            let mut order: Vec<usize> = (0..shape.experts).collect();
            order.sort_by(|&left, &right| logits[right].total_cmp(&logits[left]));
            let total: f32 = order[..4].iter().map(|&expert| logits[expert].exp()).sum();
            top_experts.extend(order[..4].iter().map(|&expert| expert as f32));
            shares.extend(order[..4].iter().map(|&expert| logits[expert].exp() / total));
        }
        assert_eq!(probe.read(Value::TopExperts).unwrap(), top_experts);
        assert_close("shares", &probe.read(Value::RoutingWeights).unwrap(), &shares, 4, 1e-5);
    }
    let mut probe = device.probe(&one_span(0, 2), Family::Marlin).unwrap();
    probe.write(Value::RouterLogits, &[[0.0; 128], [f32::NAN; 128]].concat()).unwrap();
    probe.run(Stage::RouteAsGiven, 0).unwrap();
    assert_eq!(probe.read(Value::TopExperts).unwrap(), [0.0, 1.0, 2.0, 3.0].repeat(2));
    assert!(probe.read(Value::RoutingWeights).unwrap()[4].is_nan());
}
