//! The engine on real devices and checkpoints, without HTTP.

mod checkpoints;
mod configs;
mod dense_choice;
mod draft_oracle;
mod known_answers;
mod packing;
mod panics;
mod random_routing;
mod repeatable;
mod shares;
mod speculation;
mod support;
mod two_stage_lm_head;
