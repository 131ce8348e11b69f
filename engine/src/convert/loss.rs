//! Measures how much of a fine-tune's change survives rounding.
//!
//! The published experts lie exactly on MXFP4's grid, so a change of less than half a step rounds back to the base.
//! The same goes for weights that came from Q8_0, on the grid of int8. Any other weight lies between two steps, and
//! rounding moves it with the change as often as against it.

use std::fmt;
use std::ops::Range;
use std::sync::Mutex;

use gptoss_kernels::number::{BLOCK, to_int8};
use gptoss_kernels::rows::Mxfp4;

use super::{Conversion, PIECE_WEIGHTS, Piece, Rows, steps};
use crate::checkpoint::{Checkpoint, CheckpointError, Dtype, Role, Tensor};
use crate::parallel;

/// What rounding would do to a fine-tune. It displays as a clause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// This share of the change to the experts survives.
    OfExperts { survives: f64 },
    /// This share of the change to weights that came from Q8_0 survives.
    OfQ8Weights { survives: f64 },
    /// There is no base to compare with. This share of the experts' weights would move.
    Unmeasured { moved: f64 },
}

impl fmt::Display for Loss {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Rounded down, so that a loss never shows as 100%.
        let percent = |share: f64| (1000.0 * share).floor() / 10.0;
        match *self {
            Self::OfExperts { survives } => write!(
                out,
                "it changes the experts, and {:.1}% of that change survives their rounding to MXFP4",
                percent(survives)
            ),
            Self::OfQ8Weights { survives } => write!(
                out,
                "its base's weights came from Q8_0, and {:.1}% of its change to them survives their rounding to int8",
                percent(survives)
            ),
            Self::Unmeasured { moved } => write!(
                out,
                "its experts were changed: rounding to MXFP4 would move {:.1}% of their weights, which may erase the \
                 change",
                // Rounded up, so that one moved weight does not show as none.
                (1000.0 * moved).ceil() / 10.0
            ),
        }
    }
}

/// Sums over the weights that have been read.
#[derive(Default)]
struct Survival {
    /// The squares of the differences from the base.
    change: f64,
    /// The squares of the rounding errors.
    error: f64,
    weights: usize,
    /// The weights that rounding moves.
    moved: usize,
}

impl Survival {
    /// Has `measure` read each of `pieces`, on every core.
    fn of_all<Work: Sync>(
        pieces: &[Work],
        measure: impl Fn(&Work, &mut Self) -> Result<(), CheckpointError> + Sync,
    ) -> Result<Self, CheckpointError> {
        let total = Mutex::new(Self::default());
        parallel::for_each(pieces.len(), |index, _: &mut ()| {
            let mut part = Self::default();
            measure(&pieces[index], &mut part)?;
            let mut total = total.lock().expect("adding does not panic");
            total.change += part.change;
            total.error += part.error;
            total.weights += part.weights;
            total.moved += part.moved;
            Ok::<(), CheckpointError>(())
        })?;
        Ok(total.into_inner().expect("adding does not panic"))
    }

    fn add_change(&mut self, base: &[f32], tuned: &[f32]) {
        self.change += squared_distance(base, tuned);
    }

    fn add_rounding(&mut self, tuned: &[f32], rounded: &[f32]) {
        self.error += squared_distance(tuned, rounded);
        self.weights += tuned.len();
        self.moved += tuned.iter().zip(rounded).filter(|(tuned, rounded)| tuned != rounded).count();
    }

    /// It is 1 if rounding keeps the tuned weights, and 0 if it leaves them as far off as the base is. `None` if
    /// nothing is lost.
    fn share(&self) -> Option<f64> {
        (self.error > 0.0).then(|| (1.0 - self.error / self.change).max(0.0))
    }
}

fn squared_distance(from: &[f32], to: &[f32]) -> f64 {
    from.iter().zip(to).map(|(from, to)| f64::from(to - from).powi(2)).sum()
}

/// Reads all that the adapter changes, since a change to a few rows may outweigh the rest. It is empty if `checkpoint`
/// has no adapter, or one that rounding treats like any other weights.
pub fn losses_of_adapter(checkpoint: &Checkpoint) -> Result<Vec<Loss>, CheckpointError> {
    let adapted = |roles: &'static [Role], layers: usize| {
        let places = (0..layers).flat_map(move |layer| roles.iter().map(move |&role| (role, layer)));
        places.flat_map(|(role, layer)| checkpoint.tensors(role, layer)).filter(|tensor| tensor.is_adapted())
    };
    let layers = checkpoint.shape().layers.len();

    let experts = adapted(&[Role::GateUpBlocks, Role::DownBlocks], layers);
    let of_experts = survival_of_adapted(experts, |_| true, |tuned| Mxfp4::round(tuned).widen())?;
    let dense = adapted(&[Role::Qkv, Role::Output], layers).chain(adapted(&[Role::LmHead], 1));
    // Only F32 holds the values of Q8_0.
    let in_f32 = dense.filter(|tensor| tensor.spec().dtype == Dtype::F32);
    let of_q8_weights = survival_of_adapted(in_f32, is_on_int8_grid, through_int8)?;

    let of_experts = of_experts.share().map(|survives| Loss::OfExperts { survives });
    let of_q8_weights = of_q8_weights.share().map(|survives| Loss::OfQ8Weights { survives });
    Ok(of_experts.into_iter().chain(of_q8_weights).collect())
}

