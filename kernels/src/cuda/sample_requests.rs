//! Checks sample requests, and lays them out for the sampling kernels.

use super::arguments::{self, NONE};
use super::driver::{Address, Result};
use super::packer::Packer;
use super::step::{Rows, max_decoded_rows};
use crate::{Capacity, DeviceError, Filter, LogitBias, MAX_TOP_LOGPROBS, SampleMode, SampleRequest, Shape};

/// The requests that share one pass over the LM head's weights, and so the rows of `Buffer::Logits`.
pub const GROUP_REQUESTS: usize = 64;
/// What a request takes beside its biases and its mask, were it alone in its group, which packs five arrays.
const REQUEST_BYTES: usize = size_of::<arguments::SampleRequest>() + 5 * Packer::ALIGNMENT;
/// The biases that there is room for in each request of a decoding step.
const USUAL_MAX_BIASES: usize = 4096;

/// The requests of one round. A step with more takes several rounds, and waits for the GPU between them.
pub fn max_requests(capacity: &Capacity) -> usize {
    capacity.tokens + capacity.spans
}

/// Has room for a mask and the usual biases in every request of a decoding step, and for one that biases every token.
pub fn request_bytes(shape: &Shape, capacity: &Capacity) -> usize {
    let rows = max_decoded_rows(capacity);
    let logit_biases = shape.vocab_size + rows * shape.vocab_size.min(USUAL_MAX_BIASES);
    max_requests(capacity) * REQUEST_BYTES
        + logit_biases * size_of::<arguments::LogitBias>()
        + rows * size_of::<u32>() * shape.vocab_size.div_ceil(32)
}

/// Cuts `requests` into the rounds that fit the buffers. There is always one, even if it is empty.
pub fn rounds<'a>(
    mut requests: &'a [SampleRequest],
    shape: &Shape,
    capacity: &Capacity,
) -> Vec<&'a [SampleRequest]> {
    let mut rounds = Vec::new();
    loop {
        // A request that fits in no round is refused when its round is queued.
        let length = round_length(requests, shape, capacity).max(1).min(requests.len());
        let (round, later) = requests.split_at(length);
        rounds.push(round);
        if later.is_empty() {
            return rounds;
        }
        requests = later;
    }
}

/// How many of the first `requests` fit the buffers together.
fn round_length(requests: &[SampleRequest], shape: &Shape, capacity: &Capacity) -> usize {
    let room = request_bytes(shape, capacity);
    let mut bytes = 0;
    let fits = |request: &&SampleRequest| {
        let (logit_biases, allowed) = biases_and_mask(request, shape);
        bytes += REQUEST_BYTES;
        bytes += logit_biases.len() * size_of::<arguments::LogitBias>();
        bytes += allowed.map_or(0, size_of_val);
        bytes <= room
    };
    requests.iter().take(max_requests(capacity)).take_while(fits).count()
}

/// The kernels index with a request's numbers and check none of them.
pub fn check_round(
    round: &[SampleRequest],
    outputs: usize,
    shape: &Shape,
    capacity: &Capacity,
) -> Result<()> {
    round.iter().try_for_each(|request| check(request, outputs, shape.vocab_size))?;
    if round_length(round, shape, capacity) < round.len() {
        return Err(DeviceError::Internal("a round of sample requests is larger than planned".into()));
    }
    Ok(())
}

fn check(request: &SampleRequest, outputs: usize, vocab_size: usize) -> Result<()> {
    let exists = |token: u32| (token as usize) < vocab_size;
    let tokens_exist = match &request.mode {
        SampleMode::Given(token) => exists(*token),
        SampleMode::Sample { logit_biases, .. } => {
            logit_biases.len() <= vocab_size && logit_biases.iter().all(|bias| exists(bias.token))
        }
    };
    if tokens_exist && request.output < outputs && request.top_logprobs.unwrap_or(0) <= MAX_TOP_LOGPROBS {
        return Ok(());
    }
    Err(DeviceError::Internal(
        "a sample request names an output, a token or logprobs that do not exist".into(),
    ))
}

