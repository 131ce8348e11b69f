//! What can be counted of the kernels without a GPU. `docs/internals/performance-analysis.md` gives the figures.
//!
//! These tests read the simulator's log, so they run one at a time, with `GPUSIM_LOG` set.

#[allow(dead_code, reason = "shared with the tests of results")]
#[path = "../kernels/support.rs"]
mod support;
#[path = "../kernels/synthetic.rs"]
mod synthetic;

mod compiled;
mod coverage;
mod decode;
mod log;
mod prefill;
mod projection;
mod running_ahead;
mod split;
