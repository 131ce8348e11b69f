// What all sampling kernels share. They do with a row of logits what sampling.rs specifies.
//
// Sampling is by the Gumbel-max trick: add noise to each logit, and take the argmax. The filters become a cutoff,
// below which a logit is left out. So nothing is sorted or normalised, and every kernel is one scan of the row.
//
// A row of the grid has one request, and a thread has one quad, which is four neighbouring tokens. The LM head's tiles
// are dealt out to the blocks in turn, because the likely tokens crowd at the low ids and would all fall to one block.
// The block that ends last draws the kernel's conclusion. Once a request has its token, the later kernels end at once.
#pragma once
#include "layout.cuh"

constexpr u32 SAMPLE_WARPS = 8;
constexpr u32 SAMPLE_THREADS = SAMPLE_WARPS * WARP;
constexpr u32 QUAD = 4;
constexpr u32 TILE_QUADS = TILE_ROWS / QUAD;
constexpr u32 MAX_TOP_LOGPROBS = 20;
constexpr u32 NONE = ~0u;
// The tiles on which the coarse LM head's error is measured. A request's blocks are a multiple of this.
constexpr u32 PROBED_TILES = 16;
// A filter's cutoff is sought with the coarse logits moved down, and with them moved up.
constexpr u32 SIDES = 2;
constexpr u32 RADIX_BITS = 8;
constexpr u32 RADIX = 1 << RADIX_BITS;

struct LogitBias {
    u32 token;
    float repetition;
    float bias;

    // The intrinsics keep the compiler from fusing these into a multiply-add, which would round unlike the CPU.
    INLINE float apply(float logit) const {
        return __fadd_rn(logit > 0 ? logit / repetition : __fmul_rn(logit, repetition), bias);
    }
};

struct SampleRequest {
    u64 noise;
    // Sorted by token.
    const LogitBias* logit_biases;
    // A bit for each token. Null allows all.
    const u32* allowed;
    u32 logit_bias_count;
    u32 allowed_words;
    // Which of the batch's outputs the logits are of, and which `Sample` gets the result.
    u32 output;
    u32 result;
    // NONE unless the token is known, and only its logprob is wanted.
    u32 given_token;
    // NONE unless logprobs are wanted.
    u32 top_logprobs;
    // Zero keeps all.
    u32 top_k;
    float temperature;
    float top_p;
    float log_min_p;

    INLINE bool has_filter() const { return temperature > 0 && (top_k > 0 || top_p < 1 || log_min_p > -infinity()); }
};

struct Sample {
    // NONE if a logit was not finite, or no token was allowed.
    u32 token;
    float logprob;
    u32 top_tokens[MAX_TOP_LOGPROBS];
    float top_logprobs[MAX_TOP_LOGPROBS];
};

// What one block of a request leaves for the last block, or for a later kernel.
struct SamplePart {
    // The entry of its best token by score.
    u64 best;
    // A bit for each of its tiles whose logits are exact.
    u64 exact_tiles;
    // For logprobs: its best entries by the model's own logits, their maximum, and the sum of exp(logit - maximum).
    u64 top[MAX_TOP_LOGPROBS];
    float max_logit;
    float total;
};

// What a request's kernels hand on to each other.
struct SampleState {
    // Blocks combine these with atomics, and the last one clears them. So they are zero between kernels.
    u64 bins[SIDES][RADIX];
    u64 merged_best;
    u32 merged_max_logit;
    u32 ticket;

    // The radix search: the weight that is still wanted, and the cutoff's leading digits.
    u64 wanted[SIDES];
    u32 prefix[SIDES];
    float cutoff[SIDES];
    u32 is_done;
    // After the biases and the mask.
    float max_logit;
    // A logprob is the model's own logit less these two.
    float own_max_logit;
    float log_total;

    // An exact logit is the coarse one plus `offset`, give or take `deviation` times the size of the token's row.
    float offset;
    float deviation;
    // A tile is rescored if one of its tokens may reach either.
    float min_score;
    float min_logit;
    u32 probed[PROBED_TILES];
    float errors[PROBED_TILES][TILE_ROWS];
};

static_assert(sizeof(SampleState) == 5264 && sizeof(SamplePart) == 184, "sample_launches.rs has these numbers too");

