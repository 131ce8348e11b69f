// A warp's ring of cp.async stages, through which one run of a tile's slabs passes in a streaming GEMM.
#pragma once
#include "slab.cuh"

// A slab of MXFP4 ends in the middle of a sector. A copy that shifts bytes within their sectors falls apart into one
// request to L2 for each lane, and an H100's L2 takes those at only half the memory's rate. So a stage holds two such
// slabs, and they start as far into the stage as they do into their first sector.
template <WeightDtype DTYPE, u32 RING_BYTES> struct SlabRing {
    using Weights = Slab<DTYPE>;
    // Int2's slabs are so small that pairs spare it many waits.
    static constexpr u32 STAGE_SLABS = DTYPE == MXFP4 || DTYPE == INT2 ? 2 : 1;
    static constexpr u32 MAX_SHIFT = Weights::BYTES % SECTOR;
    static constexpr u32 STAGE_BYTES = STAGE_SLABS * (Weights::BYTES + MAX_SHIFT);
    static constexpr u32 STAGES = RING_BYTES / STAGE_BYTES;

    // Both are addresses in shared memory, and must be opaque. If ptxas finds a part in a copy's destination that all
    // lanes share, it makes an illegal instruction of a copy with a cache policy. It does so until CUDA 13.4.
    u32 stage;
    u32 last_stage;
    u32 shift;
    // What the next stage starts with, plus this lane's offset.
    const u8* source;
    CachePolicy policy;

    // Starts to fill the ring.
    INLINE SlabRing(u8* ring, const u8* first_slab, int slabs, CachePolicy policy)
        : stage(opaque(shared_address(ring))), last_stage(stage + (STAGES - 1) * STAGE_BYTES),
          shift(u32(u64(first_slab)) & MAX_SHIFT), source(first_slab - shift + Weights::lane_offset()), policy(policy) {
        UNROLL for (u32 index = 0; index < STAGES; index++) fetch(stage + index * STAGE_BYTES, slabs - index * STAGE_SLABS);
    }

    INLINE void fetch(u32 to, int unfetched_slabs) {
        int bytes = unfetched_slabs > 0 ? shift + min(unfetched_slabs, int(STAGE_SLABS)) * Weights::BYTES : 0;
        Weights::template fetch<STAGE_BYTES>(shared_pointer(to), source, bytes, policy);
        source += STAGE_SLABS * Weights::BYTES;
        commit_copies();
    }

    // Waits for the next slab, whose number in the run has this parity.
    INLINE Weights front(u32 parity) const {
        u32 place = parity % STAGE_SLABS;
        if (place == 0) {
            await_copies<STAGES - 1>();
            __syncwarp();
        }
        return {shared_pointer(stage), shift + place * Weights::BYTES};
    }

    // Refills a stage as soon as every lane has its slabs in registers. So all stages are in flight during the mma.
    INLINE void pop(u32 parity, int later_slabs) {
        if (parity % STAGE_SLABS + 1 < STAGE_SLABS) return;
        __syncwarp();
        fetch(stage, later_slabs - (STAGES - 1) * STAGE_SLABS);
        stage = stage == last_stage ? stage - (STAGES - 1) * STAGE_BYTES : stage + STAGE_BYTES;
    }
};