/// Counts the rows of `tensors` whose base lies on the grid of `round`.
fn survival_of_adapted<'a>(
    tensors: impl Iterator<Item = Tensor<'a>>,
    is_on_grid: fn(&[f32]) -> bool,
    round: fn(&[f32]) -> Vec<f32>,
) -> Result<Survival, CheckpointError> {
    let mut pieces: Vec<(Tensor, Range<usize>)> = Vec::new();
    for tensor in tensors {
        let spec = tensor.spec();
        pieces.extend(
            parallel::pieces(0..spec.rows(), PIECE_WEIGHTS / spec.columns()).map(|rows| (tensor, rows)),
        );
    }
    Survival::of_all(&pieces, |(tensor, piece), survival| {
        for rows in steps(tensor.spec(), piece.clone()) {
            let base = tensor.read_base(rows.clone())?;
            if is_on_grid(&base) {
                let tuned = tensor.read(rows)?;
                survival.add_change(&base, &tuned);
                survival.add_rounding(&tuned, &round(&tuned));
            }
        }
        tensor.release(piece.clone());
        Ok(())
    })
}

/// A block whose scale is subnormal in F16 may not come back exactly, so most is enough.
fn is_on_int8_grid(values: &[f32]) -> bool {
    let kept = values.iter().zip(through_int8(values)).filter(|(value, rounded)| *value == rounded).count();
    2 * kept > values.len()
}

fn through_int8(values: &[f32]) -> Vec<f32> {
    let round = |block: &[f32; BLOCK]| {
        let (codes, scale) = to_int8(block);
        codes.map(|code| f32::from(code) * scale.to_f32())
    };
    values.as_chunks().0.iter().flat_map(round).collect()
}

impl Conversion {
    /// Reads all of the experts. `None` if they lie on the grid. A `base` must have the same shape.
    pub fn loss(&self, base: Option<&Checkpoint>) -> Result<Option<Loss>, CheckpointError> {
        let mut pieces = self.pieces();
        pieces.retain(|piece| self.specs[piece.tensor].role.is_mxfp4());
        let survival = Survival::of_all(&pieces, |piece, survival| self.measure(piece, base, survival))?;
        let moved = survival.moved as f64 / survival.weights as f64;
        Ok(match base {
            Some(_) => survival.share().map(|survives| Loss::OfExperts { survives }),
            None => (survival.moved > 0).then_some(Loss::Unmeasured { moved }),
        })
    }

    fn measure(
        &self,
        piece: &Piece,
        base: Option<&Checkpoint>,
        survival: &mut Survival,
    ) -> Result<(), CheckpointError> {
        let spec = &self.specs[piece.tensor];
        let base = base.and_then(|base| base.tensors(spec.role, spec.layer).next());
        for rows in steps(spec, piece.rows.clone()) {
            let tuned = match self.reader.read(spec, rows.clone())? {
                Rows::Widened(tuned) => tuned,
                Rows::Mxfp4(tuned) => tuned.widen(),
                Rows::Stored(_) => unreachable!("readers widen the floats of experts"),
            };
            survival.add_rounding(&tuned, &self.round(spec, &tuned)?.0.widen());
            if let Some(base) = base {
                survival.add_change(&base.read(rows)?, &tuned);
            }
        }
        self.reader.release(spec, piece.rows.clone());
        if let Some(base) = base {
            base.release(piece.rows.clone());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gptoss_kernels::number::E2M1;

    use super::*;

    #[test]
    fn a_change_of_less_than_half_a_step_is_erased_and_one_of_whole_steps_is_kept() {
        let base: Vec<f32> = (0..BLOCK).map(|index| E2M1[index % 8]).collect();
        let share = |changes: [f32; 2]| {
            let mut tuned = base.clone();
            tuned[1] += changes[0];
            tuned[2] += changes[1];
            let mut survival = Survival::default();
            survival.add_change(&base, &tuned);
            survival.add_rounding(&tuned, &Mxfp4::round(&tuned).widen());
            survival.share()
        };
        assert_eq!(share([0.125, -0.125]), Some(0.0));
        assert_eq!(share([0.5, -0.5]), None);
        assert_eq!(share([0.5, 0.125]), Some(16.0 / 17.0));
    }
}