/// Requests that scan the same LM head together. This is all that their launches depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PackedGroup {
    pub is_coarse: bool,
    /// Whether some request has any filter, top_k, and top_p.
    pub has_filter: bool,
    pub has_top_k: bool,
    pub has_top_p: bool,
    pub rows: Rows,
    /// Each request's output.
    pub sources: Address,
    pub requests: Address,
}

/// Request `i` of the round will leave its result in `Sample` number `i`, whichever group it is in.
pub fn pack_round(
    round: &[SampleRequest],
    has_coarse: bool,
    shape: &Shape,
    packer: &mut Packer<'_>,
) -> Vec<PackedGroup> {
    let mut groups = Vec::new();
    for is_coarse in [false, true] {
        let scans_this_head =
            |request: &SampleRequest| (has_coarse && request.wants_only_a_token()) == is_coarse;
        let members: Vec<_> = (0..).zip(round).filter(|(_, request)| scans_this_head(request)).collect();
        groups
            .extend(members.chunks(GROUP_REQUESTS).map(|group| pack_group(group, is_coarse, shape, packer)));
    }
    groups
}

fn pack_group(
    group: &[(u32, &SampleRequest)],
    is_coarse: bool,
    shape: &Shape,
    packer: &mut Packer<'_>,
) -> PackedGroup {
    // The arrays that launches point to come before the biases and masks, so that their addresses repeat.
    let rows = Rows { count: packer.push(&[group.len() as u32]), max: group.len() };
    let outputs: Vec<u32> = group.iter().map(|(_, request)| request.output as u32).collect();
    let sources = packer.push(&outputs);
    let (requests, _) = packer.reserve::<arguments::SampleRequest>(group.len());
    let packed: Vec<_> =
        group.iter().map(|&(result, request)| pack_request(request, result, shape, packer)).collect();
    packer.fill(requests, &packed);

    let has_top_k = packed.iter().any(|request| request.top_k > 0);
    let has_top_p = packed.iter().any(|request| request.top_p < 1.0);
    let has_min_p = packed.iter().any(|request| request.log_min_p > f32::NEG_INFINITY);
    let has_filter = has_top_k || has_top_p || has_min_p;
    PackedGroup { is_coarse, has_filter, has_top_k, has_top_p, rows, sources, requests }
}

/// Packs the request's biases and mask, and gives the struct that points to them.
fn pack_request(
    request: &SampleRequest,
    result: u32,
    shape: &Shape,
    packer: &mut Packer<'_>,
) -> arguments::SampleRequest {
    let (given_token, temperature, filter, noise) = match request.mode {
        SampleMode::Given(token) => (token, 0.0, Filter::NONE, 0),
        SampleMode::Sample { temperature, filter, noise, .. } => {
            (NONE, temperature, if temperature > 0.0 { filter } else { Filter::NONE }, noise)
        }
    };
    let (biases, mask) = biases_and_mask(request, shape);
    let (logit_biases, room) = packer.reserve(biases.len());
    for (packed, &LogitBias { token, repetition, bias }) in room.iter_mut().zip(biases) {
        *packed = arguments::LogitBias { token, repetition, bias };
    }
    room.sort_unstable_by_key(|bias| bias.token);
    arguments::SampleRequest {
        noise,
        logit_biases,
        allowed: mask.map_or(0, |words| packer.push(words)),
        logit_bias_count: biases.len() as u32,
        allowed_words: mask.map_or(0, |words| words.len() as u32),
        output: request.output as u32,
        result,
        given_token,
        top_logprobs: request.top_logprobs.map_or(NONE, |count| count as u32),
        top_k: if filter.top_k < shape.vocab_size { filter.top_k as u32 } else { 0 },
        temperature,
        top_p: filter.top_p,
        log_min_p: filter.min_p.ln(),
    }
}

/// The mask is cut to the vocabulary.
fn biases_and_mask<'a>(request: &'a SampleRequest, shape: &Shape) -> (&'a [LogitBias], Option<&'a [u32]>) {
    let SampleMode::Sample { logit_biases, allowed, .. } = &request.mode else { return (&[], None) };
    let max_words = shape.vocab_size.div_ceil(32);
    let mask = allowed.as_deref().map(|words| &words[..words.len().min(max_words)]);
    (logit_biases, mask)
}
