// The GEMM of the `marlin` family for up to 16 slots, as in decoding, where only the memory's bandwidth matters.
//
// Each warp streams a run of one tile's slabs through a ring of cp.async stages of its own, so the main loop has no
// block barrier. Blocks are small and many, which lets the GPU balance them and start the next kernel's in the gaps.
// A block has four warps, or eight if so many share a tile.
#pragma once
#include "gemm_epilogues.cuh"
#include "slab_ring.cuh"
#include "tile_reader.cuh"

// An mma takes eight slots, so a block's slots are two halves.
constexpr u32 STREAMING_SLOTS = 16;
// The floats from one slot's sums to the next in shared memory. The padding spreads the slots over the banks.
constexpr u32 SUMS_STRIDE = TILE_ROWS + 4;

// Tiles are taken in the order 0 2 1 3, which puts the rows that RoPE pairs, half a head apart, in neighbouring places.
// The mapping is its own inverse.
INLINE u32 tile_at(u32 place) { return (place & ~3u) | (place & 1) << 1 | (place >> 1 & 1); }

// Adds up the parts of a split K, always in one order, and runs the epilogue on the block's `tiles` tiles.
// Each warp has left its sums at the start of its ring.
template <u32 RING_BYTES> INLINE void streaming_epilogue(const Gemm& gemm, BlockWork work, u32 tiles) {
    u32 first_place = work.row_block * tiles;
    // An item is four rows of a slot. Shared memory serves loads of 16 bytes a quarter of a warp at a time, so each
    // quarter takes two slots that are four apart, which lie in different banks.
    auto row_of = [&](u32 item) { return tile_at(first_place + item / WARP % tiles) * TILE_ROWS + item % 4 * 4; };
    auto slot_of = [&](u32 item) { return item / WARP / tiles * 8 + item / 8 % 4 + (item & 4); };
    auto own_sums = [&](u32 slot, u32 row) {
        const u8* first_part = dynamic_shared + (tile_at(row / TILE_ROWS) - first_place) * gemm.split * RING_BYTES;
        first_part += 4 * (slot * SUMS_STRIDE + row % TILE_ROWS);
        float4 sum = load<float4>(first_part);
        ROLLED for (u32 part = 1; part < gemm.split; part++) sum = sum + load<float4>(first_part + part * RING_BYTES);
        return sum;
    };
    auto exchanged = [&](u32 slot, u32 row) {
        return reinterpret_cast<float4*>(gemm.exchange + slot * gemm.rows + row);
    };

    // RoPE pairs the rows of two tiles. If those are in two blocks, both put their sums in global memory, and the
    // block that ends later runs the epilogue of both.
    bool exchanges = gemm.epilogue == QKV && tiles == 1;
    if (exchanges) {
        u32 slot = slot_of(threadIdx.x);
        if (slot < work.count) *exchanged(slot, row_of(threadIdx.x)) = own_sums(slot, row_of(threadIdx.x));
        if (!arrives_last(gemm.tickets + work.row_block / 2, 2)) return;
        first_place &= ~1u;
        tiles = 2;
    }

    ROLLED for (u32 item = threadIdx.x; item < (work.count + 7) / 8 * tiles * WARP; item += blockDim.x) {
        u32 slot = slot_of(item);
        if (slot >= work.count) continue;
        // Another SM wrote half of the exchanged sums, so they are read from L2 and not from L1.
        run_epilogue(gemm, work.expert, work.first + slot, row_of(item),
                     [&](u32 row) { return exchanges ? __ldcg(exchanged(slot, row)) : own_sums(slot, row); });
    }
}

