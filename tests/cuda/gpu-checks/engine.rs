//! The engine on the GPU in this process, where a seed can fix the whole schedule.

use std::time::Duration;

use gptoss_engine::options::{DeviceKind, Options};
use gptoss_tests::expected::{Errors, Expected};
use gptoss_tests::scenarios::{Distance, Tokens, alone_and_crowded, requests};
use gptoss_tests::scoring::engine;
use gptoss_tests::stand_in::Tiny;

use crate::daemon::Rig;

pub const MIN_SAME_TOKENS: f64 = 0.8;

pub fn options(rig: &Rig) -> Options {
    let mut options = Options {
        device: Some(DeviceKind::Cuda),
        context: Some(1024),
        memory_reserve: Some(0),
        ..Options::new(rig.path("cache"))
    };
    options.policy.running = 8;
    (options.gpu.tuning_limit, options.policy.decode_share) = (Duration::ZERO, 0.0);
    options
}

fn scenarios(rig: &Rig, deterministic: bool) -> Vec<[Tokens; 2]> {
    let folder = rig.path(Tiny::Basic.name());
    let mut roomy = options(rig);
    let seed = 0;
    roomy.gpu.deterministic = deterministic;
    let mut starved = Options { context: None, cache_tokens: Some(448), ..roomy.clone() };
    starved.policy.chunk = Some(37);
    alone_and_crowded(seed, &requests(seed, 8, 300, 40), engine(&folder, &roomy), || {
        engine(&folder, &starved)
    })
}

/// The limit is the distance between `transformers` in BF16 and in float32.
pub fn a_crowd_changes_an_answer_less_than_bf16_does(rig: &Rig) {
    let Expected { bf16, float32, .. } = Expected::tiny(Tiny::Basic);
    let limits = Errors::between(&bf16, &float32);
    let Distance { errors, same_tokens } = Distance::of(&scenarios(rig, false));
    let figures =
        format!("{errors} (limits: {limits}); {:.0}% of the tokens are the same", 100.0 * same_tokens);
    assert!(errors.within(&limits) && same_tokens >= MIN_SAME_TOKENS, "{figures}");
    println!("alone and in a crowd\n  {figures}");
}

pub fn a_crowd_changes_no_bit_of_deterministic_kernels(rig: &Rig) {
    for [alone, crowded] in scenarios(rig, true) {
        assert_eq!(alone, crowded);
    }
}
