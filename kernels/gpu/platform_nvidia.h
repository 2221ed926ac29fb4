// Everything that is particular to NVIDIA GPUs. platform_amd.h defines the same names.
#pragma once

#define INLINE static __device__ __forceinline__
#define INLINE_METHOD __device__ __forceinline__
#define SHARED __shared__ __align__(16)
#define TABLE static __device__ const
#define UNROLL _Pragma("unroll")
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void

// Whether the loads of eight lanes collide where they reach the same 16 bytes of two cache lines.
constexpr bool CACHE_HAS_BANKS = true;

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_x() { return blockIdx.x; }
INLINE int block_y() { return blockIdx.y; }
INLINE void barrier() { __syncthreads(); }
INLINE int atomic_add(int* shared, int value) { return atomicAdd(shared, value); }

// From Hopper on, a kernel may be started while the one before it runs, which hides the gap between
// them. Until `await_previous_kernel` returns it may write nothing, nor read what that one writes.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");  // before the wait, it is 3% slower
#endif
}

// Reads, before that wait, what an earlier kernel wrote. The L1 cache may hold an older value.
template <class T>
INLINE T load_early(const T* address) {
    return __ldcg(address);
}

// Asks for these bytes to be brought to the L2 cache, however many they are.
INLINE void prefetch(const void* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    const u64 start = (u64(address) + 15) & ~15ull, end = (u64(address) + bytes) & ~15ull;
    if (start >= end) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(u32(end - start)));
#endif
}

// A flag in host memory. What a thread wrote before `flush_to_host` arrives before a later
// `signal`.
INLINE void flush_to_host() { __threadfence_system(); }

INLINE void signal(u32* flag, u32 value) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

INLINE u32 observe(const u32* flag) {
    u32 value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

// Counts a block in, after a barrier, and tells whether it is the last of `blocks`. That one sees
// what all have written, after another barrier, and leaves the count at zero. No block waits.
INLINE bool arrives_last(u32* count, u32 blocks) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(count), "r"(blocks - 1)
                 : "memory");
    return earlier == blocks - 1;
}

// Between two looks at a flag: a few microseconds.
INLINE void nap() { __nanosleep(2000); }

