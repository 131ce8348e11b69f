// Types, constants, reductions and single instructions that every kernel uses.
#pragma once

#define INLINE __device__ __forceinline__
// `blocks` is how many blocks must fit on an SM at once. That caps the registers that a thread may have.
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
// A loop over an array must be unrolled, or the array goes from registers to local memory.
#define UNROLL _Pragma("unroll")
// Unrolling any other loop costs registers and instruction cache, so most are kept rolled.
#define ROLLED _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = ~0u;
// L2 moves sectors, four of which make a line.
constexpr u32 SECTOR = 32;
constexpr u32 CACHE_LINE = 128;
constexpr u32 HEAD_DIM = 64;
// The query heads that share one KV head.
constexpr u32 GQA_GROUP = 8;
constexpr u32 PAGE_TOKENS = 64;
constexpr float LOG2_E = 1.44269504f;

extern __shared__ __align__(128) u8 dynamic_shared[];

INLINE u32 lane_id() { return threadIdx.x % WARP; }
INLINE u32 warp_id() { return threadIdx.x / WARP; }
// Proves to the compiler that all lanes have one value, so a branch on it needs no reconvergence.
INLINE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }
INLINE u32 uniform_warp_id() { return uniform(warp_id()); }
// `value`, of which the compiler then knows nothing: not even that all lanes have the same. It would drop the shuffle of
// such a value, but it cannot see through that of one which differs by lane.
INLINE u32 opaque(u32 value) { return __shfl_sync(ALL_LANES, value ^ lane_id(), lane_id()) ^ lane_id(); }
INLINE float infinity() { return __uint_as_float(0x7f800000); }

// With a vector type such as `uint4`, each of these is one wide instruction. `address` must be aligned for `T`.
template <typename T> INLINE T load(const void* address) { return *static_cast<const T*>(address); }
template <typename T> INLINE void store(void* address, T value) { *static_cast<T*>(address) = value; }

// Starts to bring one cache line into L2.
INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Programmatic dependent launch (PDL), from sm_90 on.
//
// A decoding step is hundreds of kernels of a few microseconds each, so the gaps between them matter. With PDL a
// kernel starts while earlier ones still run, and can fetch its weights meanwhile. Until it has waited, it may read
// only what no running kernel writes, and it may write nothing.

// Returns once the kernels before this one have ended. Every block must call it, even one without work: the next
// kernel waits only for this one, and relies on this one having waited for the rest.
INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel see, before it waits, all that this thread has seen. Starting it orders no memory.
INLINE void publish_to_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.release.gpu;" ::: "memory");
#endif
}

// The next kernel may start once every block of this one has called this or ended.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// One instruction of the special function unit, without the handling of subnormals that `exp2f` adds.
INLINE float fast_exp2(float power) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

struct Add {
    template <typename T> INLINE T operator()(T left, T right) const { return left + right; }
};

struct Max {
    template <typename T> INLINE T operator()(T left, T right) const { return max(left, right); }
};

// Reduces each aligned run of `LANES` lanes, and gives all of them the result. The butterfly of shuffles needs no
// shared memory, and its fixed order makes a sum repeat bit for bit.
template <u32 LANES = WARP, typename T, typename Combine>
INLINE T warp_reduce(T value, Combine combine, u32 members = ALL_LANES) {
    UNROLL for (u32 distance = LANES / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(members, value, distance));
    }
    return value;
}

// Reduces over a block of `WARPS` warps, which is a power of two, and gives every thread the result.
template <u32 WARPS, typename T, typename Combine> INLINE T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[WARPS];
    value = warp_reduce(value, combine);
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    value = of_warp[lane_id() % WARPS];
    // This barrier keeps the next call from overwriting what a slower warp has yet to read.
    __syncthreads();
    return warp_reduce<WARPS>(value, combine);
}

// The sum of `value` over the threads before this one, in a block of `WARPS` warps.
template <u32 WARPS> INLINE u64 block_exclusive_sum(u64 value) {
    __shared__ u64 of_warp[WARPS];
    u64 sum = value;
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        u64 earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane_id() >= distance) sum += earlier;
    }
    if (lane_id() == WARP - 1) of_warp[warp_id()] = sum;
    __syncthreads();
    UNROLL for (u32 warp = 0; warp + 1 < WARPS; warp++) sum += warp < warp_id() ? of_warp[warp] : 0;
    // This barrier keeps the next call from overwriting what a slower warp has yet to read.
    __syncthreads();
    return sum - value;
}

// True in the last of `blocks` blocks to call it, which then sees all that the others wrote before their calls.
// That block can finish the others' work, which saves a launch. The increment wraps, so the counter `ticket` starts
// and ends as zero and needs no clearing between kernels.
INLINE bool arrives_last(u32* ticket, u32 blocks) {
    bool is_last = false;
    // The two barriers extend one thread's release and acquire to the whole block.
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 arrived_before;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(arrived_before)
                     : "l"(ticket), "r"(blocks - 1)
                     : "memory");
        is_last = arrived_before == blocks - 1;
    }
    return __syncthreads_or(is_last);
}
