//! What the two kernel-ready files hold, and where.

use std::collections::HashMap;
use std::ops::Range;

use gptoss_kernels::layout::balance::column_scales;
use gptoss_kernels::number::bf16_values;
use gptoss_kernels::{
    Bytes, GQA_GROUP, Layer, Linear, LmHead, Matrix, MatrixLayout, Shape, Share, WeightDtype, Weights,
};

use super::convert::WINDOW_BYTES;
use crate::checkpoint::Role;

/// Sections start on a boundary that suits any load or copy of any device.
const ALIGNMENT: usize = 256;
/// What the name of every file of experts starts with.
pub const EXPERTS: &str = "experts";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// This many BF16 values, in the published order.
    Plain(usize),
    Tiled(MatrixLayout),
    /// For a norm, this many bytes: the powers of two by which the columns of the matrix after it have grown.
    Exponents(usize),
}

#[derive(Clone, Debug)]
pub struct Section {
    pub role: Role,
    pub layer: usize,
    pub layout: Layout,
    pub range: Range<usize>,
}

impl Section {
    pub(super) fn holds_the_same(&self, other: &Self) -> bool {
        (self.role, self.layer, self.layout) == (other.role, other.layer, other.layout)
    }
}

#[derive(Clone, Debug)]
pub struct Contents {
    pub file_name: String,
    pub share: Share,
    pub sections: Vec<Section>,
}

impl Contents {
    /// The experts have a file of their own, so that a change of `model.dense` does not write them again.
    pub fn of(model: &Shape, dense: WeightDtype, share: Share) -> [Self; 2] {
        use Layout::{Exponents, Plain};
        let tiled = |dtype, rows, columns| Layout::Tiled(MatrixLayout::uniform(dtype, rows, columns));
        let shape = &share.shape(model);
        let hidden = shape.hidden;
        let experts = shape.experts;
        let mut expert_file = Self::empty(EXPERTS, share);
        let mut dense_file = Self::empty(&format!("dense-{}", dense.name()), share);
        for layer in 0..shape.layers.len() {
            let inner = share.expert_columns(model, layer).len();
            expert_file.extend(
                layer,
                [
                    (Role::GateUpBlocks, tiled(WeightDtype::Mxfp4, experts * 2 * inner, hidden)),
                    (Role::GateUpBias, Plain(experts * 2 * inner)),
                    (Role::DownBlocks, tiled(WeightDtype::Mxfp4, experts * hidden, inner)),
                    (Role::DownBias, Plain(experts * hidden)),
                ],
            );
            dense_file.extend(
                layer,
                [
                    (Role::AttentionNorm, Plain(hidden)),
                    (Role::AttentionNorm, Exponents(hidden)),
                    (Role::Qkv, Layout::Tiled(MatrixLayout::of_qkv(shape, dense))),
                    (Role::QkvBias, Plain(shape.qkv_width())),
                    (Role::Sinks, Plain(shape.kv_heads * GQA_GROUP)),
                    (Role::Output, tiled(dense, hidden, shape.query_width())),
                    (Role::OutputBias, Plain(hidden)),
                    (Role::ExpertsNorm, Plain(hidden)),
                    (Role::Router, tiled(WeightDtype::Bf16, experts, hidden)),
                    (Role::RouterBias, Plain(experts)),
                ],
            );
        }
        let lm_heads = WeightDtype::of_lm_head(dense);
        dense_file
            .extend(0, lm_heads.iter().map(|&dtype| (Role::LmHead, tiled(dtype, shape.vocab_size, hidden))));
        dense_file.extend(
            0,
            [
                (Role::FinalNorm, Plain(hidden)),
                (Role::FinalNorm, Exponents(hidden)),
                (Role::Embedding, Plain(model.vocab_size * hidden)),
            ],
        );
        [expert_file, dense_file]
    }

    fn empty(name: &str, share: Share) -> Self {
        let Share { rank, ranks } = share;
        let file_name =
            if share == Share::WHOLE { name.to_owned() } else { format!("{name}-rank-{rank}-of-{ranks}") };
        Self { file_name, share, sections: Vec::new() }
    }

    pub(super) fn extend(&mut self, layer: usize, sections: impl IntoIterator<Item = (Role, Layout)>) {
        for (role, layout) in sections {
            let bytes = match layout {
                Layout::Plain(values) => 2 * values,
                Layout::Exponents(columns) => columns,
                Layout::Tiled(matrix) => matrix.bytes(),
            };
            self.sections.push(Section { role, layer, layout, range: self.bytes()..self.bytes() + bytes });
        }
    }

    pub fn bytes(&self) -> usize {
        self.sections.last().map_or(0, |section| section.range.end.next_multiple_of(ALIGNMENT))
    }

    /// The number of windows in which the file is written.
    pub(super) fn windows(&self) -> usize {
        self.bytes().div_ceil(WINDOW_BYTES)
    }

    /// The bytes before the embedding, of which a model only ever reads the rows that it meets.
    pub fn bytes_before_embedding(&self) -> usize {
        let embedding = self.sections.iter().find(|section| section.role == Role::Embedding);
        embedding.map_or(self.bytes(), |section| section.range.start)
    }
}

/// Views the bytes of every section as a model.
pub fn view(shape: &Shape, sections: impl IntoIterator<Item = (Section, Bytes)>) -> Weights {
    let mut found: HashMap<(Role, usize), Vec<(Layout, Bytes)>> = HashMap::new();
    for (section, bytes) in sections {
        found.entry((section.role, section.layer)).or_default().push((section.layout, bytes));
    }
    let matrix = |(layout, bytes): &(Layout, Bytes)| match *layout {
        Layout::Tiled(matrix) => Matrix::with_layout(matrix, bytes.clone()),
        _ => unreachable!("only tiled sections are viewed as matrices"),
    };
    let plain = |role, layer| found[&(role, layer)][0].1.clone();
    let floats = |role, layer| bf16_values(&plain(role, layer)).collect();
    let balanced_norm = |role, layer| {
        let scales = column_scales(&found[&(role, layer)][1].1);
        bf16_values(&plain(role, layer)).zip(scales).map(|(weight, scale)| weight / scale).collect()
    };
    let linear =
        |role, bias, layer| Linear { matrix: matrix(&found[&(role, layer)][0]), bias: plain(bias, layer) };
    let layer = |layer| Layer {
        attention_norm: balanced_norm(Role::AttentionNorm, layer),
        qkv: linear(Role::Qkv, Role::QkvBias, layer),
        sinks: floats(Role::Sinks, layer),
        output: linear(Role::Output, Role::OutputBias, layer),
        experts_norm: floats(Role::ExpertsNorm, layer),
        router: linear(Role::Router, Role::RouterBias, layer),
        gate_up: linear(Role::GateUpBlocks, Role::GateUpBias, layer),
        down: linear(Role::DownBlocks, Role::DownBias, layer),
    };
    let lm_heads = &found[&(Role::LmHead, 0)];
    Weights {
        shape: shape.clone(),
        embedding: plain(Role::Embedding, 0),
        layers: (0..shape.layers.len()).map(layer).collect(),
        lm_head: LmHead {
            norm: balanced_norm(Role::FinalNorm, 0),
            exact: matrix(&lm_heads[0]),
            coarse: lm_heads.get(1).map(matrix),
        },
    }
}
