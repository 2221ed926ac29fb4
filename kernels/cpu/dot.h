// One row of weights times one row of activations.
#pragma once

// Rows are read in order and once, but the hardware stops reading ahead at the end of each page.
template <int BYTES>
INLINE void prefetch_past(const u8* start, i64 pieces) {
    constexpr int DISTANCE = 2048;
    UNROLL for (int line = 0; line < BYTES; line += 64)
        __builtin_prefetch(start + pieces * BYTES + DISTANCE + line);
}

template <class F>
INLINE float dot_row(WeightRow<F> row, FloatRow x, int columns) {
    Floats8 sums[4] = {};
    if constexpr (F::QUANTIZED) {
        for_each_octet<F>(row, columns, [&](u32 column, Floats8 values) {
            sums[column / 8 % 4] += values * read<Floats8>(x.values + column);
        });
    } else {
        const auto add = [&](Floats8& sum, int octet) {
            sum += octet_values<F>(row, octet) * read<Floats8>(x.values + 8 * octet);
        };
        int octet = 0;
        for (; octet + 4 <= columns / 8; octet += 4) {
            prefetch_past<32 * sizeof(typename F::Block)>(first_byte(row), octet / 4);
            UNROLL for (int i = 0; i < 4; i++)
                add(sums[i], octet + i);
        }
        _Pragma("nounroll") for (; octet < columns / 8; octet++) add(sums[0], octet);
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// A sum in two parts that take turns, so that an addition need not wait for the one before it.
template <class V>
struct Alternating {
    V next = 0.0f, last = 0.0f;

    INLINE_METHOD void add_product(V a, V b) { *this = {last, a * b + next}; }

    INLINE_METHOD float total() const { return sum_lanes(next + last); }
};

using Floats16 = Vector<float, 16>;

// Adds the whole runs from `column` on, each under one scale. Returns the column after them.
template <int RUN>
INLINE int add_fp8_runs(Alternating<Floats16>& sums, ScaledRow row, FloatRow x, int column,
                        int columns) {
    for (; column + RUN <= columns; column += RUN) {
        prefetch_past<RUN>(row.codes, column / RUN);
        Floats16 products = read_e4m3<16>(row.codes + column) * read<Floats16>(x.values + column);
        UNROLL for (int i = 16; i < RUN; i += 16) {
            products +=
                read_e4m3<16>(row.codes + column + i) * read<Floats16>(x.values + column + i);
        }
        sums.add_product(row.scale(column), products);
    }
    return column;
}

// A scale serves 32 values at least, and mostly 128, so it can wait for their sum.
template <>
inline float dot_row<ScaledFP8>(ScaledRow row, FloatRow x, int columns) {
    Alternating<Floats16> sums;
    int column = row.column_shift >= 7 ? add_fp8_runs<128>(sums, row, x, 0, columns) : 0;
    column = add_fp8_runs<32>(sums, row, x, column, columns);
    if (column == columns) return E4M3_OVER_HALF * sums.total();
    Floats8 rest = 0.0f;
    for (; column < columns; column += 8)
        rest += octet_values<ScaledFP8>(row, column / 8) * read<Floats8>(x.values + column);
    return E4M3_OVER_HALF * sums.total() + sum_lanes(rest);
}

template <class F>
INLINE float dot_row(WeightRow<F> row, Q8Row x, int columns) {
    constexpr int GROUPS = BLOCK_GROUPS<F>, SCALES = LANES_OF<BlockScales<F>>;
    using RunSums = Vector<float, 2 * GROUPS>;
    Alternating<Floats8> sums;
    Alternating<RunSums> offsets;
    for_each_block<F>(row, columns, [&](i64 b, auto own, auto minimums, auto codes) {
        prefetch_past<sizeof(typename F::Block)>(first_byte(row), b);
        if constexpr (F::ZERO || F::HAS_MINIMUM) {
            offsets.add_product(stretched<2 * GROUPS>(block_offsets<F>(own, minimums)),
                                read<RunSums>(x.sums + 2 * GROUPS * b));
        }
        const auto x_scales = read<Vector<float, GROUPS>>(x.scales + GROUPS * b);
        float scales[SCALES];
        write(scales, own * stretched<SCALES>(x_scales));
        if (SCALES == 8) keep_in_memory(scales);  // pairs of 16 come faster from a shuffle
            UNROLL for (int group = 0; group < GROUPS; group++) {
            const Ints8 inputs = read<Ints8>(x.codes + 32 * (GROUPS * b + group));
            const Vector<float, 4> low = scales[32 * group / F::SCALE_VALUES],
                                   high = scales[(32 * group + 16) / F::SCALE_VALUES];
            sums.add_product(join(low, high),
                             to_floats(dot_bytes<F::SIGNED>(codes(group), inputs)));
        }
    });
    return sums.total() - offsets.total();
}

// out[i] = row (first + i) of the matrix . x
template <class F, class Row>
OUTLINE void dot_rows(const u8* matrix, int first, int count, Row x, int columns, float* out) {
    for (int i = 0; i < count; i++) {
        out[i] = dot_row<F>(matrix_row<F>(matrix, columns, first + i), x, columns);
    }
}

template <class Row>
using DotRows = void (*)(const u8* matrix, int first, int count, Row x, int columns, float* out);
