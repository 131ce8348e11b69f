// Flash attention on tensor cores, one page of the KV cache at a time. A block has one task and one KV head.
//
// The 16 rows of a warp's mma are the eight query heads of two tokens, so each page is read once for all of them.
// Decoding runs the same code with only one warp computing. That is ample, since its limit is the SM's share of the
// memory's bandwidth, and all eight warps fetch.
#pragma once
#include "attention.cuh"
#include "tensor_cores.cuh"

constexpr u32 FLASH_THREADS = TASK_TOKENS / 2 * WARP;
// One KV head's share of a page, in BF16, is 64 rows of keys and then 64 rows of values.
constexpr u32 PAGE_ROW_BYTES = 2 * HEAD_DIM;
constexpr u32 FLASH_PAGE_BYTES = 2 * PAGE_TOKENS * PAGE_ROW_BYTES;
// The keys of one update of the softmax. A whole page's scores would take too many registers for two blocks on an SM.
constexpr int STEP_KEYS = 32;
// A partial result is a head's weighted values, then its maximum score and total weight, then padding to 16 bytes.
constexpr u32 PARTIAL_FLOATS = HEAD_DIM + 4;
// Stands for no score. Unlike negative infinity, it can be subtracted from itself.
constexpr float NO_SCORE = -1e30f;

// Where a chunk of a row lies in a page in shared memory. ldmatrix reads the same chunk of eight consecutive rows, and
// a row is as wide as all the banks, so without the XOR all eight would conflict.
INLINE u32 page_offset(u32 row, u32 chunk) { return row * PAGE_ROW_BYTES + (chunk ^ row % 8) * CHUNK; }

// A warp's online softmax, in base 2, which the GPU exponentiates in one instruction.
//
// A lane has one query head of two tokens. In arrays of two, and in the halves of a float4, the first is for the warp's
// first token. The four lanes of a group share the head's keys and dimensions.
struct OnlineSoftmax {
    // The scores of one step, eight keys to an mma.
    using Scores = float4[STEP_KEYS / 8];

    uint4 queries[HEAD_DIM / 16];
    float4 weighted[HEAD_DIM / 8];
    float max_score[2];
    // Each lane has the total of its own keys only, which saves shuffles until the end.
    float total[2];

