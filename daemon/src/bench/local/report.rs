//! The figures of a model that was measured in this process, as JSON and as a table.

use std::fmt;

use gptoss_kernels::profile::{Cost, Operation};
use serde::Serialize;

use super::sizes::{Case, Kind};

#[derive(Clone, Serialize)]
pub struct Measurement {
    #[serde(flatten)]
    pub case: Case,
    pub tokens_per_second: f64,
    /// Of the weights and cache that the steps had to read.
    pub gigabytes_per_second: f64,
    /// The distinct experts that a step read in the average layer.
    pub experts_per_layer: f64,
    /// All of a step that is not the device's: scheduling, parsing and passing events on.
    pub scheduling_ms_per_step: f64,
    pub steps: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kernels: Vec<Kernel>,
}

#[derive(Clone, Serialize)]
pub struct Kernel {
    operation: &'static str,
    kernels: Vec<String>,
    calls_per_step: f64,
    ms_per_step: f64,
    /// `None` for one that reads no weights and no cache.
    gigabytes_per_second: Option<f64>,
}

impl Kernel {
    pub fn new(operation: Operation, cost: Cost, steps: u64) -> Self {
        Self {
            operation: operation.name(),
            kernels: cost.kernels.into_iter().collect(),
            calls_per_step: cost.calls as f64 / steps as f64,
            ms_per_step: 1e3 * cost.seconds / steps as f64,
            gigabytes_per_second: (cost.bytes > 0).then(|| cost.bytes as f64 / 1e9 / cost.seconds),
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    model: String,
    choices: Vec<String>,
    repeat: u32,
    /// The headline figures: the first measurement of each kind.
    prefill: Measurement,
    decode: Measurement,
    streams: Measurement,
    measurements: Vec<Measurement>,
    /// Of a loop that only reads the weights.
    bandwidth_gigabytes_per_second: f64,
}

impl Report {
    pub fn new(
        model: String,
        choices: Vec<String>,
        repeat: u32,
        measurements: Vec<Measurement>,
        bandwidth: f64,
    ) -> Self {
        let first = |kind| {
            let found = measurements.iter().find(|measurement| measurement.case.kind == kind);
            found.expect("every kind is measured").clone()
        };
        Self {
            model,
            choices,
            repeat,
            prefill: first(Kind::Prefill),
            decode: first(Kind::Decode),
            streams: first(Kind::Streams),
            measurements,
            bandwidth_gigabytes_per_second: bandwidth,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bandwidth = self.bandwidth_gigabytes_per_second;
        writeln!(out, "{}", self.model)?;
        for of_one_depth in self.measurements.chunk_by(|left, right| left.case.depth == right.case.depth) {
            writeln!(
                out,
                "\nAt a depth of {} tokens, which all streams share, best of {}:\n",
                of_one_depth[0].case.depth, self.repeat
            )?;
            writeln!(
                out,
                "{:<18}{:>10}{:>8}  of bandwidth  experts a layer  scheduling a step",
                "", "tok/s", "GB/s"
            )?;
            for measured in of_one_depth {
                writeln!(
                    out,
                    "{:<18}{:>10.1}{:>8.1}{:>13.0}%{:>17.1}{:>16.3} ms",
                    measured.case,
                    measured.tokens_per_second,
                    measured.gigabytes_per_second,
                    100.0 * measured.gigabytes_per_second / bandwidth,
                    measured.experts_per_layer,
                    measured.scheduling_ms_per_step
                )?;
                measured.kernels.iter().try_for_each(|kernel| writeln!(out, "{kernel}"))?;
            }
        }
        write!(out, "\n{:<28}{bandwidth:>8.1}", "measured bandwidth")
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = self.gigabytes_per_second.map(|rate| format!("{rate:.1}")).unwrap_or_default();
        write!(
            out,
            "  {:<10}{:>13.3} ms{rate:>8}  {:.0} calls a step of {}",
            self.operation,
            self.ms_per_step,
            self.calls_per_step,
            self.kernels.join(", ")
        )
    }
}