// The value of lane (this lane ^ mask), for a mask below 32. All 32 lanes must call it.
INLINE u32 exchange_any(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// The same, and on AMD quicker, where all lanes have the same mask.
INLINE u32 exchange(u32 value, int mask) { return exchange_any(value, mask); }

INLINE u32 float_bits(float x) { return __float_as_uint(x); }
INLINE float bits_float(u32 x) { return __uint_as_float(x); }
INLINE float abs_f(float x) { return fabsf(x); }
INLINE float min_f(float a, float b) { return fminf(a, b); }
INLINE float max_f(float a, float b) { return fmaxf(a, b); }
INLINE float fma_f(float a, float b, float c) { return fmaf(a, b, c); }
INLINE float log_f(float x) { return logf(x); }
INLINE float sqrt_f(float x) { return sqrtf(x); }
INLINE float reciprocal(float x) { return __fdividef(1.0f, x); }  // to 2 units in the last place
INLINE int round_to_int(float x) { return __float2int_rn(x); }
INLINE u32 count_bits(u32 x) { return __popc(x); }
INLINE int dot4(u32 a, u32 b, int sum) { return __dp4a(int(a), int(b), sum); }

// __expf takes three more instructions, to give subnormal results in place of zero.
INLINE float exp_f(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
    return power;
}

// The same value, which the compiler must then keep, and cannot work out again where it is used.
INLINE u32 settled(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Keeps AMD's compiler from putting products off past a branch, for which it spills their operands.
template <int N>
INLINE void settle(float (&)[N]) {}

// The four bytes of `table` that the low nibbles of `indices` name.
INLINE u32 pick_bytes(const Words<4>& table, u32 indices) {
    // The instruction picks among 8 bytes, by the four nibbles of a 16-bit selector.
    const u32 nibbles = indices & 0x0f0f0f0fu;
    const u32 selector = __byte_perm(nibbles | nibbles >> 4, 0, 0x20);
    const u32 low = __byte_perm(table.at[0], table.at[1], selector & 0x7777);
    const u32 high = __byte_perm(table.at[2], table.at[3], selector & 0x7777);
    return __byte_perm(low, high, (selector >> 1 & 0x4444) | 0x3210);
}

// The eight bytes of `table` that the nibbles of `indices` name. Each is below 8.
INLINE Words<2> pick_octet(const Words<2>& table, u32 indices) {
    Words<2> bytes;
    UNROLL for (int i = 0; i < 2; i++) {
        asm("prmt.b32 %0, %1, %2, %3;"
            : "=r"(bytes.at[i])
            : "r"(table.at[0]), "r"(table.at[1]), "r"(indices >> 16 * i));
    }
    return bytes;
}

// Byte i is that of `second` if `four_bits` has bit i, and else that of `first`.
INLINE u32 choose_bytes(u32 first, u32 second, u32 four_bits) {
    u32 chosen;  // the selector's high bits fill each byte with its own sign
    asm("prmt.b32 %0, %1, 0, 0xba98;" : "=r"(chosen) : "r"(four_bits * 0x10204080u));
    return (first & ~chosen) | (second & chosen);
}

// Byte `index` of `word`, less `zero`. It goes into the mantissa of 2^23, because conversion from
// an integer runs at an eighth of the rate of these two instructions.
INLINE float byte_minus(u32 word, int index, int zero) {
    return bits_float(__byte_perm(word, 0x4b000000u, 0x7440 + index)) - float(0x800000 + zero);
}

INLINE float half_to_float(Half bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

INLINE Half float_to_half(float x) {
    Half bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

INLINE u32 pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return float_to_half(low) | u32(float_to_half(high)) << 16;
#endif
}

// Bytes 2 * index and the next of `word`, less `zero`, as halves. They go into those of 2^10.
INLINE u32 two_bytes_minus(u32 word, int index, int zero) {
    u32 halves = __byte_perm(word, 0x64646464u, 0x4140 + 0x202 * index);
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"((0x6400u + zero) * 0x10001u));
    return halves;
}

INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

#if __CUDA_ARCH__ >= 890
#define HAS_E4M3_CONVERSION 1

INLINE u32 e4m3_to_halves(u16 two) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
    return halves;
}
#endif

INLINE u64 clock_ticks() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

INLINE u8 load_u8(const u8* address) { return __ldg(address); }
INLINE u16 load_u16(const void* address) { return __ldg(static_cast<const u16*>(address)); }

// N words of global memory that this launch does not write, from a multiple of ALIGNMENT bytes.
template <int N, int ALIGNMENT>
INLINE Words<N> load(const void* address) {
    Words<N> words;
    if constexpr (ALIGNMENT == 16) {
        UNROLL for (int i = 0; i < N; i += 4) {
            const uint4 four = __ldg(static_cast<const uint4*>(address) + i / 4);
            words.at[i] = four.x;
            words.at[i + 1] = four.y;
            words.at[i + 2] = four.z;
            words.at[i + 3] = four.w;
        }
    } else if constexpr (ALIGNMENT == 8) {
        UNROLL for (int i = 0; i < N; i += 2) {
            const uint2 two = __ldg(static_cast<const uint2*>(address) + i / 2);
            words.at[i] = two.x;
            words.at[i + 1] = two.y;
        }
    } else if constexpr (ALIGNMENT == 4) {
        UNROLL for (int i = 0; i < N; i++)
            words.at[i] = __ldg(static_cast<const u32*>(address) + i);
    } else {
        // Loads must be aligned, so read the words around the bytes and shift them into place.
        const u32* around = reinterpret_cast<const u32*>(u64(address) & ~3ull);
        const u32 shift = 8 * (u64(address) & (4 - ALIGNMENT));
        u32 loaded[N + 1];
        UNROLL for (int i = 0; i < N; i++)
            loaded[i] = __ldg(around + i);
        loaded[N] = shift ? __ldg(around + N) : 0;
        UNROLL for (int i = 0; i < N; i++) {
            words.at[i] = __funnelshift_r(loaded[i], loaded[i + 1], shift);
        }
    }
    return words;
}

// Aligned words that may be written while the kernel runs, which those of `load` may not.
template <int N = 4>
INLINE Words<N> load_changing(const void* address) {
    struct __align__(N < 4 ? 4 * N : 16) Aligned : Words<N> {};
    __builtin_assume(__isGlobal(address));
    return Aligned(*static_cast<const Aligned*>(address));
}

// 16 aligned bytes, to global or shared memory.
INLINE void store(void* address, const Words<4>& words) {
    *static_cast<uint4*>(address) = make_uint4(words.at[0], words.at[1], words.at[2], words.at[3]);
}

#if __CUDA_ARCH__ >= 800
#define HAS_ASYNC_COPIES 1

// Begins to copy 16 aligned bytes. It takes no registers.
INLINE void copy_to_shared(void* shared, const void* source) {
    const u32 address = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source)
                 : "memory");
}

// Makes one batch of the copies that this thread has begun since the last.
INLINE void end_copy_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches but the latest LEFT.
template <int LEFT>
INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory");
}

#include "gpu/tiles_mma.h"
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gpu/panel_wgmma.h"
#endif
