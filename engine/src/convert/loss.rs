//! Measures how much of a fine-tune's change survives rounding.
//!
//! The published experts lie exactly on MXFP4's grid, so a change of less than half a step rounds back to the base.
//! The same goes for weights that came from Q8_0, on the grid of int8. Any other weight lies between two steps, and
//! rounding moves it with the change as often as against it.

use std::fmt;
use std::ops::Range;

use gptoss_kernels::number::{BLOCK, to_int8};
use gptoss_kernels::rows::Mxfp4;

use super::{Conversion, Piece, Rows, steps};
use crate::checkpoint::{Checkpoint, CheckpointError, Dtype, Role, Tensor, TensorSpec};

/// About this many weights are sampled of each tensor.
const SAMPLED_WEIGHTS: usize = 1 << 20;
/// The stretches that are sampled of a matrix that is not the experts'.
const STRETCHES: usize = 8;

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
                "its experts were changed: rounding to MXFP4 would move up to {:.1}% of their weights, which may erase the \
                 change",
                // Rounded up, so that one moved weight does not show as none.
                (1000.0 * moved).ceil() / 10.0
            ),
        }
    }
}

/// Some rows of a tensor that stand for `weight` times as many.
struct Sample {
    rows: Range<usize>,
    weight: f64,
}

/// The first rows of some of the `stretches` equal parts of a tensor: of those that `chosen` numbers.
fn sample(spec: &TensorSpec, stretches: usize, chosen: Range<usize>) -> impl Iterator<Item = Sample> + use<> {
    let stretch_rows = spec.rows() / stretches;
    let count = (SAMPLED_WEIGHTS / spec.columns()).div_ceil(chosen.len()).min(stretch_rows);
    let weight = spec.rows() as f64 / (count * chosen.len()) as f64;
    chosen.map(move |stretch| {
        let first = stretch % stretches * stretch_rows;
        Sample { rows: first..first + count, weight }
    })
}

/// Estimates of sums of squares over all weights.
#[derive(Default)]
struct Survival {
    change: f64,
    error: f64,
}

impl Survival {
    fn add(&mut self, weight: f64, base: &[f32], tuned: &[f32], rounded: &[f32]) {
        for ((base, tuned), rounded) in base.iter().zip(tuned).zip(rounded) {
            self.change += weight * f64::from(tuned - base).powi(2);
            self.error += weight * f64::from(tuned - rounded).powi(2);
        }
    }

    /// `tensor` holds experts that an adapter changes.
    fn add_experts(
        &mut self,
        tensor: Tensor,
        Sample { rows, weight }: Sample,
    ) -> Result<(), CheckpointError> {
        let tuned = tensor.read(rows.clone())?;
        self.add(weight, &tensor.read_base(rows)?, &tuned, &Mxfp4::round(&tuned).widen());
        Ok(())
    }

    /// It is 1 if rounding keeps the tuned weights, and 0 if it leaves them as far off as the base is. `None` if
    /// nothing is lost.
    fn share(&self) -> Option<f64> {
        (self.error > 0.0).then(|| (1.0 - self.error / self.change).max(0.0))
    }
}

/// `None` if `checkpoint` has no adapter, or one that rounding treats like any other weights.
pub fn loss_of_adapter(checkpoint: &Checkpoint) -> Result<Option<Loss>, CheckpointError> {
    let adapted = |roles: &'static [Role], layers: usize| {
        let places = (0..layers).flat_map(move |layer| roles.iter().map(move |&role| (role, layer)));
        places.flat_map(|(role, layer)| checkpoint.tensors(role, layer)).filter(|tensor| tensor.is_adapted())
    };
    let layers = checkpoint.shape().layers.len();
    let experts = checkpoint.shape().experts;

    let mut of_experts = Survival::default();
    let adapted_experts = || adapted(&[Role::GateUpBlocks, Role::DownBlocks], layers);
    for tensor in adapted_experts() {
        for sample in sample(tensor.spec(), experts, 0..experts) {
            of_experts.add_experts(tensor, sample)?;
        }
    }
    // A change to a few rows may lie outside the sample, so only reading them all shows that nothing is lost.
    for tensor in adapted_experts() {
        for rows in steps(tensor.spec(), 0..tensor.spec().rows()) {
            if of_experts.share().is_some() {
                break;
            }
            of_experts.add_experts(tensor, Sample { rows, weight: 1.0 })?;
        }
    }
    let mut of_q8_weights = Survival::default();
    let dense = adapted(&[Role::Qkv, Role::Output], layers).chain(adapted(&[Role::LmHead], 1));
    // Only F32 holds the values of Q8_0.
    for tensor in dense.filter(|tensor| tensor.spec().dtype == Dtype::F32) {
        for Sample { rows, weight } in sample(tensor.spec(), STRETCHES, 0..STRETCHES) {
            let base = tensor.read_base(rows.clone())?;
            if is_on_int8_grid(&base) {
                let tuned = tensor.read(rows)?;
                of_q8_weights.add(weight, &base, &tuned, &through_int8(&tuned));
            }
        }
    }
    let of_experts = of_experts.share().map(|survives| Loss::OfExperts { survives });
    Ok(of_experts.or(of_q8_weights.share().map(|survives| Loss::OfQ8Weights { survives })))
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
    /// Samples each tensor of experts, and also reads `found`, at which a conversion has stopped. `None` if all of that
    /// lies on the grid. A `base` must have the same shape.
    pub fn loss(
        &self,
        base: Option<&Checkpoint>,
        found: Option<Piece>,
    ) -> Result<Option<Loss>, CheckpointError> {
        let found = found.map(|Piece { tensor, rows }| (&self.specs[tensor], Sample { rows, weight: 1.0 }));
        let mut survival = Survival::default();
        let mut weights = 0.0;
        let mut moved = 0.0;
        for (spec, Sample { rows, weight }) in self.samples().chain(found) {
            let Rows::Widened(tuned) = self.reader.read(spec, rows.clone())? else { continue };
            self.reader.release(spec, rows.clone());
            let rounded = self.round(spec, &tuned)?.0.widen();
            weights += weight * tuned.len() as f64;
            moved += weight
                * tuned.iter().zip(&rounded).filter(|(tuned, rounded)| tuned != rounded).count() as f64;
            if let Some(base) = base.and_then(|base| base.tensors(spec.role, spec.layer).next()) {
                survival.add(weight, &base.read(rows)?, &tuned, &rounded);
            }
        }
        Ok(match base {
            Some(_) => survival.share().map(|survives| Loss::OfExperts { survives }),
            None => (moved > 0.0).then(|| Loss::Unmeasured { moved: moved / weights }),
        })
    }

    /// An export may keep each expert transposed, so that a few of its rows cost as much to read as all of them. So this
    /// takes as few experts as hold a sample, and other ones of each tensor.
    fn samples(&self) -> impl Iterator<Item = (&TensorSpec, Sample)> {
        let experts = self.shape.experts;
        let of_blocks = self.specs.iter().filter(|spec| spec.role.scales().is_some());
        of_blocks.enumerate().flat_map(move |(turn, spec)| {
            let count = SAMPLED_WEIGHTS.div_ceil(spec.rows() / experts * spec.columns()).min(experts);
            sample(spec, experts, turn..turn + count).map(move |sample| (spec, sample))
        })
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
            survival.add(1.0, &base, &tuned, &Mxfp4::round(&tuned).widen());
            survival.share()
        };
        assert_eq!(share([0.125, -0.125]), Some(0.0));
        assert_eq!(share([0.5, -0.5]), None);
        assert_eq!(share([0.5, 0.125]), Some(16.0 / 17.0));
    }
}
