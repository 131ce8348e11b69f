//! Decoding on two GB10s, at 120b's widths. The second rank is this test again, in a process of its own.

use std::env;
use std::process::Command;

use gptoss_kernels::cuda::UniqueId;
use gptoss_kernels::{KvDtype, Share, WeightDtype};
use gptoss_tests::projection::Projection;

use crate::log::Launch;
use crate::projection::{decode_a_token, decoding_device, sample_of_120b};

const TEST: &str = "split::each_of_two_ranks_reads_half_the_bytes_with_74_collectives";
/// Set for the second rank, to the group's id.
const ID_VARIABLE: &str = "GROUP_ID";
const LAYERS: f64 = 36.0;
/// The stand-in's, for each collective.
const SIMULATED_LATENCY: f64 = 30e-6;

/// The work from one layer's attention to the next's, for the first two layers, and all the work of the step.
struct Step(Vec<Launch>);

impl Step {
    /// What `measure` gives for each of the first two layers, and for the step outside its three layers.
    fn parts(&self, measure: impl Fn(&Launch) -> f64) -> [f64; 3] {
        let starts: Vec<usize> =
            (0..self.0.len()).filter(|&index| self.0[index].kernel().contains("attention")).collect();
        let sum = |work: &[Launch]| work.iter().map(&measure).sum::<f64>();
        let [first, second] = [0, 1].map(|layer| sum(&self.0[starts[layer]..starts[layer + 1]]));
        [first, second, sum(&self.0) - 2.0 * first - second]
    }

    /// For all 36 layers, which take turns like the first two.
    fn total(&self, measure: impl Fn(&Launch) -> f64) -> f64 {
        let [first, second, outside] = self.parts(measure);
        LAYERS / 2.0 * (first + second) + outside
    }
}

fn run_rank(rank: usize, id: UniqueId) -> Step {
    let share = Share { rank, ranks: 2 };
    let mut device = decoding_device(share, WeightDtype::Int8, true);
    device.join(id, &sample_of_120b(), share).unwrap();
    let step = Step(decode_a_token(&mut device).work());

    let bytes = step.total(|work| if work.is_collective() { 0.0 } else { work.number("bytes_read") });
    // `decode::a_step_is_one_graph_that_reads_each_byte_once` holds this figure to one GPU's count.
    let of_one_gpu = Projection::of_120b().decode_bytes(WeightDtype::Int8, KvDtype::Bf16, 127, 1, 4);
    let collectives = step.total(|work| f64::from(work.is_collective()));
    println!(
        "rank {rank}: {:.3} GB, {:.1}% of one GPU's; {collectives} collectives",
        bytes / 1e9,
        100.0 * bytes / of_one_gpu
    );
    assert!(bytes <= 0.52 * of_one_gpu && collectives <= 74.0);
    assert!(step.0.iter().filter(|work| work.kernel() == "all_reduce").all(|work| work.is("in_graph")));
    step
}

#[test]
fn each_of_two_ranks_reads_half_the_bytes_with_74_collectives() {
    if let Ok(id) = env::var(ID_VARIABLE) {
        run_rank(1, serde_json::from_str(&id).unwrap());
        return;
    }
    let id = UniqueId::new().unwrap();
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut second = Command::new(env::current_exe().unwrap());
    second.args(["--exact", TEST, "--nocapture"]).env(ID_VARIABLE, serde_json::to_string(&id).unwrap());
    let mut second = second.env("GPUSIM_LOG", log.path()).env("NCCL_HOSTID", "second").spawn().unwrap();
    let step = run_rank(0, id);
    assert!(second.wait().unwrap().success());

    // Every layer waits for the rank with the wider experts, which this one is in its second layer.
    let [narrow, wide, outside] = step.parts(|work| work.number("nanoseconds"));
    step.0
        .iter()
        .for_each(|work| println!("  {}: {:.1} us", work.kernel(), work.number("nanoseconds") / 1e3));
    let simulated = 1e9 / (LAYERS * wide + outside);
    println!(
        "{:.1} and {:.1} us a layer, {:.1} outside them: {simulated:.1} tok/s",
        narrow / 1e3,
        wide / 1e3,
        outside / 1e3
    );
    let projected = Projection::of_120b().decode_on_two(WeightDtype::Int8, SIMULATED_LATENCY);
    assert!((projected / simulated - 1.0).abs() < 0.02, "the manual projects {projected:.1}");
}
