// Kernels that work on each row by itself: decoding, quantization, norms and the experts' sum.
#pragma once

// Four consecutive values of a row.
struct Quad {
    float at[4];

    INLINE_METHOD static Quad load_from(const float* values) {
        return __builtin_bit_cast(Quad, load<4, 16>(values));
    }

    // Of values that this launch may have written.
    INLINE_METHOD static Quad load_fresh(const float* values) {
        return __builtin_bit_cast(Quad, load_changing(values));
    }

    INLINE_METHOD void store_to(float* values) const {
        store(values, {float_bits(at[0]), float_bits(at[1]), float_bits(at[2]), float_bits(at[3])});
    }

    INLINE_METHOD float largest() const {
        return max_f(max_f(abs_f(at[0]), abs_f(at[1])), max_f(abs_f(at[2]), abs_f(at[3])));
    }
};

// Four neighbouring lanes quantize 16 values. Lanes past the row's end must call it too.
INLINE void quantize_quad(const Quad& quad, Q8Row row, int column, bool inside) {
    // Magnitudes order as their bits do, with NaN above all, so that it reaches the scale.
    u32 bits = 0;
    UNROLL for (int i = 0; i < 4; i++)
        bits = greater(bits, float_bits(abs_f(quad.at[i])));
    const float largest = bits_float(reduce_lanes<Max, 4>(bits));
    const float scale = largest * (1.0f / 127);
    const float inverse = largest > 1e-30f ? reciprocal(scale) : 0.0f;
    u32 codes = 0;
    UNROLL for (int i = 0; i < 4; i++)
        codes |= (round_to_int(quad.at[i] * inverse) & 255) << 8 * i;
    const int sum = reduce_lanes<Sum, 4>(dot4(codes, 0x01010101u, 0));
    if (!inside) return;
    *reinterpret_cast<u32*>(row.code_at(column)) = codes;
    if (column % 16 == 0) row.terms[column / 16] = {scale, scale * float(sum)};
}

// Grid: `stride` rows at a time x groups of THREADS quads.
INLINE void quantize(const QuantizeArgs& a) {
    const int column = 4 * (block_y() * THREADS + thread_index());
    const bool inside = column < a.columns;
    const int count = a.list ? *a.count : a.rows;
    _Pragma("unroll 1") for (int index = block_x(); index < count; index += a.stride) {
        const int row = a.list ? u32(a.list[index]) / a.pairs_per_input : index;
        if (row_is_absent(a, row)) continue;
        const Quad quad = inside ? Quad::load_from(a.x + i64(row) * a.columns + column) : Quad{};
        quantize_quad(quad, Q8Row::at(a.out, a.columns, row), column, inside);
    }
}

// Of a row that the whole block reads, with AHEAD loads of each thread in flight.
template <int AHEAD>
INLINE float inverse_rms(const float* x, int columns, float epsilon) {
    float squares = 0.0f;
    _Pragma("unroll 1") for (int first = 4 * thread_index(); first < columns;
                             first += 4 * THREADS * AHEAD) {
        Quad quads[AHEAD];
        UNROLL for (int q = 0; q < AHEAD; q++)
            quads[q] = Quad::load_fresh(x + lesser(first + 4 * THREADS * q, columns - 4));
        UNROLL for (int q = 0; q < AHEAD; q++) {
            float sum = squares;
            UNROLL for (const float value : quads[q].at)
                sum = fma_f(value, value, sum);
            if (first + 4 * THREADS * q < columns) squares = sum;
        }
    }
    return reciprocal(sqrt_f(fma_f(reduce_block<Sum>(squares), reciprocal(columns), epsilon)));
}

// Of a head that one warp reads, and may then write.
INLINE float head_inverse_rms(const float* x, int head_dim, float epsilon) {
    float squares = 0.0f;
    for (int i = lane_index(); i < head_dim; i += WARP) squares += x[i] * x[i];
    return 1.0f / sqrt_f(reduce_lanes<Sum>(squares) / head_dim + epsilon);
}

// A thread's quad of a norm, as it is loaded.
struct NormQuad {
    Quad x, gain, residual;

    INLINE_METHOD static NormQuad load_from(const RmsNormArgs& a, i64 start, int in_row,
                                            int column) {
        column = lesser(column, a.columns - 4);
        const float* residual = a.residual ? a.residual : a.x;
        return {Quad::load_fresh(a.x + start + column), Quad::load_from(a.gain + in_row + column),
                Quad::load_fresh(residual + start + column)};
    }

    INLINE_METHOD Quad result(const RmsNormArgs& a, float inverse) const {
        Quad quad;
        UNROLL for (int i = 0; i < 4; i++) {
            const float factor = inverse * gain.at[i];
            const float added = a.scale * fma_f(x.at[i], factor, residual.at[i]);
            quad.at[i] = a.residual ? added : x.at[i] * factor;
        }
        return quad;
    }
};

