// The GEMMs for many slots, as in prefill, where the tensor cores are the limit. A block takes 256 rows and up to 128
// slots, and moves through the columns one slab at a time, with a pipeline of cp.async stages.
//
// Each of its eight warps has two tiles and all the slots. So no weight is dequantised twice, and a short group spares
// every warp the same work, in steps of 16 slots. The sums take 128 registers a thread, so an SM holds one block.
//
// A core is the part that differs by family: the layout of a stage's activations, and the operands of its mma.
#pragma once
#include "gemm_epilogues.cuh"
#include "tile_reader.cuh"

constexpr u32 TILED_THREADS = 256;
constexpr u32 TILED_ROWS = 256;
constexpr u32 TILED_SLOTS = 128;
constexpr u32 WARP_TILES = 2;
constexpr u32 SLOT_STEP = 16;

// A thread's accumulators, indexed [eight slots][tile].
using TileSums = float4[TILED_SLOTS / 8][WARP_TILES];

// `marlin`: weights dequantised to BF16 in registers, against BF16 activations. The sums have the same order as in the
// streaming kernel without a split, and so the same bits.
template <WeightDtype WEIGHT_DTYPE> struct DequantisingCore {
    static constexpr WeightDtype DTYPE = WEIGHT_DTYPE;
    using Weights = Slab<DTYPE>;
    // The bytes of one activation, and of one slot's scales and values in a stage.
    static constexpr u32 VALUE_BYTES = 2;
    static constexpr u32 SCALE_BYTES = 0;
    static constexpr u32 SLOT_BYTES = 2 * SLAB_COLUMNS;
    static constexpr float SUMS_FACTOR = TileReader<DTYPE>::SUMS_FACTOR;

    // A quarter of a warp reads 64 bytes from each of two slots. Swapping the halves of every odd slot puts those in
    // different banks.
    static INLINE u32 swizzled(u32 slot, u32 offset) { return slot * SLOT_BYTES + (offset ^ slot % 2 * 64); }

    // One block of 32 columns of each of a warp's tiles. They stay in registers while all the slots pass.
    BlockWeights weights[WARP_TILES];
    u32 block;

    INLINE DequantisingCore(const TileReader<DTYPE>* readers, const u8* slabs, u32 block) : block(block) {
        UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) weights[tile] = readers[tile].dequantise({slabs + tile * Weights::BYTES, 0}, block);
    }

    // Takes the eight slots from `slot` on. One load from shared memory feeds four mma.
    INLINE void multiply(TileSums& sums, const u8* activations, u32 slot) const {
        uint4 values = load<uint4>(activations + swizzled(lane_group(), 64 * block + CHUNK * lane_in_group()) + slot * SLOT_BYTES);
        UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) weights[tile].multiply(sums[slot / 8][tile], values);
    }
};

#if __CUDA_ARCH__ / 100 == 12
// `mxfp4`: the weights' own codes and scales, against MXFP8 activations, on block-scaled tensor cores.
struct BlockScaledCore {
    static constexpr WeightDtype DTYPE = MXFP4;
    using Weights = Slab<DTYPE>;
    static constexpr u32 VALUE_BYTES = 1;
    static constexpr u32 SCALE_BYTES = 4;
    static constexpr u32 SLOT_BYTES = SLAB_COLUMNS;
    static constexpr float SUMS_FACTOR = 1;

    // Half a warp reads 32 bytes from each of four slots. Swapping the halves of the last two puts all in different banks.
    static INLINE u32 swizzled(u32 slot, u32 offset) { return slot * SLOT_BYTES + (offset ^ slot / 2 % 2 * 32); }

    uint4 weights[WARP_TILES];
    u32 weight_scales[WARP_TILES];
    u32 block;

    INLINE BlockScaledCore(const TileReader<DTYPE>* readers, const u8* slabs, u32 block) : block(block) {
        UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) {
            Weights slab = {slabs + tile * Weights::BYTES, 0};
            uint2 rows = slab.words(block, 0);
            // The mma wants each nibble in the middle of a byte: first the low nibbles, then the high ones.
            constexpr u32 CODES = 0x3c3c3c3c;
            weights[tile] = {rows.x << 2 & CODES, rows.y << 2 & CODES, rows.x >> 2 & CODES, rows.y >> 2 & CODES};
            weight_scales[tile] = readers[tile].scales(slab, block) >> 16 * (lane_id() % 2);
        }
    }

    INLINE void multiply(TileSums& sums, const u8* activations, u32 slot) const {
        uint2 values = load<uint2>(activations + swizzled(lane_group(), 32 * block + 8 * lane_in_group()) + slot * SLOT_BYTES);
        u32 scale = load<u32>(activations + TILED_SLOTS * SLOT_BYTES + SCALE_BYTES * (slot + lane_group())) >> 16 * block;
        UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) {
            mma_block_scaled(sums[slot / 8][tile], weights[tile], weight_scales[tile], values, scale);
        }
    }
};
#endif

