// What a warp keeps of a tile while it dequantises the tile's slabs. Only MXFP4 needs anything, for its packed scales.
//
// A reader's `begin_slab` comes before the wait for that slab, so that the latency of its loads passes meanwhile. Its
// weights are the true ones divided by `SUMS_FACTOR`. That is a power of two, so it changes no rounding, and readers
// with different factors give the same bits unless a sum comes near the ends of F32's range.
#pragma once
#include "slab.cuh"

template <WeightDtype DTYPE> struct TileReader {
    static constexpr float SUMS_FACTOR = 1;

    INLINE void open(const Matrix&, u32) {}
    INLINE void begin_slab(const Matrix&, u32, u32) {}
    INLINE BlockWeights dequantise(Slab<DTYPE> slab, u32 block) const { return slab.dequantise(block); }
};

// The bytes of this lane's two rows, of the sixteen at `bytes`: the even row's in the low half of the result, and the
// odd row's in the high half. Both rows' scales are then worked out by the same instructions.
INLINE u32 load_row_pair(const u8* bytes) { return __byte_perm(load<u16>(bytes + 2 * lane_group()), 0, 0x4140); }

INLINE u32 nibbles_of_block(u32 row_pair, u32 block) { return row_pair >> 4 * block & 0x000f000f; }

// E2M1's magnitudes 0, 0.5, 1 and 1.5, and then 2, 3, 4 and 6, each times 32 in a byte.
constexpr u32 SMALL_MAGNITUDES = 0x30201000;
constexpr u32 LARGE_MAGNITUDES = 0xc0806040;

// Eight MXFP4 codes as four pairs of BF16, each of which is its code's value times 2^-128.
//
// That small, BF16 counts in equal steps, and a magnitude fits in the low byte. So one permutation looks up four
// magnitudes, and another joins two of them to their signs.
INLINE uint4 tiny_bf16_of_e2m1(u32 word, u32 small_magnitudes) {
    auto look_up = [&](u32 magnitudes) { return permute(small_magnitudes, LARGE_MAGNITUDES, magnitudes); };
    u32 magnitudes = word & 0x77777777;
    // Columns 0, 4, 1 and 5, and then columns 2, 6, 3 and 7.
    u32 first = look_up(magnitudes);
    u32 second = look_up(magnitudes >> 16);
    u32 low_signs = word << 4 & 0x80808080;
    u32 high_signs = word & 0x80808080;
    return {permute(first, low_signs, 0x5240), permute(second, low_signs, 0x7260),
            permute(first, high_signs, 0x5341), permute(second, high_signs, 0x7361)};
}

INLINE uint4 multiply_bf16x8(uint4 values, u32 factors) {
    return {multiply_bf16x2(values.x, factors), multiply_bf16x2(values.y, factors),
            multiply_bf16x2(values.z, factors), multiply_bf16x2(values.w, factors)};
}

// Exact for every scale, in narrow and wide tiles.
template <> struct TileReader<MXFP4> {
    // BF16 has no 2^128, so the codes are raised by 2^127.
    static constexpr float SUMS_FACTOR = 2;

    // A row pair. In a wide tile both are `WIDE`.
    u32 bases;
    // A row pair, from the plane. It is read from global memory, since wide tiles are too rare to be given room in a stage.
    u32 high_nibbles;

    INLINE bool is_wide() const { return bases == WIDE * 0x00010001; }

    INLINE void open(const Matrix& matrix, u32 tile) {
        bases = load_row_pair(matrix.bases(tile));
        high_nibbles = 0;
    }

    // The tile is named again, since its plane's address would hold two registers that the main loops cannot spare.
    INLINE void begin_slab(const Matrix& matrix, u32 tile, u32 index) {
        if (!__any_sync(ALL_LANES, is_wide())) return;
        high_nibbles = load_row_pair(matrix.high_nibbles(opaque(tile)) + index * TILE_ROWS);
    }

    // The E8M0 scales of a block, as a row pair.
    INLINE u32 scales(Slab<MXFP4> slab, u32 block) const {
        u32 offsets = nibbles_of_block(load_row_pair(slab.scale_at(0)), block);
        return offsets + (is_wide() ? nibbles_of_block(high_nibbles, block) * 16 : bases);
    }

    INLINE BlockWeights dequantise(Slab<MXFP4> slab, u32 block) const {
        constexpr u32 TWO_TO_THE_127 = 0x7f007f00;
        // An E8M0 scale is the exponent field of a BF16.
        u32 factors = scales(slab, block) << 7;
        auto octet = [&](u32 word, u32 half) {
            uint4 halved = multiply_bf16x8(tiny_bf16_of_e2m1(word, SMALL_MAGNITUDES), TWO_TO_THE_127);
            return multiply_bf16x8(halved, both_halves(factors, half));
        };
        uint2 words = slab.words(block, 0);
        return BlockWeights::of_rows(octet(words.x, 0), octet(words.y, 1));
    }
};

// The short way to read MXFP4, for a narrow tile with scales anywhere near a real model's. It folds the codes' missing
// power of two into the scale, so a pair of weights takes one multiplication.
struct FoldingReader {
    // 2^128 times a scale would overflow BF16 from the scale 1 on, so 2^16 of it are left to the sums.
    static constexpr u32 FOLDED_POWER = 112;
    static constexpr float SUMS_FACTOR = 1 << (128 - FOLDED_POWER);
    // With the greatest offset, the exponent field is then 254, which is the greatest finite one.
    static constexpr u32 MAX_BASE = 254 - FOLDED_POWER - 15;
    // Far above where a weight, or its product with an activation, would become subnormal.
    static constexpr u32 MIN_BASE = 64;

    // A row pair of BF16.
    u32 base_factors;
    // An instruction holds only one constant, and the compiler would move this one into a register before each use.
    u32 small_magnitudes = opaque(SMALL_MAGNITUDES);

    // All lanes must call this together.
    static INLINE bool can_read(const TileReader<MXFP4>& tile) {
        auto fits = [](u32 base) { return base >= MIN_BASE && base <= MAX_BASE; };
        return __all_sync(ALL_LANES, fits(tile.bases & 0xffff) && fits(tile.bases >> 16));
    }

    INLINE explicit FoldingReader(const TileReader<MXFP4>& tile)
        : base_factors((tile.bases + FOLDED_POWER * 0x00010001) << 7) {}

    INLINE void begin_slab(const Matrix&, u32, u32) {}

    INLINE BlockWeights dequantise(Slab<MXFP4> slab, u32 block) const {
        // The multiplication moves either block's offsets to the exponent fields, which spares a shift.
        u32 offsets = load_row_pair(slab.scale_at(0)) & 0x000f000f << 4 * block;
        u32 factors;
        asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(factors) : "r"(offsets), "r"(128 >> 4 * block), "r"(base_factors));
        auto octet = [&](u32 word, u32 half) {
            return multiply_bf16x8(tiny_bf16_of_e2m1(word, small_magnitudes), both_halves(factors, half));
        };
        uint2 words = slab.words(block, 0);
        return BlockWeights::of_rows(octet(words.x, 0), octet(words.y, 1));
    }
};