// One of `parts` of a run, each of which sums all of it. A quad is loaded a turn ahead.
INLINE void normalize_run(const RmsNormArgs& a, int run, int part) {
    const i64 start = i64(run) * a.columns;
    const int row = a.groups == 1 ? run : run / a.groups;
    const int in_row = (run - row * a.groups) * a.columns, stride = 4 * THREADS * a.parts;
    int first = 4 * THREADS * part;
    await_previous_kernel();
    NormQuad next = NormQuad::load_from(a, start, in_row, first + 4 * thread_index());
    const float inverse = inverse_rms<5>(a.x + start, a.columns, a.epsilon);
    _Pragma("unroll 1") for (; first < a.columns; first += stride) {
        const int column = first + 4 * thread_index();
        const bool inside = column < a.columns;
        const Quad quad = next.result(a, inverse);
        if (first + stride < a.columns)
            next = NormQuad::load_from(a, start, in_row, column + stride);
        if (inside) quad.store_to(a.out + start + column);
        if (a.quantized) {
            const Q8Row codes = Q8Row::at(a.quantized, a.groups * a.columns, row);
            quantize_quad(quad, codes, in_row + column, inside);
        }
    }
}

INLINE bool waits_late(const RmsNormArgs&) { return true; }

// Grid: rows x `parts`.
INLINE void rms_norm(const RmsNormArgs& a) { normalize_run(a, block_x(), block_y()); }

// Grid: rows. A thread takes one slice or octet at a time.
template <class F>
INLINE void dequantize(const DequantizeArgs& a) {
    const int source = a.chosen ? greater(a.chosen[block_x()], 0) : block_x();
    const u8* row = matrix_row<F>(a.blocks, a.columns, source);
    float* out = a.out + i64(block_x()) * a.columns;
    if constexpr (F::QUANTIZED) {
        for (int slice = thread_index(); slice < a.columns / 32; slice += THREADS) {
            const typename F::Packed packed = F::fetch(row, slice);
            UNROLL for (int r = 0; r < 2; r++) {
                const Run run = F::decode(packed, slice, r);
                float* values = out + F::run_start(slice, r);
                UNROLL for (int i = 0; i < 16; i++)
                    values[i] = a.scale * run_value<F>(run, i);
            }
        }
    } else {
        for (int octet = thread_index(); octet < a.columns / 8; octet += THREADS) {
            const typename F::Packed packed = F::fetch(row, octet);
            UNROLL for (int i = 0; i < 8; i++)
                out[8 * octet + i] = a.scale * F::decode(packed, i);
        }
    }
}

// Grid: tokens x groups of THREADS quads.
INLINE void expert_sum(const ExpertSumArgs& a) {
    constexpr int AT_ONCE = 8;
    const int column = 4 * (block_y() * THREADS + thread_index());
    if (column >= a.columns) return;
    const i64 at = i64(block_x()) * a.columns + column;
    Quad sum = {}, old;
    UNROLL for (int i = 0; i < 4; i++)
        old.at[i] = a.residual[at + i];
    const int end = (block_x() + 1) * a.top_k;
    for (int first = end - a.top_k; first < end; first += AT_ONCE) {
        // No load is under a branch on another, so they wait together. An absent row is loaded too.
        Quad products[AT_ONCE];
        float weights[AT_ONCE];
        int ids[AT_ONCE];
        UNROLL for (int k = 0; k < AT_ONCE; k++) {
            const int pair = lesser(first + k, end - 1);
            ids[k] = a.ids ? a.ids[pair] : 0;
            products[k] = Quad::load_from(a.products + i64(pair) * a.columns + column);
            weights[k] = a.weights[pair];
        }
        UNROLL for (int k = 0; k < AT_ONCE; k++) {
            const u64 address = a.table ? a.table[3 * greater(ids[k], 0)] : 1;
            const bool counts = (first + k < end) & (ids[k] >= 0) & (address != 0);
            UNROLL for (int i = 0; i < 4; i++)
                sum.at[i] = counts ? fma_f(weights[k], products[k].at[i], sum.at[i]) : sum.at[i];
        }
    }
    UNROLL for (int i = 0; i < 4; i++)
        sum.at[i] = fma_f(a.scale, sum.at[i], old.at[i]);
    sum.store_to(a.out + at);
}

// Grid: rows.
INLINE void silu_and_mul(const SiluAndMulArgs& a) {
    const float* gate = a.x + 2 * i64(block_x()) * a.columns;
    float* out = a.out + i64(block_x()) * a.columns;
    for (int i = thread_index(); i < a.columns; i += THREADS)
        out[i] = swiglu(gate[i], gate[a.columns + i], a.clamp);
}

// Grid: rows.
INLINE void clear(const ClearArgs& a) {
    float* out = a.out + i64(block_x()) * a.columns;
    for (int i = thread_index(); i < a.columns; i += THREADS) out[i] = 0.0f;
}

// Grid: one block.
INLINE void mark(const MarkArgs& a) {
    if (thread_index() == 0) mark_time(a);
}

INLINE void prefetch_weights(const RmsNormArgs& a) {
    if (block_x() == 0 && block_y() == 0) prefetch(a.gain, a.groups * a.columns * sizeof(float));
}
