// Kernels that work on each row by itself: decoding, quantization, norms and the experts' sum.
#pragma once
#include "cpu/blocks.h"

// Calls body(row) for each row, in tasks large enough to be worth handing to another thread.
template <class Body>
INLINE void for_each_row(Pool& pool, int rows, int columns, const Body& body) {
    constexpr int TASK_VALUES = 16384;
    pool.for_ranges(rows, ceil_div(TASK_VALUES, columns), [&](int begin, int end) {
        for (int row = begin; row < end; row++) body(row);
    });
}

// Lengths are multiples of 8.
INLINE float dot_floats(const float* a, const float* b, int length) {
    Floats8 sums = 0.0f;
    for (int i = 0; i < length; i += 8) sums += read<Floats8>(a + i) * read<Floats8>(b + i);
    return sum_lanes(sums);
}

INLINE float inverse_rms(const float* x, int length, float epsilon) {
    return 1.0f / sqrt_f(dot_floats(x, x, length) / length + epsilon);
}

INLINE void add_scaled(float* __restrict sums, const float* x, float weight, int length) {
    for (int i = 0; i < length; i++) sums[i] += weight * x[i];
}

OUTLINE void quantize_row(const float* x, Q8Row row, int columns) {
    using Floats16 = Vector<float, 16>;
    for (int column = 0; column < columns; column += 32) {
        const Floats16 runs[2] = {read<Floats16>(x + column), read<Floats16>(x + column + 16)};
        // Magnitudes order as their bits do, and an integer maximum needs no care for NaN.
        const auto magnitude = [](Floats16 run) { return Vector<int, 16>(run) & 0x7fffffff; };
        const float largest = bits_float(__builtin_reduce_max(
            __builtin_elementwise_max(magnitude(runs[0]), magnitude(runs[1]))));
        const float scale = largest / 127.0f;
        const float inverse = largest > 1e-30f ? 127.0f / largest : 0.0f;
        row.scales[column / 32] = scale;
        UNROLL for (int r = 0; r < 2; r++) {
            const Vector<int, 16> codes =
                Vector<int, 16>(runs[r] * inverse + ROUNDER) - int(float_bits(ROUNDER));
            write(row.codes + column + 16 * r, __builtin_convertvector(codes, Vector<i8, 16>));
            row.sums[column / 16 + r] = scale * float(__builtin_reduce_add(codes));
        }
    }
}

INLINE void quantize(const QuantizeArgs& a, Pool& pool) {
    for_each_row(pool, a.rows, a.columns, [&](int row) {
        if (row_is_absent(a, row)) return;
        quantize_row(a.x + i64(row) * a.columns, Q8Row::at(a.out, a.columns, row), a.columns);
    });
}

INLINE void rms_norm(const RmsNormArgs& args, Pool& pool) {
    const int width = args.groups * args.columns;
    for_each_row(pool, args.rows, width, [&](int row) {
        const RmsNormArgs a = args;  // a copy that no store can alias
        const float* x = a.x + i64(row) * width;
        float* out = a.out + i64(row) * width;
        for (int first = 0; first < width; first += a.columns) {
            const float inverse = inverse_rms(x + first, a.columns, a.epsilon);
            for (int i = first; i < first + a.columns; i++) {
                const float normed = x[i] * inverse * a.gain[i];
                out[i] =
                    a.residual ? a.scale * (a.residual[i64(row) * width + i] + normed) : normed;
            }
        }
        if (a.quantized) quantize_row(out, Q8Row::at(a.quantized, width, row), width);
    });
}

template <class F>
OUTLINE void decode_row(const u8* matrix, int row, int columns, float scale, float* out) {
    for_each_octet<F>(matrix_row<F>(matrix, columns, row), columns,
                      [&](int column, Floats8 values) { write(out + column, scale * values); });
}

using DecodeRow = void (*)(const u8* matrix, int row, int columns, float scale, float* out);

// A kernel that reads weights takes its format's routines by address, so that it compiles once.
OUTLINE void dequantize(const DequantizeArgs& a, Pool& pool, DecodeRow decode) {
    for_each_row(pool, a.rows, a.columns, [&](int row) {
        const int source = a.chosen ? greater(a.chosen[row], 0) : row;
        decode(a.blocks, source, a.columns, a.scale, a.out + i64(row) * a.columns);
    });
}

template <class F>
INLINE void dequantize(const DequantizeArgs& a, Pool& pool) {
    dequantize(a, pool, decode_row<F>);
}

INLINE void silu_and_mul(const SiluAndMulArgs& a, Pool& pool) {
    for_each_row(pool, a.rows, a.columns, [&](int row) {
        const int columns = a.columns;
        const float *gate = a.x + 2 * i64(row) * columns, clamp = a.clamp;
        float* out = a.out + i64(row) * columns;
        for (int i = 0; i < columns; i++) out[i] = swiglu(gate[i], gate[columns + i], clamp);
    });
}

INLINE void clear(const ClearArgs& a, Pool& pool) {
    for_each_row(pool, a.rows, a.columns, [&](int row) {
        __builtin_memset(a.out + i64(row) * a.columns, 0, sizeof(float) * a.columns);
    });
}

INLINE void expert_sum(const ExpertSumArgs& a, Pool& pool) {
    for_each_row(pool, a.tokens, a.top_k * a.columns, [&](int token) {
        for (int column = 0; column < a.columns; column += 8) {
            Floats8 sums = 0.0f;
            for (int pair = token * a.top_k; pair < (token + 1) * a.top_k; pair++) {
                if (row_is_absent(a, pair)) continue;
                sums +=
                    a.weights[pair] * read<Floats8>(a.products + i64(pair) * a.columns + column);
            }
            const i64 at = i64(token) * a.columns + column;
            write(a.out + at, read<Floats8>(a.residual + at) + a.scale * sums);
        }
    });
}

INLINE void mark(const MarkArgs& a, Pool&) { mark_time(a); }