    // Scores = Q times the transpose of K.
    INLINE void score_keys(Scores& scores, const u8* keys) const {
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u8* own = keys + (page_offset(lane_id() % 8, lane_id() / 8) ^ 4 * half * CHUNK);
            UNROLL for (u32 eight = 0; eight < STEP_KEYS / 8; eight++) {
                uint4 operand = load_matrices(own + 8 * eight * PAGE_ROW_BYTES);
                mma_bf16(scores[eight], queries[2 * half], operand.x, operand.y);
                mma_bf16(scores[eight], queries[2 * half + 1], operand.z, operand.w);
            }
        }
    }

    // The causal mask and the sliding window. Each token sees the keys from `first` up to `end`, which count from the
    // step's first key and may lie outside the step.
    static INLINE void mask_scores(Scores& scores, const int (&first)[2], const int (&end)[2]) {
        UNROLL for (u32 eight = 0; eight < STEP_KEYS / 8; eight++) {
            auto mask = [&](float& score, u32 token, u32 odd) {
                // The lane's offset goes on the right, so that the left of each comparison is a constant.
                int key = 8 * eight + odd;
                int lane_offset = 2 * lane_in_group();
                if (key < first[token] - lane_offset || key >= end[token] - lane_offset) score = -infinity();
            };
            mask(scores[eight].x, 0, 0);
            mask(scores[eight].y, 0, 1);
            mask(scores[eight].z, 1, 0);
            mask(scores[eight].w, 1, 1);
        }
    }

    // Raises the running maximum to cover `scores`, and scales down what was summed under the old one.
    INLINE void raise_maximum(const Scores& scores) {
        float step_max[2] = {-infinity(), -infinity()};
        UNROLL for (float4 four : scores) {
            step_max[0] = fmaxf(step_max[0], fmaxf(four.x, four.y));
            step_max[1] = fmaxf(step_max[1], fmaxf(four.z, four.w));
        }
        float rescale[2];
        UNROLL for (u32 token = 0; token < 2; token++) {
            float new_max = fmaxf(max_score[token], warp_reduce<4>(step_max[token], Max()) * LOG2_E);
            // This is exactly one if nothing changed, so that keys which a token cannot see leave its bits alone.
            rescale[token] = new_max == max_score[token] ? 1.0f : fast_exp2(max_score[token] - new_max);
            max_score[token] = new_max;
            total[token] = __fmul_rn(total[token], rescale[token]);
        }
        UNROLL for (float4& sums : weighted) sums = sums * float4{rescale[0], rescale[0], rescale[1], rescale[1]};
    }

    // Weighted += P times V. An mma leaves its sums in the lanes where the next wants its A operand, so the weights
    // never leave their registers.
    INLINE void add_values(const Scores& scores, const u8* keys) {
        UNROLL for (u32 sixteen = 0; sixteen < STEP_KEYS / 16; sixteen++) {
            auto weigh = [&](float even, float odd, u32 token) {
                even = fast_exp2(fmaf(even, LOG2_E, -max_score[token]));
                odd = fast_exp2(fmaf(odd, LOG2_E, -max_score[token]));
                total[token] += even + odd;
                return to_bf16x2(even, odd);
            };
            float4 low = scores[2 * sixteen];
            float4 high = scores[2 * sixteen + 1];
            uint4 weights = {weigh(low.x, low.y, 0), weigh(low.z, low.w, 1), weigh(high.x, high.y, 0), weigh(high.z, high.w, 1)};
            UNROLL for (u32 chunk = 0; chunk < HEAD_DIM / 8; chunk += 2) {
                const u8* own = keys + (page_offset(lane_id() % 16, lane_id() / 16) ^ chunk * CHUNK);
                uint4 values = load_matrices_transposed(own + (PAGE_TOKENS + 16 * sixteen) * PAGE_ROW_BYTES);
                mma_bf16(weighted[chunk], weights, values.x, values.y);
                mma_bf16(weighted[chunk + 1], weights, values.z, values.w);
            }
        }
    }

    // One step. `keys` is its first row of keys, and its values lie a page's tokens further on.
    template <bool MASKED> INLINE void add_keys(const u8* keys, const int (&first)[2], const int (&end)[2]) {
        Scores scores = {};
        score_keys(scores, keys);
        if constexpr (MASKED) mask_scores(scores, first, end);
        raise_maximum(scores);
        add_values(scores, keys);
    }

    // Adds a page, and moves `first` and `end` on to the next. Only a page at the edge of what a token sees pays for masks.
    INLINE void add_page(const u8* page, int (&first)[2], int (&end)[2]) {
        auto advance = [&](int keys) {
            UNROLL for (u32 token = 0; token < 2; token++) {
                first[token] -= keys;
                end[token] -= keys;
            }
        };
        // On sm_100 a second loop would make the FP8 kernel spill registers.
        if (__CUDA_ARCH__ != 1000 && first[1] <= 0 && end[0] >= int(PAGE_TOKENS)) {
            ROLLED for (u32 key = 0; key < PAGE_TOKENS; key += STEP_KEYS) {
                add_keys<false>(page + key * PAGE_ROW_BYTES, first, end);
            }
            advance(PAGE_TOKENS);
            return;
        }
        ROLLED for (u32 key = 0; key < PAGE_TOKENS; key += STEP_KEYS) {
            if (first[0] < STEP_KEYS && end[1] > 0) add_keys<true>(page + key * PAGE_ROW_BYTES, first, end);
            advance(STEP_KEYS);
        }
    }
};

// `row` is `token * GQA_GROUP + head`.
INLINE float* partial_at(const Attention& args, const AttentionTask& task, u32 kv_head, u32 part, u32 row) {
    u32 block = (task.first_partial + part) * args.kv_cache.kv_heads + kv_head;
    return args.partials + (block * TASK_TOKENS * GQA_GROUP + row) * PARTIAL_FLOATS;
}

// Merges the parts of a split task. Whichever block ends last does it, but always in the order of the parts, so the
// bits repeat. Other SMs wrote them, so they are read from L2 and not from L1.
INLINE void merge_parts(const Attention& args, const AttentionTask& task, u32 kv_head) {
    // The rest of the GPU waits for this block, so it has this many parts' loads in flight together.
    constexpr u32 MERGED_AT_ONCE = 8;
    // An item is four dimensions of one head of one token.
    ROLLED for (u32 item = threadIdx.x; item < task.tokens * GQA_GROUP * HEAD_DIM / 4; item += FLASH_THREADS) {
        u32 row = item / (HEAD_DIM / 4);
        u32 dimension = item % (HEAD_DIM / 4) * 4;
        float max_score = NO_SCORE;
        float total = 0;
        float4 weighted = {};
        ROLLED for (u32 first = 0; first < task.parts; first += MERGED_AT_ONCE) {
            float2 max_and_total[MERGED_AT_ONCE];
            float4 values[MERGED_AT_ONCE];
            float new_max = max_score;
            UNROLL for (u32 index = 0; index < MERGED_AT_ONCE; index++) {
                const float* partial = partial_at(args, task, kv_head, first + index, row);
                bool exists = first + index < task.parts;
                max_and_total[index] = exists ? __ldcg(reinterpret_cast<const float2*>(partial + HEAD_DIM)) : float2{NO_SCORE, 0};
                values[index] = exists ? __ldcg(reinterpret_cast<const float4*>(partial + dimension)) : float4{};
            }
            UNROLL for (float2 part : max_and_total) new_max = fmaxf(new_max, part.x);
            float rescale = fast_exp2(max_score - new_max);
            weighted = weighted * rescale;
            total *= rescale;
            max_score = new_max;
            UNROLL for (u32 index = 0; index < MERGED_AT_ONCE; index++) {
                float part_scale = fast_exp2(max_and_total[index].x - new_max);
                weighted = weighted + values[index] * part_scale;
                total += max_and_total[index].y * part_scale;
            }
        }
        u16* output = args.output + args.head_start(task.output_row + row / GQA_GROUP, kv_head * GQA_GROUP + row % GQA_GROUP);
        store(output + dimension, to_bf16x4(weighted * __fdividef(1.0f, total)));
    }
}