// The B operands of the next slabs, for at most `HALVES` times eight slots.
//
// The activations are few and every block reads them, so they come through L1, straight into registers. They are loaded
// as far ahead as those allow: under the weights' traffic, a load takes longer than a slab's arithmetic.
template <u32 HALVES> struct ActivationQueue {
    static constexpr u32 DEPTH = 2 / HALVES;

    // Indexed [place][half][block]. Lanes past the last slot keep their zeros.
    uint4 operands[DEPTH][HALVES][2] = {};
    const u8* inputs[HALVES];
    bool has_slot[HALVES];

    INLINE ActivationQueue(const Gemm& gemm, u32 slot_count, const u32 (&tokens)[2], u32 first_slab, int slabs) {
        UNROLL for (u32 half = 0; half < HALVES; half++) {
            u64 start = u64(tokens[half]) * gemm.columns + first_slab * SLAB_COLUMNS + 8 * lane_in_group();
            inputs[half] = gemm.input.values + 2 * start;
            has_slot[half] = half + 1 < HALVES || 8 * half + lane_group() < slot_count;
        }
        UNROLL for (u32 place = 0; place < DEPTH; place++) fill(place, slabs > int(place));
    }

    // Places are filled in turn.
    INLINE void fill(u32 place, bool has_slab) {
        UNROLL for (u32 half = 0; half < HALVES; half++) {
            UNROLL for (u32 block = 0; block < 2; block++) {
                const u8* own = inputs[half] + 2 * SLAB_COLUMNS * place + 64 * block;
                if (has_slab && has_slot[half]) operands[place][half][block] = load<uint4>(own);
            }
            if (place + 1 == DEPTH) inputs[half] += 2 * SLAB_COLUMNS * DEPTH;
        }
    }

    // Multiplies a slab, whose number in the run has this parity, and loads a later one in its place.
    INLINE void multiply(float4 (&sums)[HALVES], const BlockWeights (&weights)[2], u32 parity, int later_slabs) {
        UNROLL for (u32 half = 0; half < HALVES; half++) {
            UNROLL for (u32 block = 0; block < 2; block++) weights[block].multiply(sums[half], operands[parity % DEPTH][half][block]);
        }
        fill(parity % DEPTH, later_slabs >= int(DEPTH));
    }
};

// The main loop: a warp multiplies the `slabs` of a tile that come before `end` by all the slots.
template <u32 HALVES, typename Ring, typename Reader>
INLINE void multiply_run(const Matrix& matrix, u32 tile, u32 end, int slabs, Ring& ring, Reader reader,
                         ActivationQueue<HALVES>& activations, float* results) {
    float4 sums[HALVES] = {};
    ROLLED while (slabs > 0) {
        UNROLL for (u32 parity = 0; parity < 2; parity++) {
            if (parity == 1 && slabs == 0) break;
            reader.begin_slab(matrix, tile, end - slabs);
            slabs--;
            auto slab = ring.front(parity);
            BlockWeights weights[2] = {reader.dequantise(slab, 0), reader.dequantise(slab, 1)};
            ring.pop(parity, slabs);
            activations.multiply(sums, weights, parity, slabs);
        }
    }
    // The sums take the place of a slab that other lanes may still be reading.
    __syncwarp();
    UNROLL for (u32 half = 0; half < HALVES; half++) {
        store_sums(results + 8 * half * SUMS_STRIDE, SUMS_STRIDE, sums[half] * Reader::SUMS_FACTOR);
    }
}

// A warp's share of a block's work. It leaves its sums at the start of its ring.
template <WeightDtype DTYPE, u32 RING_BYTES>
INLINE void stream_run(const Gemm& gemm, const Matrix& matrix, BlockWork work, u32 tile, u32 first_slab, u32 slabs, u8* own_shared) {
    static_assert(4 * STREAMING_SLOTS * SUMS_STRIDE <= RING_BYTES);
    // None of this depends on a running kernel. Filling the ring before the wait keeps the memory busy while that ends.
    u32 tokens[2];
    UNROLL for (u32 half = 0; half < 2; half++) tokens[half] = gemm.source(work.first + min(8 * half + lane_group(), work.count - 1));
    SlabRing<DTYPE, RING_BYTES> ring(own_shared, matrix.slab(tile, first_slab), slabs, CachePolicy::of(gemm.evict_first));
    TileReader<DTYPE> reader;
    reader.open(matrix, tile);
    gemm.await_input();

    auto multiply = [&](auto activations) {
        auto with = [&](auto reader) {
            multiply_run(matrix, tile, first_slab + slabs, slabs, ring, reader, activations, reinterpret_cast<float*>(own_shared));
        };
        // MXFP4 is most of a step's bytes and has many weights in each, so its common case has a loop of its own.
        if constexpr (DTYPE != MXFP4) with(reader);
        else if (FoldingReader::can_read(reader)) with(FoldingReader(reader));
        else with(reader);
    };
    if (work.count > 8) multiply(ActivationQueue<2>(gemm, work.count, tokens, first_slab, slabs));
    else multiply(ActivationQueue<1>(gemm, work.count, tokens, first_slab, slabs));
}

