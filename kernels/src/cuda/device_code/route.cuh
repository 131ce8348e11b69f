// The MoE router: takes each token's top experts, and sorts them by expert into the groups of the grouped GEMMs.
//
// An assignment is one token at one of its experts, and is numbered `token * experts_per_token + rank`. The sort gives
// each assignment a slot. All of it happens on the GPU, so a step never waits for the host and fits in a CUDA graph.
#pragma once
#include "gemm.cuh"
#include "norm.cuh"

constexpr u32 MAX_EXPERTS = 128;
constexpr u32 LANE_EXPERTS = MAX_EXPERTS / WARP;

struct Route {
    Norm norm;
    // The router's matrix and bias, in BF16.
    const u8* router;
    const u16* bias;
    // Indexed [token][expert].
    float* logits;
    // These two are indexed by assignment.
    u32* top_experts;
    float* routing_weights;
    // These two are indexed by slot, and give its token and its assignment.
    u32* sources;
    u32* assignments;
    Group* groups;
    u32* group_count;
    // Grows by the number of experts that any token chose.
    u64* experts_read;
    // For `arrives_last`.
    u32* ticket;
    u32 experts;
    u32 logits_stride;
    u32 experts_per_token;
    // The most slots that a block of the experts' GEMM takes.
    u32 group_slots;
};

// A warp finds a token's top experts, with ties to the lowest, and weights them by the softmax of their logits alone.
// Even NaN logits give distinct experts that exist, so the GEMMs never read out of bounds.
INLINE void choose_experts(const Route& args, u32 token) {
    // The logits become integers, which a warp reduces in one instruction. Zero marks an expert that is out.
    u32 keys[LANE_EXPERTS];
    UNROLL for (u32 i = 0; i < LANE_EXPERTS; i++) {
        u32 expert = lane_id() * LANE_EXPERTS + i;
        // Another SM may have written the logits, so they are read from L2 and not from L1.
        keys[i] = expert < args.experts ? max(ordered_bits(__ldcg(args.logits + token * args.logits_stride + expert)), 1u) : 0;
    }

    // Lane r keeps the expert of rank r.
    u32 own_expert = 0;
    float own_logit = -infinity();
    ROLLED for (u32 rank = 0; rank < args.experts_per_token; rank++) {
        u32 best_key = __reduce_max_sync(ALL_LANES, max(max(keys[0], keys[1]), max(keys[2], keys[3])));
        u32 expert = ~0u;
        UNROLL for (u32 i = 0; i < LANE_EXPERTS; i++) {
            expert = min(expert, keys[i] == best_key ? lane_id() * LANE_EXPERTS + i : ~0u);
        }
        expert = __reduce_min_sync(ALL_LANES, expert);
        // Indexing `keys` by a variable would move it from registers to local memory.
        UNROLL for (u32 i = 0; i < LANE_EXPERTS; i++) keys[i] = lane_id() * LANE_EXPERTS + i == expert ? 0 : keys[i];
        if (lane_id() == rank) {
            own_expert = expert;
            own_logit = from_ordered_bits(best_key);
        }
    }

    float weight = expf(own_logit - __shfl_sync(ALL_LANES, own_logit, 0));
    float total = warp_reduce(weight, Add());
    if (lane_id() < args.experts_per_token) {
        args.top_experts[token * args.experts_per_token + lane_id()] = own_expert;
        args.routing_weights[token * args.experts_per_token + lane_id()] = weight / total;
    }
}

// Writes the groups, with a thread for each expert. It also turns each warp's count of each expert into that warp's
// first slot for the expert.
INLINE void lay_out_groups(const Route& args, u32 (&counts)[NORM_WARPS][MAX_EXPERTS]) {
    u32 expert = threadIdx.x;
    bool exists = expert < args.experts;
    u32 load = 0;
    UNROLL for (u32 warp = 0; warp < NORM_WARPS; warp++) load += exists ? counts[warp][expert] : 0;
    u32 groups = (load + args.group_slots - 1) / args.group_slots;
    // One scan counts the slots, the groups and the experts in use, in fields of 24 bits.
    constexpr u32 FIELD = (1 << 24) - 1;
    u64 before = block_exclusive_sum<NORM_WARPS>(load | u64(groups) << 24 | u64(load > 0) << 48);
    u32 slot = before & FIELD;
    u32 group = before >> 24 & FIELD;
    // The last thread has no expert, so all of them come before it.
    static_assert(MAX_EXPERTS < NORM_THREADS);
    if (threadIdx.x == NORM_THREADS - 1) {
        *args.group_count = group;
        atomicAdd(args.experts_read, before >> 48);
    }
    if (load == 0) return;
    ROLLED for (u32 done = 0; done < load; done += args.group_slots) {
        args.groups[group++] = {expert, slot + done, min(args.group_slots, load - done), 0};
    }
    UNROLL for (u32 warp = 0; warp < NORM_WARPS; warp++) {
        u32 count = counts[warp][expert];
        counts[warp][expert] = slot;
        slot += count;
    }
}

