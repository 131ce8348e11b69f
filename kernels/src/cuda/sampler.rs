//! The LM head and the sampler on the GPU. The logits stay there, and only tokens and logprobs come back.
//!
//! A request that wants only a token scans the coarse LM head, and the kernels rescore as much as they need to decide.
//! So the host never has to step in, and the next batch may follow at once.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::Family;
use super::arguments::{self, NONE};
use super::driver::{Address, Context, Graph, Pinned, Result};
use super::launcher::Launcher;
use super::network::Resources;
use super::packer::Packer;
use super::sample_launches::{Results, SampleLaunches};
use super::sample_requests::{PackedGroup, check_round, max_requests, pack_round, request_bytes};
use super::workspace::{Buffer, Workspace};
use crate::{Capacity, Logprobs, NonFinite, Sample, SampleRequest, Weights};

/// `Buffer::Results` starts with the counts of experts read and of tiles rescored, so that one copy brings them back
/// with the samples.
type Counts = [u64; 2];
const SAMPLES_START: usize = size_of::<Counts>();

pub type Outcome = std::result::Result<Sample, NonFinite>;

pub fn result_bytes(requests: usize) -> usize {
    SAMPLES_START + requests * size_of::<arguments::Sample>()
}

pub struct Sampler {
    /// A decoding step's requests are one group, whose launches are replayed as a CUDA graph.
    graphs: HashMap<(Family, PackedGroup), Graph>,
    launches: SampleLaunches,
    requests_staging: Pinned,
    results_staging: Pinned,
    /// How many top logprobs each request wants of the round that is on the GPU.
    in_flight: Vec<Option<usize>>,
    /// Those of the earlier rounds.
    outcomes: Vec<Outcome>,
    exact_tile_bytes: u64,
    /// Since the device last took the count.
    pub lm_head_bytes_read: u64,
    /// Both are since the device was opened, as of the last round that was read back.
    pub experts_read: u64,
    tiles_rescored: u64,
}

impl Sampler {
    pub fn new(context: &Arc<Context>, weights: &Weights, capacity: &Capacity) -> Result<Self> {
        let mut requests_staging = Pinned::new(context, request_bytes(&weights.shape, capacity))?;
        let exact = &weights.lm_head.exact;
        Ok(Self {
            graphs: HashMap::new(),
            launches: SampleLaunches::new(context, weights, &mut requests_staging)?,
            requests_staging,
            results_staging: Pinned::new(context, result_bytes(max_requests(capacity)))?,
            in_flight: Vec::new(),
            outcomes: Vec::new(),
            exact_tile_bytes: exact.dtype().tile_bytes(exact.columns()) as u64,
            lm_head_bytes_read: 0,
            experts_read: 0,
            tiles_rescored: 0,
        })
    }

    /// Takes what it needs to know of another LM head. No sample may be in flight.
    pub fn replace_lm_head(&mut self, context: &Arc<Context>, weights: &Weights) -> Result<()> {
        let exact = &weights.lm_head.exact;
        self.clear_graphs();
        self.launches = SampleLaunches::new(context, weights, &mut self.requests_staging)?;
        self.exact_tile_bytes = exact.dtype().tile_bytes(exact.columns()) as u64;
        Ok(())
    }

    /// For when the same requests would now make other launches.
    pub fn clear_graphs(&mut self) {
        self.graphs.clear();
    }

    /// Queues the LM head with the kernels of `family`, and then the sampler. Without a `family`, the exact logits of at
    /// most `GROUP_REQUESTS` requests are in `Buffer::Logits` already. The last round is left in flight.
    pub fn queue(
        &mut self,
        resources: &Resources,
        family: Option<Family>,
        outputs: usize,
        rounds: &[&[SampleRequest]],
    ) -> Result<()> {
        let Resources { weights, capacity, .. } = resources;
        rounds.iter().try_for_each(|round| check_round(round, outputs, &weights.shape, capacity))?;
        self.in_flight.clear();
        self.outcomes.clear();
        for (index, round) in rounds.iter().enumerate() {
            if index > 0 {
                self.read_back()?;
            }
            self.queue_round(resources, family, round)?;
        }
        Ok(())
    }