// Writes a warp's outputs, or its partial results if the task is one of several parts.
INLINE void write_results(const Attention& args, const AttentionTask& task, u32 kv_head, const OnlineSoftmax& softmax) {
    UNROLL for (u32 index = 0; index < 2; index++) {
        u32 token = 2 * warp_id() + index;
        u32 dimension = 2 * lane_in_group();
        if (token >= task.tokens) break;
        float total = warp_reduce<4>(softmax.total[index], Add());
        float inverse = __fdividef(1.0f, total);
        float* partial = partial_at(args, task, kv_head, task.part, token * GQA_GROUP + lane_group());
        u16* output = args.output + args.head_start(task.output_row + token, kv_head * GQA_GROUP + lane_group());
        if (task.parts > 1 && dimension == 0) store(partial + HEAD_DIM, float2{softmax.max_score[index], total});
        UNROLL for (u32 chunk = 0; chunk < HEAD_DIM / 8; chunk++) {
            float4 sums = softmax.weighted[chunk];
            float2 own = index == 0 ? float2{sums.x, sums.y} : float2{sums.z, sums.w};
            if (task.parts > 1) {
                store(partial + 8 * chunk + dimension, own);
            } else {
                store(output + 8 * chunk + dimension, to_bf16x2(own.x * inverse, own.y * inverse));
            }
        }
    }
}

INLINE void flash_epilogue(const Attention& args, const OnlineSoftmax& softmax) {
    // The block's number is read afresh, in a way that the compiler cannot see through. Otherwise it would hold the
    // task in registers through the main loop, which has none to spare.
    u32 block;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
    const AttentionTask task = args.task_of(block);
    u32 kv_head = args.kv_head_of(block);
    write_results(args, task, kv_head, softmax);
    if (task.parts > 1 && arrives_last(args.tickets + task.first_partial * args.kv_cache.kv_heads + kv_head, task.parts)) {
        merge_parts(args, task, kv_head);
    }
}

// The block converts an FP8 page to BF16 once, for all its warps, and swizzles it on the way.
INLINE void widen_fp8_page(u8* widened, const u8* page) {
    UNROLL for (u32 round = 0; round < FLASH_PAGE_BYTES / CHUNK / FLASH_THREADS; round++) {
        u32 chunk = round * FLASH_THREADS + threadIdx.x;
        uint2 codes = load<uint2>(page + 8 * chunk);
        uint2 low = e4m3x4_to_bf16x4(codes.x);
        uint2 high = e4m3x4_to_bf16x4(codes.y);
        store(widened + page_offset(chunk / 8, chunk % 8), uint4{low.x, low.y, high.x, high.y});
    }
}

