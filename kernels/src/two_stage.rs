//! Sampling in two stages, on any device: a coarse LM head of 2.5 bits gives every logit roughly, and the exact one
//! rescores the few tokens that may win.
//!
//! 1. The best few tiles by coarse score are *probed*, which is to say rescored. That measures this very sample's
//!    error, and their best exact score is the *bar*.
//! 2. Every tile is rescored in which some token would reach the bar, were its coarse logit too low by `MAX_ERROR`
//!    deviations. There is no limit to their number, so a worse coarse LM head costs bytes and not accuracy.
//! 3. The best exact score wins.
//!
//! A filter's cutoff depends on all the logits, so it can only be bracketed. If the winner may lie on either side of it,
//! the whole exact LM head decides.

use half::slice::HalfFloatSliceExt;

use crate::layout::{ROW_MULTIPLE, TILE_ROWS};
use crate::{LmHead, WeightDtype};

/// How many tiles are probed. A CPU takes tiles in pairs, and probes this many pairs.
pub const PROBED_TILES: usize = 16;
/// How far one coarse logit may be from the exact one, in deviations of that error.
pub const MAX_ERROR: f32 = 4.25;
/// How far all coarse logits are moved at once, down and then up, to bracket a filter's cutoff. Errors average out in
/// top_p's sum of probabilities, but a single one can change a rank for top_k.
pub const TOP_K_ERROR: f32 = 2.0;
pub const TOP_P_ERROR: f32 = 1.0;

/// The mean of an LM head's rows, which the coarse copy leaves out.
///
/// Trained rows have much in common: on `demo`, half of their squared length. That part adds the same to every logit,
/// so the probes measure it, and the coarse copy's few bits go to what tells tokens apart.
pub struct MeanRow(Vec<f32>);

impl MeanRow {
    /// So many rows give the mean well enough.
    const SAMPLED_ROWS: usize = 512;

    /// Which of an LM head's `rows` to give to `of`.
    pub fn sampled_rows(rows: usize) -> impl Iterator<Item = usize> {
        (0..rows).step_by(rows.div_ceil(Self::SAMPLED_ROWS))
    }

    /// A value that is not finite is passed over, so that it spoils only its own row.
    pub fn of(rows: &[Vec<f32>]) -> Self {
        let mut means = vec![0.0; rows[0].len()];
        for row in rows {
            for (mean, value) in means.iter_mut().zip(row) {
                *mean += if value.is_finite() { value / rows.len() as f32 } else { 0.0 };
            }
        }
        Self(means)
    }

    /// Centres whole rows.
    pub fn subtract_from(&self, rows: &mut [f32]) {
        for row in rows.chunks_exact_mut(self.0.len()) {
            row.iter_mut().zip(&self.0).for_each(|(value, mean)| *value -= mean);
        }
    }
}

/// A number for each row of the coarse LM head, padding included, to which the error of its logit is proportional: the
/// length of the vector of its scales. It is empty if there is no coarse LM head.
pub(crate) fn row_sizes(lm_head: &LmHead) -> Vec<f32> {
    let Some(coarse) = &lm_head.coarse else { return Vec::new() };
    let dtype = coarse.dtype();
    assert_eq!([dtype, lm_head.exact.dtype()], [WeightDtype::Int2, WeightDtype::Int8]);
    let mut sizes = Vec::with_capacity(coarse.rows().next_multiple_of(ROW_MULTIPLE));
    for tile in coarse.bytes().chunks_exact(dtype.tile_bytes(coarse.columns())) {
        let mut squares = [0.0f32; TILE_ROWS];
        for slab in tile.chunks_exact(dtype.slab_bytes()) {
            let halves = slab[dtype.scales_at(0)..].as_chunks().0;
            let halves: [half::f16; 2 * TILE_ROWS] =
                std::array::from_fn(|index| half::f16::from_le_bytes(halves[index]));
            let mut scales = [0.0; 2 * TILE_ROWS];
            halves.convert_to_f32_slice(&mut scales);
            for (row, square) in squares.iter_mut().enumerate() {
                *square += scales[row].powi(2) + scales[TILE_ROWS + row].powi(2);
            }
        }
        sizes.extend(squares.map(f32::sqrt));
    }
    sizes
}