// One block sorts the assignments by expert, with a counting sort in which each warp has a run of them. The sort is
// stable, so the slots do not depend on how the warps were scheduled.
INLINE void sort_assignments(const Route& args, u32 tokens) {
    constexpr u32 NO_EXPERT = ~0u;
    __shared__ u32 counts[NORM_WARPS][MAX_EXPERTS];
    u32* own = counts[warp_id()];
    u32 total = tokens * args.experts_per_token;
    u32 run = (total + NORM_THREADS - 1) / NORM_THREADS * WARP;
    u32 first = uniform_warp_id() * run;
    u32 end = min(first + run, total);

    // The lanes call `visit` together, with consecutive assignments and their experts. The rest of the GPU waits for
    // this one block, so it loads several rounds at once.
    auto for_own_assignments = [&](auto visit) {
        constexpr u32 ROUNDS = 8;
        ROLLED for (u32 start = first; start < end; start += ROUNDS * WARP) {
            auto at = [&](u32 round) { return start + round * WARP + lane_id(); };
            u32 experts[ROUNDS];
            UNROLL for (u32 round = 0; round < ROUNDS; round++) {
                experts[round] = at(round) < end ? __ldcg(args.top_experts + at(round)) : NO_EXPERT;
            }
            UNROLL for (u32 round = 0; round < ROUNDS; round++) {
                if (start + round * WARP >= end) break;
                visit(at(round), experts[round]);
            }
        }
    };

    // Count.
    UNROLL for (u32 i = 0; i < LANE_EXPERTS; i++) own[i * WARP + lane_id()] = 0;
    __syncthreads();
    for_own_assignments([&](u32, u32 expert) {
        if (expert != NO_EXPERT) atomicAdd(own + expert, 1);
    });
    __syncthreads();

    // Scan.
    lay_out_groups(args, counts);
    __syncthreads();

    // Scatter. Lanes with the same expert take its next slots in the order of the lanes, which an atomic would not give.
    for_own_assignments([&](u32 assignment, u32 expert) {
        u32 same_expert = __match_any_sync(ALL_LANES, expert);
        u32 before = __popc(same_expert & ((1u << lane_id()) - 1));
        if (expert != NO_EXPERT) {
            args.sources[own[expert] + before] = assignment / args.experts_per_token;
            args.assignments[own[expert] + before] = assignment;
        }
        __syncwarp();
        if (expert != NO_EXPERT && before == 0) own[expert] += __popc(same_expert);
        __syncwarp();
    });
}

// For logits that a GEMM has made. A warp has one token, and the block that ends last sorts.
KERNEL(NORM_THREADS, 4) route_from_logits(const Route args) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    u32 tokens = *args.norm.row_count;
    u32 token = blockIdx.x * NORM_WARPS + warp_id();
    if (token < tokens) choose_experts(args, token);
    if (arrives_last(args.ticket, gridDim.x)) sort_assignments(args, tokens);
}

// A thread's part of a third of a tile of the router. A line is two columns of 16 experts, and four lanes read it.
struct RouterLines {
    static constexpr u32 BLOCK_LINES = NORM_THREADS / 4;
    static constexpr u32 COUNT = MAX_HIDDEN / 2 / BLOCK_LINES / 3;

    u32 first_line;
    uint4 words[COUNT];