// Tells the compiler whether a group has all the slots that a block can take.
template <bool IS_FULL> struct IsFull {};

// A warp multiplies one slab of its tiles by the slots, and calls `fetch` to start the copies of a later slab.
template <typename Core, bool IS_FULL, typename Fetch>
INLINE void multiply_slab(IsFull<IS_FULL>, TileSums& sums, const TileReader<Core::DTYPE>* readers, const u8* slabs,
                          const u8* activations, u32 slot_count, Fetch fetch) {
    Core first(readers, slabs, 0);
    if constexpr (IS_FULL) {
        // A barrier starts all warps together, so the tensor cores idle through whatever comes before the first mma.
        // Without a branch, the compiler can spread the second block's dequantising and the copies among the mma.
        UNROLL for (u32 slot = 0; slot < TILED_SLOTS; slot += 8) {
            first.multiply(sums, activations, slot);
            if (slot + 8 == TILED_SLOTS / 2) fetch();
        }
        Core second(readers, slabs, 1);
        UNROLL for (u32 slot = 0; slot < TILED_SLOTS; slot += 8) second.multiply(sums, activations, slot);
    } else {
        fetch();
        Core second(readers, slabs, 1);
        UNROLL for (u32 step = 0; step < TILED_SLOTS; step += SLOT_STEP) {
            if (step > 0 && step >= slot_count) break;
            UNROLL for (u32 slot = step; slot < step + SLOT_STEP; slot += 8) first.multiply(sums, activations, slot);
            UNROLL for (u32 slot = step; slot < step + SLOT_STEP; slot += 8) second.multiply(sums, activations, slot);
        }
    }
}

// An mma leaves a slot's rows scattered over lanes and warps. They pass through shared memory, so that neighbouring
// threads get consecutive rows and their stores coalesce. Only half the slots fit there at a time.
INLINE void tiled_epilogue(const Gemm& gemm, BlockWork work, const TileSums& sums) {
    constexpr u32 HALF = TILED_SLOTS / 2;
    // The padding spreads the slots over the banks.
    constexpr u32 STRIDE = TILED_ROWS + 4;
    // A thread takes four rows, so this many threads share a slot.
    constexpr u32 SLOT_THREADS = TILED_ROWS / 4;
    constexpr u32 SLOTS_AT_ONCE = TILED_THREADS / SLOT_THREADS;
    // Otherwise the compiler would work out a thread's addresses before the main loop, which has no registers for them.
    u32 thread = opaque(threadIdx.x);
    float* staged = reinterpret_cast<float*>(dynamic_shared);
    u32 first_row = work.row_block * TILED_ROWS;
    u32 row = first_row + thread % SLOT_THREADS * 4;
    RowBiases biases(gemm, work.expert, row);

    // No other block on this SM hides latency, so without this it would wait for memory at every slot that it adds to.
    if (gemm.epilogue == ACCUMULATE && row < gemm.rows && row % 32 == 0) {
        ROLLED for (u32 slot = thread / SLOT_THREADS; slot < work.count; slot += SLOTS_AT_ONCE) {
            prefetch(gemm.output.values + 4 * (u64(work.first + slot) * gemm.rows + row));
        }
    }

    UNROLL for (u32 first = 0; first < TILED_SLOTS; first += HALF) {
        if (first >= work.count) break;
        __syncthreads();
        UNROLL for (u32 slot = 0; slot < HALF; slot += 8) {
            if (first + slot >= work.count) break;
            UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) {
                float* corner = staged + slot * STRIDE + (thread / WARP * WARP_TILES + tile) * TILE_ROWS;
                store_sums(corner, STRIDE, sums[(first + slot) / 8][tile]);
            }
        }
        __syncthreads();
        u32 slots = row < gemm.rows ? min(HALF, work.count - first) : 0;
        with_epilogue(gemm, [&](auto kind) {
            using Own = typename decltype(kind)::Type;
            ROLLED for (u32 slot = thread / SLOT_THREADS; slot < slots; slot += 4 * SLOTS_AT_ONCE) {
                // Four slots wait for their loads together. One that does not exist repeats the first one's.
                auto slot_of = [&](u32 index) { return slot + index * SLOTS_AT_ONCE; };
                auto begin = [&](u32 index) {
                    return Own(gemm, work.first + first + (slot_of(index) < slots ? slot_of(index) : slot), row);
                };
                Own epilogues[] = {begin(0), begin(1), begin(2), begin(3)};
                UNROLL for (u32 index = 0; index < 4; index++) {
                    auto own_sums = [&](u32 row) { return load<float4>(staged + slot_of(index) * STRIDE + row - first_row); };
                    if (slot_of(index) < slots) epilogues[index].finish(gemm, work.first + first + slot_of(index), biases, own_sums);
                }
            }
        });
    }
}

