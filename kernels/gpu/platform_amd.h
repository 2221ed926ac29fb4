// Everything that is particular to AMD GPUs, from clang's builtins: only rocWMMA needs ROCm.
// platform_nvidia.h defines the same names, and says what each means.
//
// Kernels think in warps of 32 lanes and exchange values only inside one, so a 64-lane wave is
// simply two warps. Only a matrix tile spans the whole wave.
#pragma once

#define INLINE_METHOD __attribute__((device, always_inline))
#define INLINE static inline INLINE_METHOD
#define SHARED __attribute__((shared, aligned(16)))
#define TABLE static __attribute__((device)) const
#define UNROLL _Pragma("unroll")
#define KERNEL(threads, blocks) \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

constexpr bool CACHE_HAS_BANKS = false;

INLINE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
INLINE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
INLINE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }

INLINE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

INLINE int atomic_add(int* shared, int value) {
    return __scoped_atomic_fetch_add(shared, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

INLINE void await_previous_kernel() {}
INLINE void prefetch(const void*, u32) {}

template <class T>
INLINE T load_early(const T* address) {
    return *address;
}

INLINE void flush_to_host() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }

INLINE void signal(u32* flag, u32 value) {
    __scoped_atomic_store_n(flag, value, __ATOMIC_RELEASE, __MEMORY_SCOPE_SYSTEM);
}

INLINE u32 observe(const u32* flag) {
    return __scoped_atomic_load_n(flag, __ATOMIC_ACQUIRE, __MEMORY_SCOPE_SYSTEM);
}

INLINE void nap() { __builtin_amdgcn_s_sleep(127); }

INLINE bool arrives_last(u32* count, u32 blocks) {
    return __builtin_amdgcn_atomic_inc32(count, blocks - 1, __ATOMIC_ACQ_REL, "agent") ==
           blocks - 1;
}

INLINE u32 exchange_any(u32 value, int mask) {
    // The instruction takes a byte address, and ignores the bits above the wave's size.
    return __builtin_amdgcn_ds_bpermute(((thread_index() & 63) ^ mask) << 2, value);
}

// RDNA exchanges between registers, and CDNA through the LDS unit.
INLINE u32 exchange(u32 value, int mask) {
#ifndef __GFX9__
    constexpr int ROW_XMASK = 0x160;
    if (mask == 1) return __builtin_amdgcn_update_dpp(0u, value, ROW_XMASK + 1, 15, 15, true);
    if (mask == 2) return __builtin_amdgcn_update_dpp(0u, value, ROW_XMASK + 2, 15, 15, true);
    if (mask == 4) return __builtin_amdgcn_update_dpp(0u, value, ROW_XMASK + 4, 15, 15, true);
    if (mask == 8) return __builtin_amdgcn_update_dpp(0u, value, ROW_XMASK + 8, 15, 15, true);
    if (mask == 16) return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, 0, 0);
#endif
    return exchange_any(value, mask);
}

