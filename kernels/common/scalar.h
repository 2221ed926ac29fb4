// Arithmetic on single values, shared by the GPU and the CPU. Include a platform header first.
#pragma once

template <class T>
INLINE T lesser(T a, T b) {
    return a < b ? a : b;
}

template <class T>
INLINE T greater(T a, T b) {
    return a > b ? a : b;
}

INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE bool is_nan(float x) { return x != x; }

// These let a NaN through, which min_f and max_f may not.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
INLINE float at_least(float x, float limit) { return x < limit ? limit : x; }
INLINE float clamped(float x, float limit) { return at_most(at_least(x, -limit), limit); }

INLINE float sigmoid(float x) { return reciprocal(1.0f + exp_f(-x)); }

INLINE float softplus(float x) {
    // log(1 + u) loses a small u to rounding; four terms of its series do not.
    const float u = exp_f(-abs_f(x));
    const float series = u * (1.0f - u * (0.5f - u * (1.0f / 3 - u * 0.25f)));
    return max_f(x, 0.0f) + (u < 0.03f ? series : log_f(1.0f + u));
}

INLINE float swiglu(float gate, float up, float clamp) {
    if (clamp > 0.0f) {
        gate = at_most(gate, clamp);
        up = clamped(up, clamp);
    }
    return gate * sigmoid(gate) * up;
}

// 1 + tanh(y) is 2 sigmoid(2 y), and 1.596 is 2 sqrt(2 / pi).
INLINE float gelu(float x) {
    return x * sigmoid(1.5957691216f * x * fma_f(0.044715f * x, x, 1.0f));
}

INLINE float penalized(float logit, float penalty) {
    return logit > 0.0f ? logit / penalty : logit * penalty;
}

// An integer that orders as the value does, and gives NaN a place too.
INLINE u32 score_level(float value) {
    const u32 bits = float_bits(value + 0.0f);  // the sum turns -0 into +0
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Orders by value, and then by lower index. It is never zero, so the greatest rank always names a
// valid index.
INLINE u64 rank_of(float value, int index) { return u64(score_level(value)) << 32 | ~u32(index); }

INLINE int ranked_index(u64 rank) { return int(~u32(rank)); }

INLINE float ranked_value(u64 rank) {
    const u32 ordered = u32(rank >> 32);
    return bits_float(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered);
}

// Gives `use` the activation that a product has fused into it, as a function of a gate and its up.
// With the choice outside it, a loop there can be vectorized.
template <class Args, class Use>
INLINE auto with_activation(const Args& a, Use use) {
    if (a.gelu) return use([](float gate, float up) { return gelu(gate) * up; });
    return use([clamp = a.clamp](float gate, float up) { return swiglu(gate, up, clamp); });
}

template <class Args>
INLINE float gated(const Args& a, float gate, float up) {
    return with_activation(a, [&](auto activation) { return activation(gate, up); });
}

// What an expert kernel stores at `at`, given the products of its first and last matrix.
template <int MATRICES, class Args>
INLINE float expert_result(const Args& a, i64 at, float first, float last) {
    if (MATRICES == 2) return gated(a, first, last);
    return a.gate ? gated(a, a.gate[at], first) : first;
}
