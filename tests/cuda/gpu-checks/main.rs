//! Checks the real binary over HTTP on the GPU at hand, simulated or not. See docs/internals/gpu-testing.md.
//!
//! It is a program and no cargo test, so that `tests/gpu` can take it to a machine without cargo.

mod accuracy;
mod daemon;
mod engine;
mod faults;
mod local_group;
mod splits;
mod starting;
mod workers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use daemon::Rig;
use gptoss_kernels::cuda::{Discovery, discover};

type Check = (&'static str, fn(&Rig));

macro_rules! checks {
    ($($check:path,)*) => { &[$((stringify!($check), $check),)*] };
}

const EVERYWHERE: &[Check] = checks![
    starting::the_first_start_explains_itself_and_tunes_once,
    starting::the_self_test_passes_on_other_shapes_and_forms,
    starting::the_self_test_passes_through_36_layers_with_each_family,
    starting::a_stubs_folder_on_the_library_path_does_not_hide_the_driver,
    starting::settings_that_the_gpu_cannot_follow_stop_the_start,
    accuracy::each_family_follows_transformers,
    accuracy::the_default_choice_follows_transformers_on_a_large_step,
    accuracy::both_placements_give_the_same_bits,
    engine::a_crowd_changes_an_answer_less_than_bf16_does,
    engine::a_crowd_changes_no_bit_of_deterministic_kernels,
];

/// These need the simulator's faults.
const ON_A_SIMULATED_GB10: &[Check] = checks![
    faults::an_unusable_gpu_stops_the_start_and_the_cpu_is_the_way_out,
    faults::one_of_two_gpus_is_used_and_the_other_named,
    faults::a_fault_in_any_kernel_stops_a_forced_family,
    faults::a_fault_in_one_middle_layer_fails_the_self_test,
    faults::auto_maps_the_weights_only_where_that_decodes_as_fast_and_remembers_it,
    faults::faulty_mxfp4_gives_way_to_marlin_and_the_warning_stays,
    faults::faulty_marlin_gives_way_to_plain,
    faults::faulty_plain_does_not_bring_marlin_down,
    faults::a_fault_that_only_graphs_or_the_whole_model_show_is_caught,
    faults::non_finite_logits_fail_only_their_request,
    faults::a_sticky_error_ends_the_process,
];

/// These need the simulated machines that `tests/cuda/parallel` sets up.
const OF_GROUPS: &[Check] = checks![
    local_group::two_and_four_gpus_follow_transformers,
    local_group::a_group_samples_the_tokens_of_one_gpu_under_filters_and_grammars,
    local_group::a_crowd_changes_no_bit_on_two_deterministic_gpus,
    local_group::pages_of_uneven_ranks_come_back_from_disk_bit_for_bit,
    local_group::a_draft_model_on_the_first_rank_foretells_what_the_second_computes,
    local_group::three_ranks_run_random_weights_and_give_a_profile,
    local_group::a_switch_counts_on_what_each_card_had_free_before_the_model,
    local_group::the_commands_show_switch_unload_and_load_a_group,
    local_group::a_group_that_cannot_work_is_refused_with_the_cure,
    local_group::all_ranks_take_the_cache_that_fits_the_tightest,
    local_group::a_rank_that_dies_stops_hangs_or_faults_fails_the_request_and_is_replaced,
    workers::two_machines_follow_transformers,
    workers::a_killed_worker_and_a_cut_link_fail_the_request_and_the_group_forms_again,
    workers::damage_in_a_workers_files_is_packed_again_and_voids_the_leaders_verdicts,
    workers::a_rank_that_hangs_before_it_serves_is_named_and_ended,
    workers::a_worker_refuses_another_secret_or_checkpoint_by_name,
    workers::a_worker_with_two_gpus_takes_the_leaders_precision_and_sockets_bring_a_warning,
];
const WITH_ANY_NCCL: &[Check] = checks![workers::two_ranks_on_one_gpu_follow_transformers,];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some((binary, words)) = arguments.split_first() else {
        eprintln!("usage: gpu-checks GPTOSS [WORD...], where a WORD picks the checks with it in their names");
        return ExitCode::from(2);
    };
    let gpu = match discover() {
        Discovery::Found(mut gpus) => gpus.remove(0),
        other => {
            eprintln!("these checks need a GPU, or tests/simulate: {other:?}");
            return ExitCode::FAILURE;
        }
    };
    let rig = Rig::new(binary.as_ref(), gpu);
    println!("On {}{}, sm_{}", if rig.is_simulated { "a simulated " } else { "" }, rig.gpu.name, rig.gpu.sm);
    let faults = if rig.is_simulated && rig.gpu.sm == 121 { ON_A_SIMULATED_GB10 } else { &[] };
    // A word of the bundle's `serving` step must not pick a check that needs more than a GPU.
    let is_named = |start: &str| words.iter().any(|word| word.starts_with(start));
    let checks = if is_named("local_group::") || is_named("workers::") {
        OF_GROUPS.to_vec()
    } else if is_named("two_ranks_on_one_gpu") {
        WITH_ANY_NCCL.to_vec()
    } else {
        [EVERYWHERE, faults].concat()
    };
    let is_picked = |(name, _): &&Check| words.is_empty() || words.iter().any(|word| name.contains(word));
    let mut passed = 0;
    let mut failed = 0;
    for (name, check) in checks.iter().filter(is_picked) {
        let start = Instant::now();
        let has_passed = catch_unwind(AssertUnwindSafe(|| check(&rig))).is_ok();
        *(if has_passed { &mut passed } else { &mut failed }) += 1;
        println!("{} {name} ({} s)", if has_passed { "passed" } else { "FAILED" }, start.elapsed().as_secs());
    }
    println!("{passed} passed, {failed} failed");
    if failed == 0 && passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
