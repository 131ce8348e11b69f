//! The simulator's log, and the limits that a GB10's kernels are held to.

use std::collections::VecDeque;

use serde_json::Value as Json;

use crate::support::gpu;

/// Only kernels that read more than this are held to the limits of streaming.
pub const LARGE_BYTES: f64 = 4e6;

/// An SM loads this much from L2 in 2 us, which is a quarter of the gap that the projection charges for attention.
const MAX_TAIL_BYTES: f64 = 150e3;

pub struct Events(Vec<Json>);

impl Events {
    pub fn during(work: impl FnOnce()) -> Self {
        let path = std::env::var("GPUSIM_LOG").expect("GPUSIM_LOG names the simulator's log");
        let start = std::fs::metadata(&path).map_or(0, |file| file.len() as usize);
        work();
        let text = std::fs::read_to_string(&path).unwrap();
        Self(text[start..].lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    pub fn count(&self, kind: &str) -> usize {
        self.0.iter().filter(|event| event["event"] == kind).count()
    }

    /// For each forward pass that ran as a graph, whether it was launched before the step before it had run. The
    /// simulator runs nothing until the host waits for it, so the host had then read none of that step's tokens.
    pub fn steps_launched_ahead(&self) -> Vec<bool> {
        let mut graph_launches = VecDeque::new();
        let mut last_kernel = 0;
        // Of the graph that is running, if one is. A copy of its inputs comes before each.
        let mut is_ahead = None;
        let mut is_counted = false;
        let mut steps = Vec::new();
        for (index, event) in self.0.iter().enumerate() {
            if event["event"] == "graph_launch" {
                graph_launches.push_back(index);
            } else if event["event"] == "copy" {
                is_ahead = None;
                is_counted = false;
            } else if event["event"] == "launch" && event["kernel"] != "embed_sampled" {
                if event["in_graph"] == true {
                    let is_ahead =
                        *is_ahead.get_or_insert_with(|| graph_launches.pop_front().unwrap() < last_kernel);
                    if !is_counted && event["kernel"].as_str().unwrap().contains("attention") {
                        steps.push(is_ahead);
                        is_counted = true;
                    }
                }
                last_kernel = index;
            }
        }
        assert!(graph_launches.is_empty(), "two graphs ran with no copy between them");
        steps
    }

    /// The launches and the collectives, in the stream's order.
    pub fn work(&self) -> Vec<Launch> {
        let is_work = |event: &&Json| event["event"] == "launch" || event["event"] == "collective";
        self.0.iter().filter(is_work).cloned().map(Launch).collect()
    }

    pub fn launches(&self) -> Vec<Launch> {
        self.0.iter().filter(|event| event["event"] == "launch").cloned().map(Launch).collect()
    }
}

pub struct Launch(Json);

impl Launch {
    /// For a collective, its kind.
    pub fn kernel(&self) -> &str {
        self.0[if self.is_collective() { "kind" } else { "kernel" }].as_str().unwrap()
    }

    pub fn is_collective(&self) -> bool {
        self.0["event"] == "collective"
    }

    pub fn is(&self, flag: &str) -> bool {
        self.0[flag].as_bool().unwrap()
    }

    pub fn number(&self, name: &str) -> f64 {
        self.0[name].as_f64().unwrap()
    }

    pub fn numbers(&self, name: &str) -> Vec<f64> {
        self.0[name].as_array().unwrap().iter().map(|value| value.as_f64().unwrap()).collect()
    }

    /// By the cost model, as is `ends_at`: when the work before it ended.
    pub fn follows_at(&self) -> f64 {
        self.number("ends_at") - self.number("nanoseconds")
    }

    /// `sectors` or `sectors_missed` over the least possible, in the matrix or the pool that it reads most of.
    pub fn readings(&self, counter: &str) -> f64 {
        let allocations = self.0["allocations"].as_array().unwrap().iter();
        let main = allocations.max_by_key(|allocation| allocation["bytes_read"].as_u64()).unwrap();
        32.0 * main[counter].as_f64().unwrap() / main["bytes_read"].as_f64().unwrap()
    }

    /// The most that an SM has of something, over the mean.
    pub fn busiest(&self, counter: &str) -> f64 {
        let by_sm = self.numbers(counter);
        by_sm.iter().copied().fold(0.0, f64::max) * by_sm.len() as f64 / by_sm.iter().sum::<f64>()
    }

    /// The SMs' balance is held on every load, but in attention only on the cache's pages, which come by `cp.async`.
    /// There the last block of each KV head merges the others' partial results. Those come from L2 once all streaming
    /// has ended, so they take no share of the memory from another SM. They are a short tail, whose length is bounded.
    pub fn assert_streams_well(&self) {
        assert_eq!(gpu().sm, 121, "these limits are for the GB10");
        let sectors = self.readings("sectors");
        let [busiest, with_other_loads] =
            ["sm_bytes_copied", "sm_bytes"].map(|counter| self.busiest(counter));
        let in_flight = self.numbers("sm_bytes_in_flight").into_iter().fold(f64::INFINITY, f64::min);
        println!(
            "{}: {:.1} MB, sectors {sectors:.3}, busiest SM {busiest:.3} ({with_other_loads:.3} in all loads), \
             at least {:.1} KB in flight",
            self.kernel(),
            self.number("bytes_read") / 1e6,
            in_flight / 1e3
        );
        assert!(sectors <= 1.05 && busiest <= 1.1 && in_flight >= 16_384.0);
        if self.kernel().contains("attention") {
            let other_loads = self.numbers("sm_bytes").into_iter().zip(self.numbers("sm_bytes_copied"));
            let tail = other_loads.map(|(all, copied)| all - copied).fold(0.0, f64::max);
            println!("  its busiest SM loads {:.1} KB of queries and partial results", tail / 1e3);
            assert!(tail <= MAX_TAIL_BYTES);
        } else {
            assert!(with_other_loads <= 1.1);
        }
        self.assert_no_conflicts();
    }

    pub fn assert_no_conflicts(&self) {
        let kernel = self.kernel();
        let by_line = &self.0["bank_conflicts_by_line"];
        assert_eq!(self.0["bank_conflicts_in_loops"], 0, "{kernel} has bank conflicts: {by_line}");
    }
}

pub fn total(launches: &[Launch], name: &str) -> f64 {
    launches.iter().map(|launch| launch.number(name)).sum()
}