// A block asks for no weights from here until the next block in its place has started, or even the next kernel but one.
// Blocks that started together get here together, so each leaves the memory its share of a later matrix to work on.
INLINE void prefetch_ahead(const Gemm& gemm) {
    u32 stride = CACHE_LINE * blockDim.x;
    u32 share = gemm.ahead_block_bytes;
    const u8* own = gemm.ahead + (blockIdx.y * gridDim.x + blockIdx.x) * share;
    ROLLED for (u32 at = CACHE_LINE * threadIdx.x; at < share; at += stride) prefetch(own + at);
}

// The split is a power of two, so shifts take the place of divisions, for which the GPU has no instruction.
INLINE u32 split_bits_of(const Gemm& gemm) { return __popc(gemm.split - 1); }
INLINE u32 block_tiles(const Gemm& gemm) { return blockDim.x / WARP >> split_bits_of(gemm); }

template <WeightDtype DTYPE, u32 RING_BYTES>
INLINE void stream_group(const Gemm& gemm, const Matrix& matrix, BlockWork work) {
    // This warp's tile, and its run of that tile's slabs.
    u32 split_bits = split_bits_of(gemm);
    u32 tiles = block_tiles(gemm);
    u32 first_place = work.row_block * tiles;
    u32 warp = uniform_warp_id();
    u32 tile = gemm.first_tile_of(work.expert) + tile_at(first_place + (warp >> split_bits));
    u32 part = warp & (gemm.split - 1);
    u32 slabs_in_tile = gemm.columns / SLAB_COLUMNS;
    u32 first_slab = slabs_in_tile * part >> split_bits;
    u32 slabs = (slabs_in_tile * (part + 1) >> split_bits) - first_slab;
    u8* ring = dynamic_shared + warp * RING_BYTES;

    // Asked for only in the epilogue, the bias would wait behind all other blocks' weights.
    if (gemm.bias && part == 0 && lane_id() == 0) {
        prefetch(gemm.bias + u64(work.expert) * gemm.bias_rows + (tile - gemm.first_tile_of(work.expert)) * TILE_ROWS);
    }
    stream_run<DTYPE, RING_BYTES>(gemm, matrix, work, tile, first_slab, slabs, ring);
    prefetch_ahead(gemm);
    __syncthreads();
    streaming_epilogue<RING_BYTES>(gemm, work, tiles);
}

template <WeightDtype DTYPE, u32 RING_BYTES> INLINE void streaming_gemm(const Gemm& gemm) {
    if (DTYPE == INT6 && gemm.block_is_int8(block_tiles(gemm) * TILE_ROWS)) {
        gemm.for_own_groups(STREAMING_SLOTS, [&](BlockWork work) { stream_group<INT8, RING_BYTES>(gemm, gemm.int8_weights(), work); });
    } else {
        gemm.for_own_groups(STREAMING_SLOTS, [&](BlockWork work) { stream_group<DTYPE, RING_BYTES>(gemm, gemm.weights(DTYPE), work); });
    }
}

// With 72 registers, seven blocks of four warps fit on an SM. Only a GPU with as few SMs as a GB10 needs so many, and the
// code for the others needs more registers.
#if __CUDA_ARCH__ / 100 == 12
#define STREAMING_KERNEL extern "C" __global__ void __maxnreg__(72)
#else
#define STREAMING_KERNEL extern "C" __global__ void __maxnreg__(80)
#endif

// The numbers are the bytes of each warp's ring, which functions.rs has too. A ring has as many stages as let those seven
// blocks fit on a GB10's SM. Its 48 SMs then hold all 320 tiles of the QKV projection at once, so no second wave runs half
// empty. In BF16 even two stages leave room for only five blocks.
STREAMING_KERNEL marlin_streaming_w2(const Gemm gemm) { streaming_gemm<INT2, 3200>(gemm); }
STREAMING_KERNEL marlin_streaming_w4(const Gemm gemm) { streaming_gemm<MXFP4, 3264>(gemm); }
STREAMING_KERNEL marlin_streaming_w6(const Gemm gemm) { streaming_gemm<INT6, 3328>(gemm); }
STREAMING_KERNEL marlin_streaming_w8(const Gemm gemm) { streaming_gemm<INT8, 3264>(gemm); }
STREAMING_KERNEL marlin_streaming_w16(const Gemm gemm) { streaming_gemm<BF16, 4096>(gemm); }
