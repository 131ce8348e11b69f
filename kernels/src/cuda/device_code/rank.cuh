// What a rank of a split model does just before and just after NCCL's collectives.
#pragma once
#include "norm.cuh"

// Sums each row's terms into `normed`, in BF16, so that one row crosses the link and not one for each expert.
KERNEL(NORM_THREADS, 4) sum_terms(const Norm args) {
    u32 row = blockIdx.x;
    u32 row_count = *args.row_count;
    wait_for_earlier_kernels();
    if (row >= row_count) return;

    RowShare sums = {};
    args.add_terms(sums, row);
    UNROLL for (u32 quad = 0; quad < NORM_QUADS; quad++) {
        u64 index = u64(row) * args.hidden + args.column_of(quad);
        if (args.has_quad(quad)) store(args.normed + 2 * index, to_bf16x4(sums.quads[quad]));
    }
}

struct JoinLogits {
    // Indexed [rank][request][row that the rank scans].
    const float* gathered;
    // Indexed [request][token].
    float* logits;
    u32 scanned_rows;
    u32 logits_stride;
};

// Lays the ranks' logits end to end, as the sampler reads them. A row of the grid has one request.
KERNEL(NORM_THREADS, 4) join_logits(const JoinLogits args) {
    wait_for_earlier_kernels();
    u32 token = 4 * (blockIdx.x * NORM_THREADS + threadIdx.x);
    if (token >= args.logits_stride) return;
    u32 rank = token / args.scanned_rows;
    // A run that would pass the end starts earlier, as in `Share::lm_head_rows`.
    u32 first_row = min(rank * args.scanned_rows, args.logits_stride - args.scanned_rows);
    const float* from = args.gathered + u64(rank * gridDim.y + blockIdx.y) * args.scanned_rows + (token - first_row);
    store(args.logits + u64(blockIdx.y) * args.logits_stride + token, load<float4>(from));
}
