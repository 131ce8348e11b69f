// What every GEMM kernel is given, and how a block finds its work. The epilogues are in gemm_epilogues.cuh.
//
// "Row" and "column" mean those of the weight matrix, so a row is an output feature. The other dimension is the slot:
// a token of the batch in a dense GEMM, and a token at one of its experts in the experts' grouped GEMM.
#pragma once
#include "kv_cache.cuh"
#include "layout.cuh"

// Consecutive slots that meet the same weights, and that are few enough for one block.
struct __align__(16) Group {
    u32 expert;
    u32 first;
    u32 count;
    // This makes a group one load.
    u32 padding;
};

// What a block computes: its group's slots, times one run of the matrix's rows.
struct BlockWork {
    u32 expert;
    u32 first;
    u32 count;
    u32 row_block;
};

// The groups of a dense GEMM that take each run of rows together. See `Gemm::dense_work`.
constexpr u32 BAND_GROUPS = 8;

// What happens to the sums after the bias. It is fused into the GEMM, so the sums make no trip through memory.
enum Epilogue : u32 {
    // Stores F32, indexed [slot][row].
    STORE,
    // Adds to the F32 that is there, which is the residual stream.
    ACCUMULATE,
    // Applies RoPE to queries and keys. Queries go to `output`, and keys and values to the KV cache.
    QKV,
    // Each gate and the up beside it give one activation.
    SWIGLU,
    // Multiplies by the routing weight and stores BF16, indexed [assignment][row]. route.cuh defines assignments.
    WEIGHTED,
};

struct Gemm {
    const u8* matrix;
    // BF16, or null.
    const u16* bias;
    Activations input;
    Activations output;
    // The token of `input` that each slot takes, which gathers an expert's tokens without a copy. If this is null,
    // slot and token are the same. It comes from the host, or with pending groups, so it may be read as early as a weight.
    const u32* sources;
    // Null for a dense GEMM, whose slots are cut into groups in order.
    const Group* groups;
    // How many groups there are, or for a dense GEMM how many slots.
    const u32* count;
    // For WEIGHTED: each slot's assignment, and each assignment's weight.
    const u32* assignments;
    const float* routing_weights;
    // For QKV: each token's page and its place in that page, and its RoPE cosines and sines.
    const uint2* kv_places;
    const float* rotations;
    KvCache kv_cache;
    // For QKV in blocks of one tile: F32 sums indexed [slot][row], and a ticket for each pair of tiles.
    float* exchange;
    u32* tickets;
    // The size of one expert's matrix. `rows` counts the padding, and `bias_rows` does not.
    u32 rows;
    u32 bias_rows;
    u32 columns;
    WeightDtype dtype;
    Epilogue epilogue;
    // Split K: the warps that share a tile's columns in a streaming kernel.
    u32 split;
    float swiglu_limit;
    // Whether the groups come from the kernel just before, so that no weight can be fetched until that has ended.
    u32 groups_pending;
    // The row from which a dense matrix in int6 goes on in int8, as QKV does for K and V. Past all rows if it does not.
    u32 int8_from;
    // For a streaming kernel: weights of a later kernel, of which each block brings this many bytes into L2. With
    // `evict_first` its own weights do not push those out again.
    u32 ahead_block_bytes;
    const u8* ahead;
    u32 evict_first;

    // This block's one group in a dense GEMM: up to `max_slots` of the `total` slots.
    //
    // Blocks start in the order of their numbers. In the grid's own order, the whole matrix would pass through L2
    // between two uses of a weight. So consecutive blocks take the same rows for a band of groups, and all but the
    // first find those rows in L2.
    INLINE BlockWork dense_work(u32 max_slots, u32 total) const {
        u32 band_start = blockIdx.y / BAND_GROUPS * BAND_GROUPS;
        u32 band_groups = min(BAND_GROUPS, gridDim.y - band_start);
        u32 index_in_band = (blockIdx.y - band_start) * gridDim.x + blockIdx.x;
        u32 first = (band_start + index_in_band % band_groups) * max_slots;
        return {0, first, first < total ? min(max_slots, total - first) : 0, index_in_band / band_groups};
    }

    // Calls `multiply` with each of this block's groups, of which it may have none.
    //
    // A CUDA graph's grid is fixed before the router has chosen, and a block without work still holds a place on an SM
    // through a wait and a fence. So the grid has fewer rows than there could be groups, and each row takes an equal
    // run of those that there are. An expert's groups are neighbours, so all but its first hit in L2.
    template <typename Multiply> INLINE void for_own_groups(u32 max_slots, Multiply multiply) const {
        if (groups_pending) {
            wait_for_earlier_kernels();
            // The down projection reads the same groups before it waits. It starts only after every block of this
            // kernel has, so one block's fence is enough, and the others need not hold up their first weights for it.
            if (blockIdx.x == 0 && blockIdx.y == 0) publish_to_next_kernel();
        }
        // Every warp of the grid reads these same bytes, and would queue for them in L2. But until this kernel has
        // waited, its SM's L1 may still hold the groups of an earlier layer.
        auto read = [&](const auto* address) { return groups && !groups_pending ? __ldcg(address) : *address; };
        auto work_of = [&](u32 index) {
            uint4 group = read(reinterpret_cast<const uint4*>(groups + index));
            return BlockWork{uniform(group.x), uniform(group.y), uniform(group.z), blockIdx.x};
        };
        u32 total = uniform(read(count));
        u32 index = groups ? total * blockIdx.y / gridDim.y : 0;
        u32 end = groups ? total * (blockIdx.y + 1) / gridDim.y : 0;
        BlockWork work = !groups ? dense_work(max_slots, total) : index < end ? work_of(index) : BlockWork{};
        ROLLED while (work.count > 0) {
            multiply(work);
            // The next group's weights land in the shared memory where slower warps still read these sums.
            __syncthreads();
            if (++index >= end) break;
            work = work_of(index);
        }
        // A block without a group has not waited yet.
        await_input();
    }

    // Waits before it lets the next kernel start. So when that one starts, all before this one have ended, and it may
    // read their groups at once.
    INLINE void await_input() const {
        wait_for_earlier_kernels();
        let_next_kernel_start();
    }

    INLINE u32 source(u32 slot) const { return sources ? sources[slot] : slot; }

    // A kernel that is compiled for one dtype names it here, which makes the layout's sizes constants.
    INLINE Matrix weights(WeightDtype known_dtype) const { return {matrix, known_dtype, columns}; }

    // The rows from `int8_from` on. The start is where it would be if all rows were int8, so tiles keep their numbers.
    INLINE Matrix int8_weights() const {
        u32 tiles = int8_from / TILE_ROWS;
        return {matrix + weights(INT6).tile_offset(tiles) - weights(INT8).tile_offset(tiles), INT8, columns};
    }

    // Whether this block's rows are among those. Q has 512 rows for each KV head, so no block has rows of both kinds.
    INLINE bool block_is_int8(u32 block_rows) const { return dense_work(0, 0).row_block * block_rows >= int8_from; }

    INLINE u32 first_tile_of(u32 expert) const { return expert * (rows / TILE_ROWS); }
};