struct Sampling {
    const SampleRequest* requests;
    Sample* samples;
    SampleState* states;
    // Indexed [request][block].
    SamplePart* parts;
    // Indexed [request][token]. Rescoring changes them in place.
    float* logits;
    // Null unless the logits are coarse. Rescoring then takes the int8 LM head, and its input in BF16.
    const float* row_sizes;
    const u8* lm_head;
    const u8* normed;
    // Since the device was opened.
    u64* tiles_rescored;
    u32 vocab_size;
    u32 logits_stride;
    u32 hidden;
    // The constants of two_stage.rs.
    float max_error, top_k_error, top_p_error;
    // For the radix search: whether it is top_p's and not top_k's, and the lowest bit of this launch's digit.
    u32 by_probability;
    u32 digit_shift;

    INLINE bool is_coarse() const { return row_sizes != nullptr; }
    INLINE SampleState& state() const { return states[blockIdx.y]; }
    INLINE float* row() const { return logits + u64(blockIdx.y) * logits_stride; }
    INLINE u32 tiles() const { return (vocab_size + TILE_ROWS - 1) / TILE_ROWS; }

    INLINE u32 blocks() const {
        constexpr u32 ROUND_TILES = PROBED_TILES * SAMPLE_THREADS / TILE_QUADS;
        return (tiles() + ROUND_TILES - 1) / ROUND_TILES * PROBED_TILES;
    }

    INLINE SamplePart& part(u32 block) const { return parts[blockIdx.y * blocks() + block]; }
};

