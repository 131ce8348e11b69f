// Finds the cutoff of top_k, top_p and min_p, and draws the token from those that it leaves.
//
// The cutoff is the greatest logit such that it and those above it weigh enough. A token weighs one for top_k, and its
// probability for top_p. A radix search finds it a byte at a time, with one launch and one histogram for each byte.
// The weights are integers, so the order of the atomics cannot matter.
#pragma once
#include "sampling.cuh"

static_assert(RADIX == SAMPLE_THREADS, "a thread has one bin");

// While some logits are coarse, the cutoff can only be bracketed.
INLINE u32 sides_of(const Sampling& args) { return args.is_coarse() ? SIDES : 1; }
INLINE bool is_first_digit(const Sampling& args) { return args.digit_shift + RADIX_BITS == 32; }

// Adds this block's tokens to the histogram of the next digit, if their logits start with the digits found so far.
INLINE void add_to_histogram(const Sampling& args, const SampleRequest& request, u32 side) {
    // A 64-bit atomic on shared memory is a loop that retries, so a weight is added as two limbs of 32 bits.
    constexpr u32 LIMB_BITS = 20;
    __shared__ u32 low_limbs[RADIX], high_limbs[RADIX];
    low_limbs[threadIdx.x] = high_limbs[threadIdx.x] = 0;
    __syncthreads();

    SampleState& state = args.state();
    Quad quad = own_quad(args);
    float error = request.top_k > 0 ? args.top_k_error : args.top_p_error;
    if (!own_quad_is_exact(args)) quad.estimate(args, side == 0 ? -error : error);
    quad.apply_biases_and_mask(request);
    u32 prefix = is_first_digit(args) ? 0 : state.prefix[side];
    // This is top_k's cutoff during the search for top_p's.
    float floor = state.cutoff[side];
    UNROLL for (float logit : quad.logits) {
        u32 digits = ordered_bits(logit) >> args.digit_shift;
        if (digits / RADIX != prefix || logit < floor || logit == -infinity()) continue;
        // A probability is in fixed point. With 39 bits for it, the sum over 2^23 tokens still fits.
        u64 weight = args.by_probability ? u64(expf((logit - state.max_logit) / request.temperature) * 0x1p39f) : 1;
        if (weight) atomicAdd(&low_limbs[digits % RADIX], u32(weight % (1 << LIMB_BITS)));
        if (weight >> LIMB_BITS) atomicAdd(&high_limbs[digits % RADIX], u32(weight >> LIMB_BITS));
    }
    __syncthreads();
    u64 weight = low_limbs[threadIdx.x] + (u64(high_limbs[threadIdx.x]) << LIMB_BITS);
    if (weight) atomicAdd(&state.bins[side][threadIdx.x], weight);
}

INLINE u64 total_weight(const Sampling& args, u32 side) {
    return block_reduce<SAMPLE_WARPS>(__ldcg(&args.state().bins[side][threadIdx.x]), Add());
}

// The digit is that of the bin in which the wanted weight is reached, counting from the top. The totals count only for
// the first digit. After top_k, top_p takes its share of the other side's, for the reason in cpu/sampler/cutoff.rs.
INLINE void choose_digit(const Sampling& args, const SampleRequest& request, u32 side, u64 total, u64 other_total) {
    SampleState& state = args.state();
    u32 digit = RADIX - 1 - threadIdx.x;
    u64 weight = __ldcg(&state.bins[side][digit]);
    state.bins[side][digit] = 0;
    u32 prefix = 0;
    u64 wanted;
    if (is_first_digit(args)) {
        wanted = min(args.by_probability ? max(u64(request.top_p * (request.top_k > 0 ? other_total : total)), 1ull) : u64(request.top_k), total);
    } else {
        prefix = state.prefix[side];
        wanted = state.wanted[side];
    }
    u64 above = block_exclusive_sum<SAMPLE_WARPS>(weight);
    if (above >= wanted || above + weight < wanted) return;
    prefix = prefix * RADIX + digit;
    state.prefix[side] = prefix;
    state.wanted[side] = wanted - above;
    if (args.digit_shift == 0) state.cutoff[side] = from_ordered_bits(prefix);
}

KERNEL(SAMPLE_THREADS, 4) sample_select(const Sampling args) {
    const SampleRequest request = await_request(args);
    bool has_this_filter = args.by_probability ? request.top_p < 1 : request.top_k > 0;
    if (!has_this_filter || args.state().is_done) return;
    ROLLED for (u32 side = 0; side < sides_of(args); side++) add_to_histogram(args, request, side);
    if (!arrives_last(&args.state().ticket, gridDim.x)) return;
    u64 first_total = is_first_digit(args) ? total_weight(args, 0) : 0;
    u64 last_total = is_first_digit(args) && args.is_coarse() ? total_weight(args, SIDES - 1) : first_total;
    ROLLED for (u32 side = 0; side < sides_of(args); side++) {
        choose_digit(args, request, side, side == 0 ? first_total : last_total, side == 0 ? last_total : first_total);
    }
}

// Draws from the exact logits that may pass the filter. The winner must be certain to pass it, and to beat every token
// whose logit is still coarse. If it is not, the bar is taken away, so that the next `sample_rescore` leaves no doubt.
KERNEL(SAMPLE_THREADS, 4) sample_filtered(const Sampling args) {
    const SampleRequest request = await_request(args);
    SampleState& state = args.state();
    if (state.is_done) return;
    float min_p_cutoff = __fadd_rn(state.max_logit, __fmul_rn(request.temperature, request.log_min_p));
    float lowered = fmaxf(state.cutoff[0], min_p_cutoff);
    float raised = fmaxf(state.cutoff[sides_of(args) - 1], min_p_cutoff);

    Leaders leaders = {0, -infinity()};
    if (own_quad_is_exact(args)) {
        Quad quad = own_quad(args);
        quad.apply_biases_and_mask(request);
        leaders.best = quad.best(request, fminf(lowered, raised));
    }
    leaders = leaders.of_block();
    if (!leaders.merge(state) || threadIdx.x != 0) return;

    u32 token = leaders.token();
    if (!args.is_coarse() || state.min_score == -infinity()) return finish(args, request, token);
    if (token != NONE && score_of(leaders.best) >= state.min_score && reaches(args, request, leaders.best, fmaxf(lowered, raised))) {
        return finish(args, request, token);
    }
    state.min_score = -infinity();
}