    fn queue_round(
        &mut self,
        resources: &Resources,
        family: Option<Family>,
        round: &[SampleRequest],
    ) -> Result<()> {
        let Resources { weights, gpu_weights, workspace, .. } = resources;
        let destination = workspace.at(Buffer::SampleRequests);
        let mut packer = Packer::new(self.requests_staging.bytes()?, destination);
        let has_coarse = family.is_some() && gpu_weights.coarse_lm_head.is_some();
        let groups = pack_round(round, has_coarse, &weights.shape, &mut packer);
        let bytes = packer.used();
        if bytes > 0 {
            self.requests_staging.upload(bytes, destination)?;
        }
        self.launch(resources, family, &groups)?;
        if let Some(rank) = &resources.rank {
            // The other ranks need the tokens to run ahead.
            let samples = workspace.at(Buffer::Results) + SAMPLES_START as u64;
            rank.broadcast(
                &mut Launcher::new(resources),
                samples,
                result_bytes(round.len()) - SAMPLES_START,
            )?;
        }
        for group in groups.iter().filter(|_| family.is_some()) {
            self.lm_head_bytes_read += resources.scanned_lm_head(group.is_coarse).bytes() as u64;
        }
        let top_logprobs =
            |request: &SampleRequest| Some(request.top_logprobs?.min(weights.shape.vocab_size));
        self.in_flight.extend(round.iter().map(top_logprobs));
        self.results_staging.download(workspace.at(Buffer::Results), result_bytes(round.len()))
    }

    fn launch(
        &mut self,
        resources: &Resources,
        family: Option<Family>,
        groups: &[PackedGroup],
    ) -> Result<()> {
        let counts = resources.workspace.at(Buffer::Results);
        let results = Results {
            samples: counts + SAMPLES_START as u64,
            tiles_rescored: counts + size_of::<u64>() as u64,
        };
        let launch = || {
            let mut launcher = Launcher::new(resources);
            groups.iter().try_for_each(|group| self.launches.launch(&mut launcher, family, group, results))
        };
        // A profile puts events between the kernels, which a graph would not. The ranks of a split model would capture
        // their graphs in different steps, and NCCL may wait for the others during a capture.
        let uses_graphs = resources.config.graphs && !resources.timeline.is_on() && resources.rank.is_none();
        let (Some(family), &[group], true) = (family, groups, uses_graphs) else { return launch() };
        // A capture takes the host less time than the forward pass that is running meanwhile.
        match self.graphs.entry((family, group)) {
            Entry::Occupied(captured) => captured.get().launch(),
            Entry::Vacant(vacant) => vacant.insert(Graph::capture(&resources.context, launch)?).launch(),
        }
    }

    /// Whether every token of the last `queue` will lie on the GPU, as the host will read it.
    pub fn has_all_tokens(&self) -> bool {
        self.outcomes.is_empty()
    }

    /// Where the token of the last `queue`'s request `index` will lie.
    pub fn token_address(&self, workspace: &Workspace, index: usize) -> Option<Address> {
        let place = index.checked_sub(self.outcomes.len()).filter(|&place| place < self.in_flight.len())?;
        Some(workspace.at(Buffer::Results) + result_bytes(place) as u64)
    }

    /// Waits for the results of the round in flight, and takes them.
    fn read_back(&mut self) -> Result<()> {
        let (counts, samples) = self.results_staging.bytes()?.split_at(SAMPLES_START);
        let [experts_read, tiles_rescored]: Counts = bytemuck::pod_read_unaligned(counts);
        self.experts_read = experts_read;
        self.lm_head_bytes_read += (tiles_rescored - self.tiles_rescored) * self.exact_tile_bytes;
        self.tiles_rescored = tiles_rescored;
        let samples: &[arguments::Sample] = bytemuck::cast_slice(samples);
        for (top_logprobs, sample) in self.in_flight.drain(..).zip(samples) {
            let logprobs = top_logprobs.map(|count| Logprobs {
                logprob: sample.logprob,
                top: sample.top_tokens.into_iter().zip(sample.top_logprobs).take(count).collect(),
            });
            let token = sample.token;
            self.outcomes.push(if token == NONE { Err(NonFinite) } else { Ok(Sample { token, logprobs }) });
        }
        Ok(())
    }

    /// Waits for the results of the last `queue`, and for nothing that was queued after it.
    pub fn collect(&mut self) -> Result<Vec<Outcome>> {
        self.read_back()?;
        Ok(std::mem::take(&mut self.outcomes))
    }
}
