//! The kernel-ready files of a group's ranks hold, between them, just the weights of the whole model.

use std::ops::Range;
use std::path::Path;

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::packed;
use gptoss_kernels::number::bf16_values;
use gptoss_kernels::{GQA_GROUP, HEAD_DIM, Linear, Matrix, Share, WeightDtype, Weights};
use gptoss_tests::stand_in::Tiny;
use gptoss_tests::stand_in::exports::write_adapter;

fn rows(matrix: &Matrix, rows: impl Iterator<Item = usize>, columns: Range<usize>) -> Vec<f32> {
    let mut values = vec![0.0; matrix.columns()];
    rows.flat_map(|row| {
        matrix.read_row(row, &mut values);
        values[columns.clone()].to_vec()
    })
    .collect()
}

fn all_of(matrix: &Matrix) -> Vec<f32> {
    rows(matrix, 0..matrix.rows(), 0..matrix.columns())
}

fn bias(linear: &Linear) -> Vec<f32> {
    bf16_values(&linear.bias).collect()
}

fn times(range: &Range<usize>, factor: usize, offset: usize) -> Range<usize> {
    offset + range.start * factor..offset + range.end * factor
}

/// A rank has some rows of `whole`, with their biases.
fn assert_has_rows(own: &Linear, whole: &Linear, wanted: Vec<usize>) {
    assert_eq!(all_of(&own.matrix), rows(&whole.matrix, wanted.iter().copied(), 0..whole.matrix.columns()));
    let whole_bias = bias(whole);
    assert!(bias(own).into_iter().eq(wanted.into_iter().map(|row| whole_bias[row])));
}

/// A rank has some columns of `whole`, and only the first has the biases.
fn assert_has_columns(own: &Linear, whole: &Linear, columns: Range<usize>, share: Share) {
    assert_eq!(all_of(&own.matrix), rows(&whole.matrix, 0..whole.matrix.rows(), columns));
    assert_eq!(bias(own), if share.is_first() { bias(whole) } else { vec![0.0; whole.matrix.rows()] });
}

fn assert_is_share(own: &Weights, whole: &Weights, share: Share) {
    let model = &whole.shape;
    let heads = share.kv_heads(model);
    let queries = times(&heads, GQA_GROUP * HEAD_DIM, 0);
    for (index, (own, whole)) in own.layers.iter().zip(&whole.layers).enumerate() {
        let keys = times(&heads, HEAD_DIM, model.query_width());
        let values = times(&heads, HEAD_DIM, model.query_width() + model.kv_width());
        assert_has_rows(&own.qkv, &whole.qkv, queries.clone().chain(keys).chain(values).collect());
        assert_eq!(own.sinks, whole.sinks[times(&heads, GQA_GROUP, 0)]);
        assert_has_columns(&own.output, &whole.output, queries.clone(), share);

        assert_has_rows(&own.router, &whole.router, (0..model.experts).collect());
        let columns = share.expert_columns(model, index);
        let of_experts =
            (0..model.experts).flat_map(|expert| times(&columns, 2, 2 * expert * model.intermediate));
        assert_has_rows(&own.gate_up, &whole.gate_up, of_experts.collect());
        assert_has_columns(&own.down, &whole.down, columns, share);
        assert_eq!([&own.attention_norm, &own.experts_norm], [&whole.attention_norm, &whole.experts_norm]);
    }
    let heads_of =
        |weights: &Weights| [weights.lm_head.exact.clone()].into_iter().chain(weights.lm_head.coarse.clone());
    for (own, whole) in heads_of(own).zip(heads_of(whole)) {
        assert_eq!(all_of(&own), rows(&whole, share.lm_head_rows(model), 0..model.hidden));
    }
    assert_eq!((&own.embedding[..], &own.lm_head.norm), (&whole.embedding[..], &whole.lm_head.norm));
}

fn assert_splits(checkpoint: &Checkpoint, cache: &Path, dense: WeightDtype, ranks: usize) {
    let pack = |share| packed::open(checkpoint, dense, share, cache, &Default::default()).unwrap().weights;
    let whole = pack(Share::WHOLE);
    Share::all(ranks).for_each(|share| assert_is_share(&pack(share), &whole, share));
}

#[test]
fn each_rank_packs_its_own_part_of_the_whole_in_every_dtype_and_naming() {
    for (tiny, dense, ranks) in [
        (Tiny::Uneven, WeightDtype::Int8, 4),
        (Tiny::Uneven, WeightDtype::Int6, 3),
        (Tiny::Original, WeightDtype::Int6, 2),
        (Tiny::Basic, WeightDtype::Mxfp4, 2),
        (Tiny::Basic, WeightDtype::Bf16, 2),
    ] {
        let folder = tiny.temporary();
        assert_splits(&Checkpoint::open(folder.path()).unwrap(), &folder.path().join("cache"), dense, ranks);
    }
}

#[test]
fn an_adapter_is_merged_into_each_share() {
    let folder = Tiny::Basic.temporary();
    let adapter = folder.path().join("adapter");
    let modules =
        [("model.layers.0.self_attn.v_proj", [128, 128]), ("model.layers.1.self_attn.o_proj", [128, 1024])];
    write_adapter(&adapter, "basic", &modules, 0.1);
    let checkpoint = Checkpoint::open(folder.path()).unwrap().with_adapter(&adapter).unwrap();
    assert_splits(&checkpoint, &folder.path().join("cache"), WeightDtype::Int8, 2);
}
