//! What the compiler made of the kernels, as `cuobjdump` shows it.

use std::process::Command;

use gptoss_kernels::cuda::{built_targets, image};

use crate::coverage::{GB10_SHARED_BYTES, shipped_kernels};

/// What `cuobjdump` prints for a target's fatbin, as each kernel's name and the text after it.
fn dump(target: &str, flag: &str) -> Vec<(String, String)> {
    let file = tempfile::Builder::new().suffix(".fatbin").tempfile().unwrap();
    std::fs::write(&file, image(target).unwrap()).unwrap();
    let output = Command::new("cuobjdump").arg(flag).arg(file.path()).output().expect("cuobjdump on PATH");
    let kernel = |text: &str| {
        let (name, rest) = text.split_once('\n').unwrap();
        (name.trim_matches([' ', ':']).to_owned(), rest.to_owned())
    };
    String::from_utf8(output.stdout).unwrap().split("Function").skip(1).map(kernel).collect()
}

/// On some GPUs `HFMA2.MMA` is ordinary arithmetic.
fn is_mma(instruction: &str) -> bool {
    instruction.contains("MMA.") && !instruction.contains("HFMA2")
}

/// Every instruction of a kernel's shortest loop that has an `mma`, with its `NOP`s and those that a predicate skips.
fn main_loop(listing: &str) -> Vec<&str> {
    // An instruction takes 16 bytes, and a loop runs from a backward branch's target to that branch.
    let code: Vec<&str> = listing.lines().filter_map(|line| Some(line.split_once(';')?.0)).collect();
    let loops =
        code.iter().enumerate().filter(|(_, text)| text.contains("BRA")).filter_map(|(index, text)| {
            code.get(usize::from_str_radix(text.rsplit_once("0x")?.1.trim(), 16).ok()? / 16..=index)
        });
    let with_mma = loops.filter(|body| body.iter().any(|text| is_mma(text)));
    with_mma.min_by_key(|body| body.len()).unwrap().to_vec()
}

/// Dynamic shared memory is not in the cubin: `coverage.rs` adds it.
#[test]
fn no_kernel_spills_or_passes_the_gb10s_shared_memory() {
    for target in built_targets() {
        let kernels = dump(target, "-res-usage");
        assert_eq!(kernels.len(), shipped_kernels(target).len());
        for (name, usage) in kernels {
            let field = |key| {
                usage.split_whitespace().find_map(|word| word.strip_prefix(key)?.parse::<u64>().ok()).unwrap()
            };
            assert!(
                field("STACK:") + field("LOCAL:") == 0 && field("SHARED:") <= GB10_SHARED_BYTES,
                "{name} on {target}"
            );
        }
    }
}

/// Before CUDA 13.4, ptxas can give a copy with a cache policy a descriptor in an odd register, which nothing has written.
/// A GPU stops at that with an illegal instruction. The simulator would not, since it runs the PTX.
#[test]
fn every_descriptor_is_in_an_aligned_pair_of_registers() {
    for target in built_targets() {
        let kernels = dump(target, "-sass");
        let descriptors = kernels.iter().flat_map(|(name, listing)| {
            let register = |rest: &str| rest.split_once(']').unwrap().0.parse::<u32>().unwrap();
            listing.split("desc[UR").skip(1).map(move |rest| (name, register(rest)))
        });
        let (aligned, odd): (Vec<_>, Vec<_>) = descriptors.partition(|(_, register)| register % 2 == 0);
        assert!(!aligned.is_empty() && odd.is_empty(), "on sm_{target}: {odd:?}");
    }
}

/// The down projection reads the router's groups before it waits. The simulator would allow that without a fence.
#[test]
fn each_gemm_publishes_the_groups_that_it_has_waited_for() {
    let gemms = dump("120f", "-sass")
        .into_iter()
        .filter(|(name, _)| name.contains("marlin") || name.contains("mxfp4"));
    let fences: Vec<_> = gemms
        .map(|(name, listing)| (name, listing.split_once("LDGSTS").unwrap().0.contains("MEMBAR")))
        .collect();
    assert!(!fences.is_empty() && fences.iter().all(|(_, has_fence)| *has_fence), "{fences:?}");
}

#[test]
fn the_main_loops_of_prefill_hold_at_most_six_other_instructions_for_each_mma() {
    let kernels: Vec<_> = dump("120f", "-sass")
        .into_iter()
        .filter(|(name, _)| name.contains("tiled") || name.contains("flash"))
        .collect();
    assert_eq!(kernels.len(), 7);
    for (name, listing) in kernels {
        let main = main_loop(&listing);
        let mma = main.iter().filter(|text| is_mma(text)).count();
        let others = (main.len() - mma) as f64 / mma as f64;
        println!("{name}: {others:.1} other instructions for each mma");
        assert!(others <= 6.0);
    }
}

/// That is the loop for narrow tiles and up to eight tokens. An H100's memory is faster than a longer one could read.
#[test]
fn the_4_bit_streaming_loop_has_at_most_120_instructions_for_a_slab() {
    for target in built_targets().filter(|target| ["90a", "120f"].contains(target)) {
        let (_, listing) =
            dump(target, "-sass").into_iter().find(|(name, _)| name == "marlin_streaming_w4").unwrap();
        let main = main_loop(&listing);
        assert_eq!(main.iter().filter(|text| is_mma(text)).count(), 8, "the loop takes two slabs");
        let for_a_slab = main.len().div_ceil(2);
        println!("sm_{target}: {for_a_slab} instructions for a slab of MXFP4");
        assert!(for_a_slab <= 120);
    }
}
