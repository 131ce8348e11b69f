// The GEMM of the `plain` family, on CUDA cores. It is the fallback, and the yardstick for the other families, so it
// uses neither tensor cores nor asynchronous copies.
//
// A block takes 64 rows and 8 slots, and a thread takes a quarter of one row's columns.
#pragma once
#include "gemm_epilogues.cuh"

constexpr u32 PLAIN_ROWS = 64;
constexpr u32 PLAIN_SLOTS = 8;
// The threads that share a row's columns.
constexpr u32 PLAIN_PARTS = 4;

INLINE void plain_group(const Gemm& gemm, BlockWork work) {
    __shared__ __align__(16) float partial[PLAIN_PARTS][PLAIN_SLOTS][PLAIN_ROWS];
    u32 first_row = work.row_block * PLAIN_ROWS;
    // Neighbouring lanes take neighbouring rows, whose words lie side by side, so their loads coalesce.
    u32 own_row = threadIdx.x % PLAIN_ROWS;
    u32 part = threadIdx.x / PLAIN_ROWS;

    const u8* inputs[PLAIN_SLOTS];
    UNROLL for (u32 slot = 0; slot < PLAIN_SLOTS; slot++) {
        inputs[slot] = gemm.input.values + 2ull * gemm.source(work.first + min(slot, work.count - 1)) * gemm.columns;
    }

    u32 row = work.expert * gemm.rows + first_row + own_row;
    Matrix matrix = row < gemm.int8_from ? gemm.weights(gemm.dtype) : gemm.int8_weights();

    // The main loop dequantises each weight once for all the slots.
    float sums[PLAIN_SLOTS] = {};
    ROLLED for (u32 octet = part; octet < gemm.columns / 8; octet += PLAIN_PARTS) {
        Octet weights = read_octet(matrix, row, octet);
        UNROLL for (u32 slot = 0; slot < PLAIN_SLOTS; slot++) {
            if (slot < work.count) sums[slot] = add_dot(sums[slot], weights, load<uint4>(inputs[slot] + 16 * octet));
        }
    }
    UNROLL for (u32 slot = 0; slot < PLAIN_SLOTS; slot++) partial[part][slot][own_row] = sums[slot];
    __syncthreads();

    // In the epilogue a thread takes four rows of one slot, and adds up their parts.
    u32 slot = threadIdx.x / (PLAIN_ROWS / 4);
    u32 first_of_four = first_row + threadIdx.x % (PLAIN_ROWS / 4) * 4;
    if (slot >= work.count) return;
    run_epilogue(gemm, work.expert, work.first + slot, first_of_four, [&](u32 row) {
        float4 sum = {};
        for (u32 part = 0; part < PLAIN_PARTS; part++) sum = sum + load<float4>(&partial[part][slot][row - first_row]);
        return sum;
    });
}

KERNEL(PLAIN_ROWS * PLAIN_PARTS, 2) plain_gemm(const Gemm gemm) {
    gemm.await_input();
    gemm.for_own_groups(PLAIN_SLOTS, [&](BlockWork work) { plain_group(gemm, work); });
}
