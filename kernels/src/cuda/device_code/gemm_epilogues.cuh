// What every GEMM does with its sums. Only the main loops differ by family.
//
// An epilogue takes four rows of one slot. Its constructor starts the loads that it needs, and `finish` uses them. A
// block that waits for memory there computes nothing, so a thread with many epilogues constructs several at once.
//
// `finish` gets `sums(row)`, which gives any four of the block's rows for that slot, before their bias.
#pragma once
#include "gemm.cuh"

// The biases of four rows. Those of the padding are zero.
INLINE float4 bias_at(const Gemm& gemm, u32 expert, u32 row) {
    if (!gemm.bias) return {};
    const u16* own = gemm.bias + u64(expert) * gemm.bias_rows + row;
    if (row + 4 <= gemm.bias_rows) return from_bf16x4(load<uint2>(own));
    auto one = [&](u32 index) { return row + index < gemm.bias_rows ? low_bf16(own[index]) : 0.0f; };
    return {one(0), one(1), one(2), one(3)};
}

// What the epilogues of four rows have in common, whatever their slot.
struct RowBiases {
    u32 row;
    float4 own;
    // For QKV: those of the rows that RoPE pairs with these, which are half a head away.
    float4 partner;

    INLINE RowBiases(const Gemm& gemm, u32 expert, u32 row)
        : row(row), own(bias_at(gemm, expert, row)), partner(gemm.epilogue == QKV ? bias_at(gemm, expert, partner_row()) : float4{}) {}

    INLINE u32 partner_row() const { return row ^ HEAD_DIM / 2; }
};

struct StoreEpilogue {
    INLINE StoreEpilogue(const Gemm&, u32, u32) {}

    template <typename Sums> INLINE void finish(const Gemm& gemm, u32 slot, const RowBiases& rows, Sums sums) const {
        store(gemm.output.values + 4 * (u64(slot) * gemm.rows + rows.row), sums(rows.row) + rows.own);
    }
};

struct AccumulateEpilogue {
    float4 residual;

    INLINE AccumulateEpilogue(const Gemm& gemm, u32 slot, u32 row)
        : residual(load<float4>(gemm.output.values + 4 * (u64(slot) * gemm.rows + row))) {}

    template <typename Sums> INLINE void finish(const Gemm& gemm, u32 slot, const RowBiases& rows, Sums sums) const {
        store(gemm.output.values + 4 * (u64(slot) * gemm.rows + rows.row), residual + (sums(rows.row) + rows.own));
    }
};

// The matrix has the rows of Q, then of K, then of V.
struct QkvEpilogue {
    static constexpr u32 HALF_HEAD = HEAD_DIM / 2;
    static constexpr float QUERY_SCALE = 0.125f;

    float4 cos, sin;
    uint2 place;

    INLINE QkvEpilogue(const Gemm& gemm, u32 slot, u32 row)
        : cos(load<float4>(gemm.rotations + slot * HEAD_DIM + row % HALF_HEAD)),
          sin(load<float4>(gemm.rotations + slot * HEAD_DIM + row % HALF_HEAD + HALF_HEAD)),
          place(gemm.kv_places[slot]) {}

    template <typename Sums> INLINE void finish(const Gemm& gemm, u32 slot, const RowBiases& rows, Sums sums) const {
        const KvCache& kv_cache = gemm.kv_cache;
        u32 head = rows.row / HEAD_DIM;
        u32 dimension = rows.row % HEAD_DIM;
        u32 query_heads = kv_cache.kv_heads * GQA_GROUP;
        bool is_value = head >= query_heads + kv_cache.kv_heads;
        float4 own = sums(rows.row) + rows.own;
        if (!is_value) {
            float4 turned = (sums(rows.partner_row()) + rows.partner) * sin * (dimension < HALF_HEAD ? -1.0f : 1.0f);
            own = {fmaf(own.x, cos.x, turned.x), fmaf(own.y, cos.y, turned.y),
                   fmaf(own.z, cos.z, turned.z), fmaf(own.w, cos.w, turned.w)};
        }
        if (head < query_heads) {
            store(gemm.output.values + 2 * (u64(slot) * query_heads * HEAD_DIM + rows.row), to_bf16x4(own * QUERY_SCALE));
            return;
        }
        u32 kv_head = head - query_heads - (is_value ? kv_cache.kv_heads : 0);
        kv_cache.write(kv_cache.at(place.x, kv_head, is_value ? VALUES : KEYS, place.y, dimension), own);
    }
};

// For MXFP8 output, 16 neighbouring lanes must finish together for 64 consecutive rows, which share a scale.
struct SwigluEpilogue {
    INLINE SwigluEpilogue(const Gemm&, u32, u32) {}

    static INLINE float swiglu(float gate, float up, float limit) {
        constexpr float ALPHA = 1.702f;
        // Unlike fminf, these comparisons keep a NaN.
        gate = gate > limit ? limit : gate;
        up = fabsf(up) > limit ? copysignf(limit, up) : up;
        return __fdividef(gate, 1.0f + fast_exp2(gate * (-ALPHA * LOG2_E))) * (up + 1.0f);
    }

    template <typename Sums> INLINE void finish(const Gemm& gemm, u32 slot, const RowBiases& rows, Sums sums) const {
        float4 own = sums(rows.row) + rows.own;
        float limit = gemm.swiglu_limit;
        gemm.output.write<2>((u64(slot) * gemm.rows + rows.row) / 2, {swiglu(own.x, own.y, limit), swiglu(own.z, own.w, limit)});
    }
};

struct WeightedEpilogue {
    u32 assignment;
    float weight;

    INLINE WeightedEpilogue(const Gemm& gemm, u32 slot, u32)
        : assignment(gemm.assignments[slot]), weight(gemm.routing_weights[assignment]) {}

    template <typename Sums> INLINE void finish(const Gemm& gemm, u32, const RowBiases& rows, Sums sums) const {
        store(gemm.output.values + 2 * (u64(assignment) * gemm.rows + rows.row), to_bf16x4((sums(rows.row) + rows.own) * weight));
    }
};

// Names a type in an argument.
template <typename Named> struct Kind {
    using Type = Named;
};

// Calls `run` with the kind of the GEMM's epilogue, so that no loop over slots has to ask.
template <typename Run> INLINE void with_epilogue(const Gemm& gemm, Run run) {
    if (gemm.epilogue == STORE) run(Kind<StoreEpilogue>());
    else if (gemm.epilogue == ACCUMULATE) run(Kind<AccumulateEpilogue>());
    else if (gemm.epilogue == QKV) run(Kind<QkvEpilogue>());
    else if (gemm.epilogue == SWIGLU) run(Kind<SwigluEpilogue>());
    else run(Kind<WeightedEpilogue>());
}

// The whole epilogue of four rows of a slot, for a thread that has few of them.
template <typename Sums> INLINE void run_epilogue(const Gemm& gemm, u32 expert, u32 slot, u32 row, Sums sums) {
    with_epilogue(gemm, [&](auto kind) {
        typename decltype(kind)::Type epilogue(gemm, slot, row);
        epilogue.finish(gemm, slot, RowBiases(gemm, expert, row), sums);
    });
}
