// The PTX of the tensor cores (mma), and of the asynchronous copies (cp.async) and loads (ldmatrix) that feed them.
//
// An mma spreads its operands over a warp. Lane 4g + t holds rows g and g + 8 of A and of the sums, and column g of B.
#pragma once
#include "numbers.cuh"

// The bytes of the widest copy or load that a thread can make.
constexpr u32 CHUNK = 16;

// The g and the t of lane 4g + t.
INLINE u32 lane_group() { return lane_id() / 4; }
INLINE u32 lane_in_group() { return lane_id() % 4; }

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
INLINE u8* shared_pointer(u32 address) { return static_cast<u8*>(__cvta_shared_to_generic(address)); }

// Starts to copy a chunk from global to shared memory. The copy holds no register while it is in flight, and it
// bypasses L1, where bytes that are read once would only evict others. A chunk that is not `wanted` is filled with zeros
// and is not read.
INLINE void copy_chunk(void* to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0)
                 : "memory");
}

// The same, but a chunk that is not `wanted` is left alone. The compiler would make a branch of an `if`, which in a warp
// that may diverge takes several instructions more than this predicate.
INLINE void copy_chunk_if(bool wanted, void* to, const void* from) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
                 ::"r"(shared_address(to)), "l"(from), "r"(u32(wanted))
                 : "memory");
}

// Tells L2 how long to keep what a copy reads. A line that is `evict_first` displaces no ordinary one.
struct CachePolicy {
    u64 bits;

    static INLINE CachePolicy of(bool evict_first) {
        u64 first, normal;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
        return {evict_first ? first : normal};
    }
};

// `to` must be made from an `opaque` address. slab_ring.cuh says why.
INLINE void copy_chunk_if(bool wanted, void* to, const void* from, CachePolicy policy) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3; }"
                 ::"r"(shared_address(to)), "l"(from), "r"(u32(wanted)), "l"(policy.bits)
                 : "memory");
}

// Only whole chunks can bypass L1, so this copy of four bytes goes through it.
INLINE void copy_word(void* to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Closes a group of copies. A pipeline commits once a stage, even with nothing to copy, so that groups count stages.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest `PENDING` of this thread's groups. Other threads' copies need a barrier as well.
template <u32 PENDING> INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices from shared memory as an mma wants them. Lanes 8m to 8m + 7 name the rows of matrix m.
INLINE uint4 load_matrices(const void* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

INLINE uint4 load_matrices_transposed(const void* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

// sums += A (16 x 16) times B (16 x 8). Of the sums, `x` and `y` are columns 2t and 2t + 1 of row g, and `z` and `w`
// are the same columns of row g + 8.
INLINE void mma_bf16(float4& sums, uint4 a, u32 b_low, u32 b_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

#if __CUDA_ARCH__ / 100 == 12
// sums += A (16 x 32, E2M1 in bits 2 to 5 of each byte) times B (32 x 8, E4M3). The tensor core applies the scales:
// the low byte of `a_scale` to row g + 8 (t % 2), and that of `b_scale` to column g.
INLINE void mma_block_scaled(float4& sums, uint4 a, u32 a_scale, uint2 b, u32 b_scale) {
    asm volatile("mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e2m1.e4m3.f32.ue8m0 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {0, 0}, {%11}, {0, 0};"
                 : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(a_scale), "r"(b_scale));
}
#endif
