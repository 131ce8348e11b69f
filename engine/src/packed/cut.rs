//! Which rows and columns of the checkpoint's tensors a rank's [`Share`] takes.

use std::borrow::Cow;
use std::ops::Range;

use gptoss_kernels::{GQA_GROUP, HEAD_DIM, Shape, Share};

use crate::checkpoint::Role;

const ALL: Range<usize> = 0..usize::MAX;

fn scaled(range: Range<usize>, factor: usize) -> Range<usize> {
    range.start * factor..range.end * factor
}

fn moved(range: &Range<usize>, offset: usize) -> Range<usize> {
    range.start + offset..range.end + offset
}

/// The runs of rows, in order. They count through all tensors of the role.
pub fn rows(share: Share, model: &Shape, role: Role, layer: usize) -> Vec<Range<usize>> {
    let kv_heads = share.kv_heads(model);
    match role {
        Role::Qkv | Role::QkvBias => {
            let keys = scaled(kv_heads.clone(), HEAD_DIM);
            let first_value = model.query_width() + model.kv_width();
            vec![
                scaled(kv_heads, GQA_GROUP * HEAD_DIM),
                moved(&keys, model.query_width()),
                moved(&keys, first_value),
            ]
        }
        Role::Sinks => vec![scaled(kv_heads, GQA_GROUP)],
        Role::GateUpBlocks | Role::GateUpBias => {
            // Gates and ups take turns.
            let own = scaled(share.expert_columns(model, layer), 2);
            (0..model.experts).map(|expert| moved(&own, expert * 2 * model.intermediate)).collect()
        }
        // The ranks' results are summed, so only one may add these. The others keep zeros in their place.
        Role::OutputBias | Role::DownBias if !share.is_first() => Vec::new(),
        Role::LmHead => vec![share.lm_head_rows(model)],
        _ => vec![ALL],
    }
}

/// The columns of a matrix.
pub fn columns(share: Share, model: &Shape, role: Role, layer: usize) -> Range<usize> {
    match role {
        Role::Output => scaled(share.kv_heads(model), GQA_GROUP * HEAD_DIM),
        Role::DownBlocks => share.expert_columns(model, layer),
        _ => 0..model.hidden,
    }
}

/// Keeps `columns` of each row of `width` weights. An item of `rows` holds `item_weights` of them.
pub fn keep_columns<'a, Item: Clone>(
    rows: &'a [Item],
    item_weights: usize,
    width: usize,
    columns: &Range<usize>,
) -> Cow<'a, [Item]> {
    if columns.len() == width {
        return rows.into();
    }
    let items = columns.start / item_weights..columns.end / item_weights;
    let kept: Vec<&[Item]> = rows.chunks_exact(width / item_weights).map(|row| &row[items.clone()]).collect();
    kept.concat().into()
}