template <typename Core, u32 STAGES, u32 SHARED_BYTES>
INLINE void multiply_group(const Gemm& gemm, const Matrix& matrix, BlockWork work) {
    using Weights = typename Core::Weights;
    // A stage holds one slab of each tile, then those columns of every slot, then the slots' scales.
    constexpr u32 WEIGHT_BYTES = TILED_ROWS / TILE_ROWS * Weights::BYTES;
    constexpr u32 STAGE_BYTES = WEIGHT_BYTES + TILED_SLOTS * (Core::SLOT_BYTES + Core::SCALE_BYTES);
    static_assert(STAGES * STAGE_BYTES == SHARED_BYTES, "functions.rs has this number too");
    // In a round, each thread copies one chunk of activations. A slot's chunks go to neighbouring lanes, and coalesce.
    constexpr u32 SLOT_CHUNKS = Core::SLOT_BYTES / CHUNK;
    constexpr u32 ROUND_SLOTS = TILED_THREADS / SLOT_CHUNKS;
    constexpr u32 ROUNDS = TILED_SLOTS / ROUND_SLOTS;

    // Each warp fetches the weights of its own tiles.
    u32 slabs = gemm.columns / SLAB_COLUMNS;
    u32 first_tile = work.row_block * (TILED_ROWS / TILE_ROWS) + uniform_warp_id() * WARP_TILES;
    bool has_rows = first_tile * TILE_ROWS < gemm.rows;
    first_tile += gemm.first_tile_of(work.expert);
    // A warp's tiles are in one strip, so no plane lies between them.
    const u8* tiles = matrix.slab(first_tile, 0) + Weights::lane_offset();
    u32 own_slabs = warp_id() * WARP_TILES * Weights::BYTES;
    auto fetch_weights = [&](u32 slab, u8* stage) {
        UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) {
            const u8* from = tiles + (tile * matrix.tile_bytes() + slab * Weights::BYTES);
            Weights::fetch_unshifted(stage + own_slabs + tile * Weights::BYTES, from, has_rows && slab < slabs);
        }
    };

    // The weights depend on no kernel, so their first stages are fetched while the last one ends.
    UNROLL for (u32 slab = 0; slab < STAGES - 1; slab++) fetch_weights(slab, dynamic_shared + slab * STAGE_BYTES);
    TileReader<Core::DTYPE> readers[WARP_TILES] = {};
    if (has_rows) {
        UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) readers[tile].open(matrix, first_tile + tile);
    }
    gemm.await_input();

    // The whole block fetches the activations. Slots that only pad the last step repeat the last real one, which
    // spares the main loop a test. Their sums are dropped.
    u32 padded_slots = (work.count + SLOT_STEP - 1) / SLOT_STEP * SLOT_STEP;
    u32 own_slot = threadIdx.x / SLOT_CHUNKS;
    u32 own_offset = threadIdx.x % SLOT_CHUNKS * CHUNK;
    auto start_of = [&](u32 slot) { return u64(gemm.source(work.first + min(slot, work.count - 1))) * gemm.columns; };
    // These count chunks, so each takes one register where an address would take two.
    u32 inputs[ROUNDS];
    UNROLL for (u32 round = 0; round < ROUNDS; round++) {
        inputs[round] = (start_of(round * ROUND_SLOTS + own_slot) * Core::VALUE_BYTES + own_offset) / CHUNK;
    }
    const u16* scales = Core::SCALE_BYTES ? gemm.input.scales + start_of(threadIdx.x) / 32 : nullptr;
    // This also commits the stage, with the weights that were fetched for it.
    auto fetch_activations = [&](u32 slab, u8* stage) {
        u32 wanted_slots = slab < slabs ? padded_slots : 0;
        u8* own = stage + WEIGHT_BYTES + Core::swizzled(own_slot, own_offset);
        UNROLL for (u32 round = 0; round < ROUNDS; round++) {
            u32 first = round * ROUND_SLOTS;
            const u8* from = gemm.input.values + u64(inputs[round] + slab * SLOT_CHUNKS) * CHUNK;
            copy_chunk_if(first + own_slot < wanted_slots, own + first * Core::SLOT_BYTES, from);
        }
        if (Core::SCALE_BYTES && threadIdx.x < wanted_slots) {
            copy_word(stage + WEIGHT_BYTES + TILED_SLOTS * Core::SLOT_BYTES + 4 * threadIdx.x, scales + 2 * slab);
        }
        commit_copies();
    };
    UNROLL for (u32 slab = 0; slab < STAGES - 1; slab++) fetch_activations(slab, dynamic_shared + slab * STAGE_BYTES);

    TileSums sums = {};
    auto main_loop = [&](auto is_full) {
        u8* stage = dynamic_shared;
        u8* spent_stage = dynamic_shared + (STAGES - 1) * STAGE_BYTES;
        ROLLED for (u32 slab = 0; slab < slabs; slab++) {
            UNROLL for (u32 tile = 0; tile < WARP_TILES; tile++) readers[tile].begin_slab(matrix, first_tile + tile, slab);
            // One barrier does for two: this slab has arrived for every warp, and every warp is done with the last one.
            await_copies<STAGES - 2>();
            __syncthreads();
            auto fetch = [&] {
                fetch_weights(slab + STAGES - 1, spent_stage);
                fetch_activations(slab + STAGES - 1, spent_stage);
            };
            if (has_rows) multiply_slab<Core>(is_full, sums, readers, stage + own_slabs, stage + WEIGHT_BYTES, work.count, fetch);
            else fetch();
            spent_stage = stage;
            stage = stage + STAGE_BYTES == dynamic_shared + SHARED_BYTES ? dynamic_shared : stage + STAGE_BYTES;
        }
    };
    // BF16 has no dequantising to hide.
    if (Core::DTYPE != BF16 && padded_slots == TILED_SLOTS) main_loop(IsFull<true>());
    else main_loop(IsFull<false>());
    UNROLL for (auto& of_slots : sums) {
        UNROLL for (float4& own : of_slots) own = own * Core::SUMS_FACTOR;
    }
    tiled_epilogue(gemm, work, sums);
}

