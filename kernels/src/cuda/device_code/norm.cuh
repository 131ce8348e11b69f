// The residual stream: adding to it, its RMSNorm, and dropping rows from it.
//
// A block has one row. Its threads take consecutive quads of columns, so their accesses are 16 bytes and coalesce. The
// row stays in their registers, since a decoding step waits for every trip to the memory that this kernel makes.
#pragma once
#include "numbers.cuh"

constexpr u32 NORM_WARPS = 8;
constexpr u32 NORM_THREADS = NORM_WARPS * WARP;
constexpr u32 NORM_QUADS = 3;
// cuda/mod.rs refuses a wider model.
constexpr u32 MAX_HIDDEN = 4 * NORM_QUADS * NORM_THREADS;

// One thread's columns of a row. Those past the row's end are zero.
struct RowShare {
    float4 quads[NORM_QUADS];
};

struct Norm {
    // The count is in memory, because a CUDA graph fixes the arguments and serves steps of several sizes.
    const u32* row_count;
    float* residual;
    // What is added first: the embedding, or the experts' weighted outputs. BF16, indexed [row][term][column].
    const u16* terms;
    const float* weights;
    // The result, in BF16.
    u8* normed;
    // The result again, in MXFP8, unless its scales are null.
    Activations quantised;
    u32 hidden;
    u32 term_count;
    // Whether the residual stream's old contents are ignored, as they are before the first layer.
    u32 starts_from_zero;
    float epsilon;

    // Whether this thread's quad of that number lies within the row, and where.
    INLINE bool has_quad(u32 quad) const { return column_of(quad) < hidden; }
    static INLINE u32 column_of(u32 quad) { return 4 * (quad * NORM_THREADS + threadIdx.x); }

    INLINE RowShare load_share(const float* row) const {
        RowShare share;
        UNROLL for (u32 quad = 0; quad < NORM_QUADS; quad++) {
            share.quads[quad] = has_quad(quad) ? load<float4>(row + column_of(quad)) : float4{};
        }
        return share;
    }

    // Every thread of the block calls this.
    INLINE float inverse_rms(const RowShare& values) const {
        float squares = 0;
        UNROLL for (float4 quad : values.quads) squares = add_dot(squares, quad, quad);
        return 1.0f / sqrtf(block_reduce<NORM_WARPS>(squares, Add()) / hidden + epsilon);
    }

    INLINE void write_normed(u32 row, const RowShare& values, float inverse_rms, const RowShare& own_weights) const {
        UNROLL for (u32 quad = 0; quad < NORM_QUADS; quad++) {
            if (!has_quad(quad)) break;
            u64 index = u64(row) * hidden + column_of(quad);
            float4 value = values.quads[quad] * inverse_rms * own_weights.quads[quad];
            store(normed + 2 * index, to_bf16x4(value));
            if (quantised.scales) quantised.write<4>(index, {value.x, value.y, value.z, value.w});
        }
    }

    // Adds a row's terms to `sums`, in order.
    INLINE void add_terms(RowShare& sums, u32 row) const {
        // gpt-oss has four experts for a token, and all their loads are in flight together.
        constexpr u32 AT_ONCE = 4;
        ROLLED for (u32 first = 0; first < term_count; first += AT_ONCE) {
            uint2 loaded[AT_ONCE][NORM_QUADS];
            UNROLL for (u32 term = 0; term < AT_ONCE; term++) {
                const u16* values = terms + (u64(row) * term_count + first + term) * hidden;
                UNROLL for (u32 quad = 0; quad < NORM_QUADS; quad++) {
                    loaded[term][quad] = first + term < term_count && has_quad(quad) ? load<uint2>(values + column_of(quad)) : uint2{};
                }
            }
            UNROLL for (auto& term : loaded) {
                UNROLL for (u32 quad = 0; quad < NORM_QUADS; quad++) sums.quads[quad] = sums.quads[quad] + from_bf16x4(term[quad]);
            }
        }
    }
};

// Adds the terms to the residual stream, in order and without atomics, and norms the sum.
KERNEL(NORM_THREADS, 4) add_and_norm(const Norm args) {
    // This kernel hardly uses the memory, so the GEMM that follows may fetch its first weights meanwhile.
    let_next_kernel_start();
    u32 row = blockIdx.x;
    u32 row_count = *args.row_count;
    RowShare weights = args.load_share(args.weights);
    wait_for_earlier_kernels();
    if (row >= row_count) return;

    float* residual = args.residual + u64(row) * args.hidden;
    RowShare sums = args.starts_from_zero ? RowShare{} : args.load_share(residual);
    args.add_terms(sums, row);
    UNROLL for (u32 quad = 0; quad < NORM_QUADS; quad++) {
        if (args.term_count > 0 && args.has_quad(quad)) store(residual + args.column_of(quad), sums.quads[quad]);
    }
    args.write_normed(row, sums, args.inverse_rms(sums), weights);
}

struct Gather {
    // The row of `from` that each row of `to` takes.
    const u32* sources;
    const float* from;
    float* to;
    u32 width;
};

// Keeps the rows that need logits, so that the last layer of a prefill computes no others.
KERNEL(NORM_THREADS, 4) gather_rows(const Gather args) {
    wait_for_earlier_kernels();
    const float* from = args.from + u64(args.sources[blockIdx.x]) * args.width;
    for (u32 column = 4 * threadIdx.x; column < args.width; column += 4 * NORM_THREADS) {
        store(args.to + u64(blockIdx.x) * args.width + column, load<float4>(from + column));
    }
}
