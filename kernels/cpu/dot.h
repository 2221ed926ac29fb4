// Rows of quantized weights times a few rows of activations.
//
// Tokens share the unpacking of the weights. Each has sums of its own, in one order, and so gets
// the bits that it would get alone.
#pragma once

constexpr int MAX_TASK_ROWS = 256;
constexpr int DOT_TOKENS = 8;  // the most of one call

// One token's products with the rows of a task.
using TaskSums = float[MAX_TASK_ROWS];

template <class F, int PARTS = READ_STREAMS>
INLINE RowStreams<PARTS> row_streams(const u8* matrix, int first, int count, int columns) {
    const auto start = [&](int row) { return first_byte(matrix_row<F>(matrix, columns, row)); };
    return {start(first), start(first + 1), count};
}

// out[t][place] = row . x[t]. With 8-bit inputs it reads ahead in `rows`, unless that is null.
template <class F, int TOKENS>
INLINE void dot_row(WeightRow<F> row, const FloatRow* x, int columns, TaskSums* out, int place,
                    RowStreams<>*) {
    Floats8 sums[TOKENS][4] = {};
    for_each_octet<F>(row, columns, [&](u32 column, Floats8 values) {
        UNROLL for (int t = 0; t < TOKENS; t++)
            sums[t][column / 8 % 4] += values * read<Floats8>(x[t].values + column);
    });
    UNROLL for (int t = 0; t < TOKENS; t++)
        out[t][place] = sum_lanes((sums[t][0] + sums[t][1]) + (sums[t][2] + sums[t][3]));
}

// A sum in two parts that take turns, so that an addition need not wait for the one before it.
template <class V>
struct Alternating {
    V next = 0.0f, last = 0.0f;

    INLINE_METHOD void add_product(V a, V b) { *this = {last, a * b + next}; }

    INLINE_METHOD float total() const { return sum_lanes(next + last); }
};

template <class F, int TOKENS>
INLINE void dot_row(WeightRow<F> row, const Q8Row* x, int columns, TaskSums* out, int place,
                    RowStreams<>* rows) {
    constexpr int GROUPS = BLOCK_GROUPS<F>, SCALES = LANES_OF<BlockScales<F>>;
    using RunSums = Vector<float, 2 * GROUPS>;
    Alternating<Floats8> sums[TOKENS];
    Alternating<RunSums> offsets[TOKENS];
    for_each_block<F>(row, columns, [&](i64 b, auto own, auto minimums, auto codes) INLINE_METHOD {
        constexpr int BYTES = sizeof(typename F::Block);
        if (rows) rows->read_ahead<BYTES>(first_byte(row) + b * BYTES);
        float scales[TOKENS][SCALES];
        UNROLL for (int t = 0; t < TOKENS; t++) {
            if constexpr (F::ZERO || F::HAS_MINIMUM) {
                offsets[t].add_product(stretched<2 * GROUPS>(block_offsets<F>(own, minimums)),
                                       read<RunSums>(x[t].sums + 2 * GROUPS * b));
            }
            const auto x_scales = read<Vector<float, GROUPS>>(x[t].scales + GROUPS * b);
            write(scales[t], own * stretched<SCALES>(x_scales));
            if (SCALES == 8) keep_in_memory(scales[t]);  // pairs of 16 come faster from a shuffle
        }
        UNROLL for (int group = 0; group < GROUPS; group++) {
            const Ints8 weights = codes(group);
            UNROLL for (int t = 0; t < TOKENS; t++) {
                const Ints8 inputs = read<Ints8>(x[t].codes + 32 * (GROUPS * b + group));
                const Vector<float, 4> low = scales[t][32 * group / F::SCALE_VALUES],
                                       high = scales[t][(32 * group + 16) / F::SCALE_VALUES];
                sums[t].add_product(join(low, high),
                                    to_floats(dot_bytes<F::SIGNED>(weights, inputs)));
            }
        }
    });
    UNROLL for (int t = 0; t < TOKENS; t++)
        out[t][place] = sums[t].total() - offsets[t].total();
}

// out[t][i] = row (first + i) of the matrix . x[t]
template <class F, class Row, int TOKENS>
OUTLINE void dot_tokens(const u8* matrix, int first, int count, const Row* x, int columns,
                        TaskSums* out) {
    Row own[TOKENS];  // which no store can alias
    __builtin_memcpy(own, x, sizeof own);
    auto rows = row_streams<F>(matrix, first, count, columns);
    rows.for_each_row([&](int i) INLINE_METHOD {
        dot_row<F, TOKENS>(matrix_row<F>(matrix, columns, first + i), own, columns, out, i, &rows);
    });
}