// The same function of the key and the token as `noise` in sampling.rs: SplitMix64, then a uniform, then a Gumbel.
INLINE float gumbel(u64 key, u32 token) {
    u64 state = key + token * 0x9e3779b97f4a7c15ull;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9ull;
    state = (state ^ state >> 27) * 0x94d049bb133111ebull;
    u32 bits = (state ^ state >> 31) >> 32;
    float fraction = fminf((float(bits) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
    return -logf(-log1pf(-fraction));
}

// Scaling the noise orders the tokens as dividing the logits would, and cannot overflow at a temperature near zero.
INLINE float with_noise(const SampleRequest& request, u32 token, float logit) {
    return request.temperature > 0 ? __fadd_rn(logit, __fmul_rn(request.temperature, gumbel(request.noise, token))) : logit;
}

// An entry packs a score and its token into one integer, so that an argmax is a plain maximum. A greater entry has a
// better score, or the same score and a lower token. Zero is no token.
INLINE u64 entry_of(u32 token, float score) { return score > -infinity() ? u64(ordered_bits(score)) << 32 | ~token : 0; }
INLINE u32 token_of(u64 entry) { return ~u32(entry); }
INLINE float score_of(u64 entry) { return from_ordered_bits(entry >> 32); }
// Stands for a logit that is not finite, and beats every entry.
constexpr u64 NON_FINITE = ~0ull;

// The logits of four tokens. A token that does not exist, or that may not be sampled, has negative infinity.
struct Quad {
    u32 first;
    // How many of the four exist.
    u32 count;
    float logits[QUAD];

    // The model's own logits. If the tile does not exist, the quad is empty.
    INLINE Quad(const Sampling& args, u32 tile, u32 index_in_tile) : first(tile * TILE_ROWS + index_in_tile * QUAD) {
        count = first < args.vocab_size ? min(QUAD, args.vocab_size - first) : 0;
        float4 run = count ? load<float4>(args.row() + first) : float4{};
        float values[QUAD] = {run.x, run.y, run.z, run.w};
        UNROLL for (u32 i = 0; i < QUAD; i++) logits[i] = i < count ? values[i] : -infinity();
    }

    INLINE bool is_finite() const {
        bool finite = true;
        UNROLL for (u32 i = 0; i < QUAD; i++) finite &= i >= count || isfinite(logits[i]);
        return finite;
    }

    INLINE float max_logit() const { return fmaxf(fmaxf(logits[0], logits[1]), fmaxf(logits[2], logits[3])); }

    // Makes coarse logits into what the exact ones would be if each were off by `deviations`.
    INLINE void estimate(const Sampling& args, float deviations) {
        if (count == 0) return;
        float4 run = load<float4>(args.row_sizes + first);
        float sizes[QUAD] = {run.x, run.y, run.z, run.w};
        float offset = args.state().offset;
        float error = deviations * args.state().deviation;
        UNROLL for (u32 i = 0; i < QUAD; i++) logits[i] += offset + error * sizes[i];
    }

    INLINE void apply_biases_and_mask(const SampleRequest& request) {
        if (count == 0) return;
        // A binary search finds the first bias that is not of an earlier token.
        u32 next = 0;
        ROLLED for (u32 end = request.logit_bias_count; next < end;) {
            u32 middle = (next + end) / 2;
            if (request.logit_biases[middle].token < first) next = middle + 1;
            else end = middle;
        }
        u32 allowed = !request.allowed ? ~0u : first / 32 < request.allowed_words ? request.allowed[first / 32] : 0;
        UNROLL for (u32 i = 0; i < QUAD; i++) {
            if (next < request.logit_bias_count && request.logit_biases[next].token == first + i) {
                logits[i] = request.logit_biases[next++].apply(logits[i]);
            }
            if (!(allowed >> (first % 32 + i) & 1)) logits[i] = -infinity();
        }
    }

    // The entry of the best token by score, among those whose logit reaches `cutoff`.
    INLINE u64 best(const SampleRequest& request, float cutoff = -infinity()) const {
        u64 best = 0;
        UNROLL for (u32 i = 0; i < QUAD; i++) {
            if (logits[i] >= cutoff && logits[i] > -infinity()) {
                best = max(best, entry_of(first + i, with_noise(request, first + i, logits[i])));
            }
        }
        return best;
    }

    // The entry of the best token by logit, among those whose entry is below `limit`.
    INLINE u64 likeliest(u64 limit = NON_FINITE) const {
        u64 best = 0;
        UNROLL for (u32 i = 0; i < QUAD; i++) {
            u64 entry = entry_of(first + i, logits[i]);
            if (entry < limit) best = max(best, entry);
        }
        return best;
    }
};

// Which of its block's tiles this thread's quad is in.
INLINE u32 own_place() { return threadIdx.x / TILE_QUADS; }
INLINE u32 tile_in_place(u32 place) { return place * gridDim.x + blockIdx.x; }
INLINE Quad own_quad(const Sampling& args) { return Quad(args, tile_in_place(own_place()), threadIdx.x % TILE_QUADS); }
INLINE bool own_quad_is_exact(const Sampling& args) { return args.part(blockIdx.x).exact_tiles >> own_place() & 1; }

// The start of every kernel. The next one may start at once, since all that it does before its wait is to launch.
INLINE SampleRequest await_request(const Sampling& args) {
    wait_for_earlier_kernels();
    let_next_kernel_start();
    return args.requests[blockIdx.y];
}

// The best entry and the greatest logit of a thread, a block or a whole row.
struct Leaders {
    u64 best;
    float max_logit;

    INLINE Leaders of_block() const {
        return {block_reduce<SAMPLE_WARPS>(best, Max()), block_reduce<SAMPLE_WARPS>(max_logit, Max())};
    }

    // Takes a block's. It is true in the block that ends last, which then has the whole row's.
    INLINE bool merge(SampleState& state) {
        if (threadIdx.x == 0) {
            atomicMax(&state.merged_best, best);
            atomicMax(&state.merged_max_logit, ordered_bits(max_logit));
        }
        if (!arrives_last(&state.ticket, gridDim.x)) return false;
        best = __ldcg(&state.merged_best);
        max_logit = from_ordered_bits(__ldcg(&state.merged_max_logit));
        __syncthreads();
        if (threadIdx.x == 0) {
            state.merged_best = 0;
            state.merged_max_logit = 0;
        }
        return true;
    }

    INLINE u32 token() const { return best == NON_FINITE || best == 0 ? NONE : token_of(best); }
};

// One thread gives the request its token.
INLINE void finish(const Sampling& args, const SampleRequest& request, u32 token) {
    SampleState& state = args.state();
    Sample& sample = args.samples[request.result];
    sample.token = token;
    if (token != NONE && request.top_logprobs != NONE) sample.logprob = args.row()[token] - state.own_max_logit - state.log_total;
    state.is_done = true;
}

// Whether the logit of `entry`'s token, which is exact, reaches `cutoff`. No token has a better entry.
INLINE bool reaches(const Sampling& args, const SampleRequest& request, u64 entry, float cutoff) {
    Quad quad(args, token_of(entry) / TILE_ROWS, token_of(entry) % TILE_ROWS / QUAD);
    quad.apply_biases_and_mask(request);
    return quad.best(request, cutoff) == entry;
}

// One thread takes the leaders of the exact logits. They give the token, or start the search for a filter's cutoff.
// Every filter keeps the likeliest token, so there is no search when that one wins, as it mostly does.
INLINE void finish_or_filter(const Sampling& args, const SampleRequest& request, Leaders leaders) {
    if (leaders.token() == NONE || !request.has_filter() || reaches(args, request, leaders.best, leaders.max_logit)) {
        return finish(args, request, leaders.token());
    }
    SampleState& state = args.state();
    state.is_done = false;
    state.max_logit = leaders.max_logit;
    UNROLL for (u32 side = 0; side < SIDES; side++) state.cutoff[side] = -infinity();
}
