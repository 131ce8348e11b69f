// A slab of weights in shared memory, and how a warp dequantises it into the A operands of mma.
//
// The weights have one layout for every device, so they are not stored in the order that an mma wants. Two
// relabellings make up for that, at no cost:
//
// - Rows g and g + 8 of the mma stand for rows 2g and 2g + 1 of the tile, so a lane reads both with one load.
// - Of each block of 32 columns, lane 4g + t takes columns 8t to 8t + 7. An mma may sum in any order of columns that
//   both operands share, so the matching B operand is just eight consecutive activations, which are one load too.
#pragma once
#include "layout.cuh"
#include "tensor_cores.cuh"

// The A operands of the two mma that multiply one block of 32 columns.
struct BlockWeights {
    uint4 first, second;

    // From this lane's octet of each of its rows.
    static INLINE BlockWeights of_rows(uint4 even, uint4 odd) {
        return {{even.x, odd.x, even.y, odd.y}, {even.z, odd.z, even.w, odd.w}};
    }

    INLINE void multiply(float4& sums, uint4 activations) const {
        mma_bf16(sums, first, activations.x, activations.y);
        mma_bf16(sums, second, activations.z, activations.w);
    }
};

template <WeightDtype DTYPE> struct Slab {
    // In int6 and int2, a lane's octets of both blocks lie in the same words.
    static constexpr bool BLOCKS_SHARE_WORDS = DTYPE == INT6 || DTYPE == INT2;
    // The consecutive words of a row that one lane reads.
    static constexpr u32 RUN_WORDS = weight_bits(DTYPE) / (BLOCKS_SHARE_WORDS ? 2 : 4);
    // The scales start after these.
    static constexpr u32 WORD_BYTES = slab_word_bytes(DTYPE);
    static constexpr u32 BYTES = slab_bytes(DTYPE);

    // Half a warp reads 32 bytes from each of four runs at once. Shared memory's banks repeat every cache line, so those
    // would conflict. The XOR moves each to a different quarter of the banks, within its line.
    static INLINE u32 swizzled(u32 offset) {
        return offset ^ (RUN_WORDS % 2 ? offset / CACHE_LINE % 2 : offset / (RUN_WORDS * LINE_BYTES) % 4) * 32;
    }

    // Where the slab's stage is in shared memory, and how far into that the slab starts.
    const u8* stage;
    u32 shift;

    // A warp's lanes take consecutive chunks of a stage, so the reads coalesce.
    static INLINE u32 lane_offset() { return lane_id() * CHUNK; }

    // A warp starts to copy `bytes` to a stage, which may be none and are at most `MAX_BYTES`. Each lane gives their
    // address plus its `lane_offset`. A `CachePolicy` may follow.
    template <u32 MAX_BYTES, typename... Policy> static INLINE void fetch(u8* stage, const u8* from, int bytes, Policy... policy) {
        UNROLL for (u32 further = 0; further < MAX_BYTES; further += WARP * CHUNK) {
            bool is_wanted = int(further) < bytes - int(lane_offset());
            copy_chunk_if(is_wanted, stage + swizzled(lane_offset() + further), from + further, policy...);
        }
    }

    // The same for one slab, if it is `wanted`, which then has no shift.
    static INLINE void fetch_unshifted(u8* stage, const u8* from, bool wanted) {
        if (BYTES % SECTOR == 0) return fetch<BYTES>(stage, from, wanted ? BYTES : 0);
        // A slab of MXFP4 is 33 chunks, and every other one starts in the middle of a sector. The two copies must meet at
        // a sector's edge, or both would read that sector.
        u32 from_first_sector = ((u32(u64(from)) ^ lane_offset()) & CHUNK) + lane_offset();
        copy_chunk_if(wanted && from_first_sector < WORD_BYTES, stage + swizzled(lane_offset()), from);
        copy_chunk_if(wanted && from_first_sector >= WORD_BYTES - CHUNK, stage + swizzled(lane_offset() + CHUNK), from + CHUNK);
    }

    // One word of this lane's run, from its even row in `x` and from its odd row in `y`.
    INLINE uint2 words(u32 block, u32 word) const {
        u32 offset = (lane_in_group() * RUN_WORDS + word) * LINE_BYTES + 8 * lane_group();
        return load<uint2>(stage + (BLOCKS_SHARE_WORDS ? 0 : block * (WORD_BYTES / 2)) + swizzled(shift + offset));
    }

    // Where the byte at `offset` among the scales is. The XOR moves none of them.
    INLINE const u8* scale_at(u32 offset) const { return stage + shift + WORD_BYTES + offset; }

    // Eight int8 weights as four pairs of BF16. The GPU converts integers to floats at a fraction of its usual rate,
    // so this builds the float: a byte plus 128, placed in the mantissa of 32,768, reads as the byte plus 32,896.
    static INLINE uint4 dequantise_int8(uint2 codes, float scale) {
        auto value = [&](u32 word, u32 byte) {
            float lifted = __uint_as_float(__byte_perm(word ^ 0x80808080, 0x47000000, 0x7404 | byte << 4));
            return fmaf(lifted, scale, -32896.0f * scale);
        };
        auto pair = [&](u32 word, u32 byte) { return to_bf16x2(value(word, byte), value(word, byte + 1)); };
        return {pair(codes.x, 0), pair(codes.x, 2), pair(codes.y, 0), pair(codes.y, 2)};
    }

    // One block's eight int2 weights as four pairs of BF16. They have only four values, which two registers hold as a
    // table, so a pair is one permutation.
    static INLINE uint4 dequantise_int2(u32 word, u32 block, float scale) {
        u32 positive = to_bf16x2(32 * scale, 96 * scale);
        u32 negative = to_bf16x2(-96 * scale, -32 * scale);
        // Each code c becomes the nibbles 2c and 2c + 1, which name the bytes of its entry.
        auto selectors = [&](u32 shift) { return (word >> shift & 0x03030303) * 0x22 + 0x10101010; };
        u32 low = selectors(6 - 4 * block);
        u32 high = selectors(4 - 4 * block);
        return {permute(positive, negative, low), permute(positive, negative, low >> 16),
                permute(positive, negative, high), permute(positive, negative, high >> 16)};
    }

    // This lane's share of one of the slab's two blocks.
    INLINE BlockWeights dequantise(u32 block) const {
        static_assert(DTYPE != MXFP4, "its scales need a TileReader");
        if constexpr (DTYPE != BF16) {
            u32 scales = load<u32>(scale_at(2 * (block * TILE_ROWS + 2 * lane_group())));
            uint2 run[RUN_WORDS];
            UNROLL for (u32 word = 0; word < RUN_WORDS; word++) run[word] = words(block, word);
            auto octet = [&](bool is_odd) {
                auto word = [&](u32 index) { return is_odd ? run[index].y : run[index].x; };
                float scale = from_f16(is_odd ? scales >> 16 : scales);
                if constexpr (DTYPE == INT2) return dequantise_int2(word(0), block, scale);
                else if constexpr (DTYPE == INT6) return dequantise_int8(widen_int6(block, word(0), word(1), word(2)), scale);
                else return dequantise_int8({word(0), word(1)}, scale);
            };
            return BlockWeights::of_rows(octet(false), octet(true));
        } else {
            auto operand = [&](u32 word) {
                uint2 low = words(block, word);
                uint2 high = words(block, word + 1);
                return uint4{low.x, low.y, high.x, high.y};
            };
            return {operand(0), operand(2)};
        }
    }
};

// Writes an mma's sums, of 16 rows and 8 slots, to `corner[slot * stride + row]`. That undoes the relabelling of rows.
INLINE void store_sums(float* corner, u32 stride, float4 sums) {
    float* own = corner + 2 * lane_in_group() * stride + 2 * lane_group();
    store(own, float2{sums.x, sums.z});
    store(own + stride, float2{sums.y, sums.w});
}