template <u32 VALUE_BYTES> INLINE void flash_attention(const Attention& args) {
    // A cp.async stage holds one page. FP8 has four, and then a page in BF16 to widen them into. Either way the block
    // has 48 KiB, so two fit on an SM.
    constexpr u32 STAGES = VALUE_BYTES == 2 ? 3 : 4;
    constexpr u32 STAGE_BYTES = FLASH_PAGE_BYTES / 2 * VALUE_BYTES;
    constexpr u32 ROW_CHUNKS = HEAD_DIM * VALUE_BYTES / CHUNK;
    // In a round, the block's threads copy consecutive chunks, so their reads coalesce.
    constexpr u32 ROUNDS = STAGE_BYTES / CHUNK / FLASH_THREADS;

    // The tasks and the block tables come from the host, so they can be read while the QKV projection still runs.
    let_next_kernel_start();
    const AttentionTask task = args.task_of(blockIdx.x);
    if (task.tokens == 0) return wait_for_earlier_kernels();
    u32 kv_head = args.kv_head_of(blockIdx.x);
    u32 first_page_start = task.first_key / PAGE_TOKENS * PAGE_TOKENS;
    u32 table_index = task.first_page;
    u32 next_page = args.block_tables[table_index];
    float sink = args.sinks[kv_head * GQA_GROUP + lane_group()] * LOG2_E;

    int unfetched_keys = task.end_key - first_page_start;
    int own_row = threadIdx.x / ROW_CHUNKS;
    u32 own_offset = VALUE_BYTES == 2 ? page_offset(own_row, threadIdx.x % ROW_CHUNKS) : threadIdx.x * CHUNK;
    // Keys and values outside the task become zeros. They may never have been written, and no weight cancels a NaN.
    auto fetch_page = [&](u32 stage, int skipped_keys) {
        if (unfetched_keys > 0) {
            const u8* page = args.kv_cache.start + next_page * args.kv_cache.page_bytes;
            const u8* from = page + (kv_head * STAGE_BYTES + threadIdx.x * CHUNK);
            UNROLL for (u32 round = 0; round < ROUNDS; round++) {
                int key = own_row + round * (FLASH_THREADS / ROW_CHUNKS) % PAGE_TOKENS;
                int offset = round * FLASH_THREADS * CHUNK;
                copy_chunk(dynamic_shared + stage + own_offset + offset, from + offset, key >= skipped_keys && key < unfetched_keys);
            }
        }
        unfetched_keys -= PAGE_TOKENS;
        // The block table is read one page ahead, so that the next copy does not wait for its address.
        if (unfetched_keys > 0) next_page = args.block_tables[++table_index];
        commit_copies();
    };

    // The QKV projection may still be writing to the first page, so it cannot be copied yet. But it can come into L2,
    // a cache line to a thread, and then does not wait behind the next GEMM's weights.
    if (CACHE_LINE * threadIdx.x < STAGE_BYTES) {
        prefetch(args.kv_cache.start + next_page * args.kv_cache.page_bytes + (kv_head * STAGE_BYTES + CACHE_LINE * threadIdx.x));
    }
    wait_for_earlier_kernels();
    UNROLL for (u32 index = 0; index < STAGES - 1; index++) {
        fetch_page(index * STAGE_BYTES, index == 0 ? task.first_key - first_page_start : 0);
    }

    // While those pages are on their way, each warp sets up its two tokens. A warp with only one computes it twice.
    u32 warp = uniform_warp_id();
    bool has_tokens = 2 * warp < task.tokens;
    OnlineSoftmax softmax = {};
    // The keys that each token sees, counted from the start of the next page.
    int first[2];
    int end[2];
    const u16* queries[2];
    UNROLL for (u32 index = 0; index < 2; index++) {
        u32 token = min(2 * warp + index, task.tokens - 1);
        u32 position = task.position + token;
        first[index] = max(args.first_visible(position), task.first_key) - first_page_start;
        end[index] = min(position + 1, task.end_key) - first_page_start;
        u64 head_start = args.head_start(task.query_row + token, kv_head * GQA_GROUP + lane_group());
        queries[index] = args.queries + head_start + 2 * lane_in_group();
        // The sink must count once, so only one lane of the first part starts with its weight.
        softmax.max_score[index] = task.part == 0 ? sink : NO_SCORE;
        softmax.total[index] = task.part == 0 && lane_in_group() == 0;
    }
    UNROLL for (u32 step = 0; step < HEAD_DIM / 16; step++) {
        auto pair = [&](u32 index, u32 offset) { return load<u32>(queries[index] + 16 * step + offset); };
        if (has_tokens) softmax.queries[step] = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
    }

    // Fetching runs STAGES - 1 pages ahead, so its count also tells when the loop is done, and saves a register.
    u32 stage = 0;
    ROLLED while (unfetched_keys > -int((STAGES - 1) * PAGE_TOKENS)) {
        // One barrier does for two: this page has arrived for every warp, and every warp is done with the last one.
        await_copies<STAGES - 2>();
        __syncthreads();
        u32 spent_stage = (stage == 0 ? STAGES * STAGE_BYTES : stage) - STAGE_BYTES;
        fetch_page(spent_stage, 0);
        u8* page = dynamic_shared + stage;
        stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
        if constexpr (VALUE_BYTES == 1) {
            u8* widened = dynamic_shared + STAGES * STAGE_BYTES;
            widen_fp8_page(widened, page);
            __syncthreads();
            page = widened;
        }
        if (has_tokens) softmax.add_page(page, first, end);
    }

    flash_epilogue(args, softmax);
}

KERNEL(FLASH_THREADS, 2) flash_attention_bf16(const Attention args) { flash_attention<2>(args); }
KERNEL(FLASH_THREADS, 2) flash_attention_fp8(const Attention args) { flash_attention<1>(args); }