template <typename Core, u32 STAGES, u32 SHARED_BYTES> INLINE void tiled_gemm(const Gemm& gemm) {
    if (Core::DTYPE == INT6 && gemm.block_is_int8(TILED_ROWS)) {
        // The launch gives the shared memory that int8 needs.
        gemm.for_own_groups(TILED_SLOTS, [&](BlockWork work) {
            multiply_group<DequantisingCore<INT8>, 3, 101376>(gemm, gemm.int8_weights(), work);
        });
    } else {
        gemm.for_own_groups(TILED_SLOTS, [&](BlockWork work) {
            multiply_group<Core, STAGES, SHARED_BYTES>(gemm, gemm.weights(Core::DTYPE), work);
        });
    }
}

// Each has as many stages as fit in the 101,376 bytes of shared memory that a block can have on a GB10.
KERNEL(TILED_THREADS, 1) marlin_tiled_w4(const Gemm gemm) { tiled_gemm<DequantisingCore<MXFP4>, 4, 99328>(gemm); }
KERNEL(TILED_THREADS, 1) marlin_tiled_w6(const Gemm gemm) { tiled_gemm<DequantisingCore<INT6>, 3, 89088>(gemm); }
KERNEL(TILED_THREADS, 1) marlin_tiled_w8(const Gemm gemm) { tiled_gemm<DequantisingCore<INT8>, 3, 101376>(gemm); }
KERNEL(TILED_THREADS, 1) marlin_tiled_w16(const Gemm gemm) { tiled_gemm<DequantisingCore<BF16>, 2, 98304>(gemm); }
#if __CUDA_ARCH__ / 100 == 12
KERNEL(TILED_THREADS, 1) mxfp4_tiled(const Gemm gemm) { tiled_gemm<BlockScaledCore, 5, 85760>(gemm); }
#endif
