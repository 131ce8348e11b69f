//! Scales the small columns of a matrix up before it is rounded, for a matrix that follows a norm.
//!
//! An outlying channel is mostly read by small weights. In a block with ordinary ones they get few codes, and the
//! outlier multiplies their error. A column that grows by a power of two, while the norm's weight for it shrinks by the
//! same, gives the same product exactly. Its weights then get more codes, and the outlier is smaller among the
//! activations too. No column is scaled down, which measured four times the KL divergence on a trained model.

/// A column grows by at most two to this power.
const MAX_EXPONENT: f32 = 8.0;
/// A channel that the norm's weight still leaves too large grows past the other columns, by this power of its excess.
/// Growing coarsens the rest of its block, and that outweighs the gain soon after.
const SHARE_OF_EXCESS: f32 = 1.0 / 3.0;

/// The sums of squares of the columns of some rows.
#[derive(Clone)]
pub struct ColumnSquares(Vec<f64>);

impl ColumnSquares {
    pub fn new(columns: usize) -> Self {
        Self(vec![0.0; columns])
    }

    /// Adds whole rows.
    pub fn add(&mut self, rows: &[f32]) {
        for row in rows.chunks_exact(self.0.len()) {
            for (sum, value) in self.0.iter_mut().zip(row) {
                *sum += f64::from(value * value);
            }
        }
    }

    fn relative_sizes(&self) -> Vec<f32> {
        relative_to_median(self.0.iter().map(|sum| sum.sqrt() as f32).collect())
    }
}

fn relative_to_median(values: Vec<f32>) -> Vec<f32> {
    let mut sorted = values.clone();
    sorted.sort_by(f32::total_cmp);
    let median = sorted[(sorted.len() - 1) / 2];
    values.iter().map(|value| value / median).collect()
}

/// For each column, the power of two by which it grows. `projections` are the parts of the matrix, such as Q, K and V.
/// A column counts as small only if it is so in all of them.
pub fn column_exponents(projections: &[ColumnSquares], norm: &[f32]) -> Vec<u8> {
    let mut sizes = vec![0f32; norm.len()];
    for projection in projections {
        for (largest, size) in sizes.iter_mut().zip(projection.relative_sizes()) {
            *largest = largest.max(size);
        }
    }
    let gains = relative_to_median(norm.iter().map(|weight| weight.abs()).collect());
    let exponent = |(size, gain): (f32, f32)| {
        let excess = (gain * size).log2().max(0.0);
        // A matrix of zeros gives NaN, which the cast turns into zero.
        (SHARE_OF_EXCESS * excess - size.log2()).round().clamp(0.0, MAX_EXPONENT) as u8
    };
    relative_to_median(sizes).into_iter().zip(gains).map(exponent).collect()
}

pub fn column_scales(exponents: &[u8]) -> Vec<f32> {
    exponents.iter().map(|&exponent| f32::from(exponent).exp2()).collect()
}

/// Multiplies each column of some whole rows by its scale.
pub fn scale_columns(rows: &mut [f32], scales: &[f32]) {
    for row in rows.chunks_exact_mut(scales.len()) {
        row.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn squares(row: [f32; 9]) -> ColumnSquares {
        let mut squares = ColumnSquares::new(row.len());
        squares.add(&row);
        squares
    }

    #[test]
    fn only_columns_that_are_small_in_every_projection_or_read_an_outlier_grow() {
        let queries = squares([0.125, 0.125, 0.125, 16.0, 1.0, 1.0, -1.0, 1.0, 1.0]);
        let values = squares([0.5, 0.5, 4.0, 64.0, 4.0, 4.0, 4.0, 4.0, 4.0]);
        let norm = [1.0, 64.0, 1.0, 1.0, -64.0, 0.0, 1.0, 1.0, 1.0];
        assert_eq!(column_exponents(&[queries, values], &norm), [3, 4, 0, 0, 2, 0, 0, 0, 0]);
        assert_eq!(column_exponents(&[squares([0.0; 9])], &[0.0; 9]), [0; 9]);
    }

    #[test]
    fn scaling_is_exact() {
        let mut rows = [1.5, -0.375, 3.0, 0.0];
        scale_columns(&mut rows, &column_scales(&[0, 3]));
        assert_eq!(rows, [1.5, -3.0, 3.0, 0.0]);
    }
}
