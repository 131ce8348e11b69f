//! The simulator's own tests. They need no CUDA compiler: `fixtures/generate` made their inputs.

mod collectives;
mod communicators;
mod compiled;
mod host;
mod instruments;
mod kernels;
mod library;
mod oracles;
mod ranks;
mod rig;