    INLINE RouterLines(const u8* tile, u32 third, u32 hidden) : first_line(third * COUNT * BLOCK_LINES + threadIdx.x / 4) {
        UNROLL for (u32 index = 0; index < COUNT; index++) {
            u32 line = first_line + index * BLOCK_LINES;
            words[index] = line < hidden / 2 ? load<uint4>(tile + line * LINE_BYTES + threadIdx.x % 4 * 16) : uint4{};
        }
    }

    // The dot products of four experts. `inputs` has MAX_HIDDEN values.
    INLINE float4 multiply(const float* inputs) const {
        float4 sums = {};
        UNROLL for (u32 index = 0; index < COUNT; index++) {
            float2 input = load<float2>(inputs + 2 * (first_line + index * BLOCK_LINES));
            auto term = [&](u32 pair) { return low_bf16(pair) * input.x + high_bf16(pair) * input.y; };
            sums = sums + float4{term(words[index].x), term(words[index].y), term(words[index].z), term(words[index].w)};
        }
        return sums;
    }
};

// The norm, the router's logits, the top experts and the sort in one launch. That suits few tokens, where three
// launches would be mostly latency. A block has one token and one tile of 16 experts.
KERNEL(NORM_THREADS, 2) route_fused(const Route args) {
    __shared__ __align__(16) float inputs[MAX_HIDDEN];
    __shared__ float partial[NORM_WARPS][TILE_ROWS];
    let_next_kernel_start();
    const Norm& norm = args.norm;
    u32 tokens = *norm.row_count;
    u32 token = blockIdx.y;
    if (token >= tokens) return wait_for_earlier_kernels();
    u32 tile_bytes = 2 * TILE_ROWS * norm.hidden;
    const u8* tile = args.router + u64(blockIdx.x) * tile_bytes;
    u32 expert = blockIdx.x * TILE_ROWS + threadIdx.x;
    bool has_expert = threadIdx.x < TILE_ROWS && expert < args.experts;

    // The experts' weights cannot be fetched until this kernel ends, so the memory idles while it runs. To be short, it
    // loads as much of its own weights as its registers hold before it waits, and brings the rest into L2.
    RouterLines first(tile, 0, norm.hidden);
    RouterLines second(tile, 1, norm.hidden);
    RowShare weights = norm.load_share(norm.weights);
    float bias = has_expert ? low_bf16(args.bias[expert]) : 0;
    u32 loaded_bytes = 2 * RouterLines::COUNT * RouterLines::BLOCK_LINES * LINE_BYTES;
    u32 own_line = loaded_bytes + CACHE_LINE * threadIdx.x;
    if (token == 0 && own_line < tile_bytes) prefetch(tile + own_line);
    wait_for_earlier_kernels();

    // The norm's scale is applied to the dot products afterwards. The barriers of its sum also publish `inputs`.
    RowShare residual = norm.load_share(norm.residual + u64(token) * norm.hidden);
    UNROLL for (u32 quad = 0; quad < NORM_QUADS; quad++) store(inputs + norm.column_of(quad), residual.quads[quad] * weights.quads[quad]);
    float inverse_rms = norm.inverse_rms(residual);
    if (blockIdx.x == 0) norm.write_normed(token, residual, inverse_rms, weights);
    float4 sums = first.multiply(inputs);
    RouterLines third(tile, 2, norm.hidden);
    sums = sums + second.multiply(inputs);
    sums = sums + third.multiply(inputs);

    // The sums are reduced over the lanes that have the same four experts, and then over the warps.
    float own[4] = {sums.x, sums.y, sums.z, sums.w};
    UNROLL for (u32 i = 0; i < 4; i++) {
        UNROLL for (u32 distance = 4; distance < WARP; distance *= 2) own[i] += __shfl_xor_sync(ALL_LANES, own[i], distance);
        if (lane_id() < 4) partial[warp_id()][4 * lane_id() + i] = own[i];
    }
    __syncthreads();
    if (has_expert) {
        float sum = 0;
        UNROLL for (u32 warp = 0; warp < NORM_WARPS; warp++) sum += partial[warp][threadIdx.x];
        args.logits[token * args.logits_stride + expert] = sum * inverse_rms + bias;
    }

    // The block that ends last has every logit, and does the rest.
    if (!arrives_last(args.ticket, gridDim.x * tokens)) return;
    ROLLED for (u32 token = warp_id(); token < tokens; token += NORM_WARPS) choose_experts(args, token);
    sort_assignments(args, tokens);
}