INLINE u32 float_bits(float x) { return __builtin_bit_cast(u32, x); }
INLINE float bits_float(u32 x) { return __builtin_bit_cast(float, x); }
INLINE float abs_f(float x) { return __builtin_fabsf(x); }
INLINE float min_f(float a, float b) { return __builtin_fminf(a, b); }
INLINE float max_f(float a, float b) { return __builtin_fmaxf(a, b); }
INLINE float fma_f(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE float exp_f(float x) { return __builtin_amdgcn_exp2f(x * 1.44269504f); }
INLINE float log_f(float x) { return __builtin_amdgcn_logf(x) * 0.693147181f; }
INLINE float sqrt_f(float x) { return __builtin_amdgcn_sqrtf(x); }
INLINE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
INLINE int round_to_int(float x) { return int(__builtin_rintf(x)); }
INLINE u32 count_bits(u32 x) { return __builtin_popcount(x); }

INLINE int dot4(u32 a, u32 b, int sum) {
#if defined(__GFX11__) || defined(__GFX12__)
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#else
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#endif
}

INLINE u32 settled(u32 value) { return value; }

template <class T, int N>
INLINE void settle(Vector<T, N>& values) {
    asm volatile("" : "+v"(values));
}

template <class T, int N>
INLINE void settle(T (&)[N]) {}

INLINE u32 pick_bytes(const Words<4>& table, u32 indices) {
    const u32 within_half = indices & 0x07070707u;
    const u32 low = __builtin_amdgcn_perm(table.at[1], table.at[0], within_half);
    const u32 high = __builtin_amdgcn_perm(table.at[3], table.at[2], within_half);
    return __builtin_amdgcn_perm(high, low, (indices >> 1 & 0x04040404u) | 0x03020100u);
}

INLINE Words<2> pick_octet(const Words<2>& table, u32 indices) {
    const u32 even = __builtin_amdgcn_perm(table.at[1], table.at[0], indices & 0x07070707u);
    const u32 odd = __builtin_amdgcn_perm(table.at[1], table.at[0], indices >> 4 & 0x07070707u);
    return {__builtin_amdgcn_perm(odd, even, 0x05010400u),
            __builtin_amdgcn_perm(odd, even, 0x07030602u)};
}

INLINE u32 choose_bytes(u32 first, u32 second, u32 four_bits) {
    const u32 chosen = (four_bits & 15) * 0x00810204u & 0x04040404u;
    return __builtin_amdgcn_perm(second, first, chosen | 0x03020100u);
}

INLINE float byte_minus(u32 word, int index, int zero) {
    return float(word >> 8 * index & 255) - float(zero);
}

INLINE float half_to_float(Half bits) { return __builtin_bit_cast(_Float16, bits); }
INLINE Half float_to_half(float x) { return __builtin_bit_cast(Half, _Float16(x)); }

INLINE u32 pack_halves(float low, float high) {
    return __builtin_bit_cast(u32, Vector<_Float16, 2>{_Float16(low), _Float16(high)});
}

using TwoHalves = Vector<_Float16, 2>;

INLINE u32 two_bytes_minus(u32 word, int index, int zero) {
    const u32 halves = __builtin_amdgcn_perm(0x64646464u, word, 0x04010400u + 0x00020002u * index);
    return __builtin_bit_cast(u32, __builtin_bit_cast(TwoHalves, halves) - _Float16(1024 + zero));
}

INLINE u32 fma_halves(u32 a, u32 b, u32 c) {
    const auto halves = [](u32 bits) { return __builtin_bit_cast(TwoHalves, bits); };
    return __builtin_bit_cast(u32, __builtin_elementwise_fma(halves(a), halves(b), halves(c)));
}

INLINE u64 clock_ticks() { return __builtin_readsteadycounter(); }

// Naming the address space gives global loads even for addresses that come from an expert table.
#define GLOBAL_MEMORY __attribute__((address_space(1)))

INLINE u8 load_u8(const u8* address) { return *(const GLOBAL_MEMORY u8*)address; }
INLINE u16 load_u16(const void* address) { return *(const GLOBAL_MEMORY u16*)address; }

// Global loads of any width may be unaligned on these GPUs.
template <int N, int ALIGNMENT>
INLINE Words<N> load(const void* address) {
    typedef Vector<u32, N> Unaligned __attribute__((aligned(ALIGNMENT)));
    const Vector<u32, N> loaded = *(const GLOBAL_MEMORY Unaligned*)address;
    Words<N> words;
    UNROLL for (int i = 0; i < N; i++)
        words.at[i] = loaded[i];
    return words;
}

template <int N = 4>
INLINE Words<N> load_changing(const void* address) {
    return load<N, (N < 4 ? 4 * N : 16)>(address);
}

INLINE void store(void* address, const Words<4>& words) {
    *static_cast<Vector<u32, 4>*>(address) = __builtin_bit_cast(Vector<u32, 4>, words);
}

#ifdef USE_ROCWMMA
#include "gpu/tiles_rocwmma.h"
#elif defined(__GFX11__) || defined(__GFX12__)
#include "gpu/tiles_wmma.h"
#endif
