// Products for many tokens. A *panel* is two vectors' worth of weight rows, unpacked once so that
// each lane holds one row. Tokens then pass over it a few at a time, with no sum across lanes.
#pragma once

constexpr int PANEL_ROWS = 2 * LANES;

// Two accumulators for each; AVX2 has 16 registers, and the others 32.
constexpr int PANEL_TOKENS = LANES == 16 ? 6 : 4;

struct PanelSums {
    Floats at[PANEL_TOKENS][2];
};

// How a format fills a panel's scratch, and how tokens then pass over it.
template <class Row>
struct PanelRoutines {
    void (*unpack)(u8* scratch, int place, const u8* matrix, int row, int columns);
    PanelSums (*multiply)(u8* scratch, const Row (&x)[PANEL_TOKENS], int columns);
};

// Floats, as [column][row].
template <class F>
OUTLINE void unpack_floats(u8* scratch, int place, const u8* matrix, int row, int columns) {
    float* values = reinterpret_cast<float*>(scratch);
    for_each_octet<F>(matrix_row<F>(matrix, columns, row), columns, [&](int column, Floats8 octet) {
        UNROLL for (int i = 0; i < 8; i++)
            values[(column + i) * PANEL_ROWS + place] = octet[i];
    });
}

OUTLINE PanelSums multiply_floats(u8* scratch, const FloatRow (&x)[PANEL_TOKENS], int columns) {
    const float* values = reinterpret_cast<float*>(scratch);
    PanelSums sums = {};
    for (int column = 0; column < columns; column++) {
        UNROLL for (int v = 0; v < 2; v++) {
            const Floats weights = read<Floats>(values + column * PANEL_ROWS + v * LANES);
            UNROLL for (int t = 0; t < PANEL_TOKENS; t++) {
                sums.at[t][v] += weights * x[t].values[column];
            }
        }
    }
    return sums;
}

// Codes, as [column / 4][row][4], with scales and offsets as [column / 16][row].
struct CodePanel {
    int* codes;
    float* scales;
    float* offsets;

    CodePanel(u8* scratch, int columns)
        : codes(reinterpret_cast<int*>(scratch)),
          scales(reinterpret_cast<float*>(codes + columns / 4 * PANEL_ROWS)),
          offsets(scales + columns / 16 * PANEL_ROWS) {}
};

template <class F>
constexpr bool ADDS_128 = F::SIGNED && PREFERS_UNSIGNED_CODES;

template <class F>
constexpr bool HAS_OFFSETS = ADDS_128<F> || F::ZERO || F::HAS_MINIMUM;

template <class F>
OUTLINE void unpack_codes(u8* scratch, int place, const u8* matrix, int row, int columns) {
    const CodePanel panel(scratch, columns);
    const WeightRow<F> weights = matrix_row<F>(matrix, columns, row);
    for_each_block<F>(weights, columns, [&](i64 b, auto scales, auto minimums, auto codes) {
        const auto offsets = ADDS_128<F> ? 128.0f * scales : block_offsets<F>(scales, minimums);
        _Pragma("nounroll") for (u32 group = 0; group < BLOCK_GROUPS<F>; group++) {
            const i64 first_run = 2 * (b * BLOCK_GROUPS<F> + group);
            const Ints8 words = codes(group) ^ int(ADDS_128<F> ? 0x80808080u : 0u);
                UNROLL for (int i = 0; i < 8; i++)
                panel.codes[(4 * first_run + i) * PANEL_ROWS + place] = words[i];
                UNROLL for (u32 r = 0; r < 2; r++) {
                const i64 at = (first_run + r) * PANEL_ROWS + place;
                const u32 own = (32 * group + 16 * r) / F::SCALE_VALUES;
                if (r == 0 || F::SCALE_VALUES == 16) panel.scales[at] = scales[own];
                if (HAS_OFFSETS<F>) panel.offsets[at] = offsets[own];
            }
        }
    });
}

// The integer products over STEPS times 4 values, of which CHAIN steps fit in a `Partial`.
template <int STEPS, int CHAIN, bool SIGNED>
INLINE void dot_span(const CodePanel& panel, const Q8Row (&x)[PANEL_TOKENS], int column,
                     Ints (&dots)[PANEL_TOKENS][2]) {
    _Pragma("nounroll") for (int first = 0; first < STEPS; first += CHAIN) {
        Partial<Ints> partials[PANEL_TOKENS][2] = {};
        UNROLL for (int step = first; step < first + CHAIN; step++) {
            const int* four = panel.codes + (column / 4 + step) * PANEL_ROWS;
            const Ints weights[2] = {read<Ints>(four), read<Ints>(four + LANES)};
            UNROLL for (int t = 0; t < PANEL_TOKENS; t++) {
                const Ints inputs = read<int>(x[t].codes + column + 4 * step);
                UNROLL for (int v = 0; v < 2; v++)
                    partials[t][v].template add<SIGNED>(weights[v], inputs);
            }
        }
        UNROLL for (int t = 0; t < PANEL_TOKENS; t++) {
            UNROLL for (int v = 0; v < 2; v++)
                dots[t][v] += partials[t][v].widen();
        }
    }
}

// Formats that agree in these arguments share one copy. A scale covers STEPS times 4 values.
template <int STEPS, int CHAIN, bool SIGNED, bool OFFSETS>
OUTLINE PanelSums multiply_codes(u8* scratch, const Q8Row (&x)[PANEL_TOKENS], int columns) {
    const CodePanel panel(scratch, columns);
    PanelSums sums = {};
    for (int column = 0; column < columns; column += 4 * STEPS) {
        Ints dots[PANEL_TOKENS][2] = {};
        dot_span<STEPS, CHAIN, SIGNED>(panel, x, column, dots);
        UNROLL for (int v = 0; v < 2; v++) {
            const Floats scale = read<Floats>(panel.scales + column / 16 * PANEL_ROWS + v * LANES);
            UNROLL for (int t = 0; t < PANEL_TOKENS; t++) {
                sums.at[t][v] += scale * x[t].scales[column / 32] * to_floats(dots[t][v]);
            }
        }
    }
    if (!OFFSETS) return sums;
    for (int run = 0; run < columns / 16; run++) {
        UNROLL for (int v = 0; v < 2; v++) {
            const Floats offset = read<Floats>(panel.offsets + run * PANEL_ROWS + v * LANES);
            UNROLL for (int t = 0; t < PANEL_TOKENS; t++)
                sums.at[t][v] -= offset * x[t].sums[run];
        }
    }
    return sums;
}

template <class F>
INLINE PanelRoutines<FloatRow> panel_routines(FloatRow) {
    return {unpack_floats<F>, multiply_floats};
}

template <class F>
INLINE PanelRoutines<Q8Row> panel_routines(Q8Row) {
    constexpr int STEPS = F::SCALE_VALUES / 4;
    constexpr int FIT = partial_steps(F::MAX_CODE);
    constexpr int CHAIN = FIT >= STEPS ? STEPS : FIT >= 4 ? 4 : FIT >= 2 ? 2 : 1;
    constexpr bool SIGNED = F::SIGNED && !ADDS_128<F>;
    return {unpack_codes<F>, multiply_codes<STEPS, CHAIN, SIGNED, HAS_OFFSETS<F>>};
}

// Calls emit(token, the PANEL_ROWS products) for a filled panel and the inputs input(token).
template <class Row, class Input, class Emit>
INLINE void panel_product(PanelRoutines<Row> panel, u8* scratch, int tokens, int columns,
                          Input input, Emit emit) {
    for (int first = 0; first < tokens; first += PANEL_TOKENS) {
        Row x[PANEL_TOKENS];
        for (int t = 0; t < PANEL_TOKENS; t++) x[t] = input(lesser(first + t, tokens - 1));
        const PanelSums sums = panel.multiply(scratch, x, columns);
        for (int t = 0; t < lesser(PANEL_TOKENS, tokens - first); t++) {
            float products[PANEL_ROWS];
            __builtin_memcpy(products, sums.at[t], sizeof products);
            emit(first + t, products);
        }
    }
}

// Calls body(i) for i below `count`, in a loop of fixed length where it can, which vectorises.
template <int FULL, class Body>
INLINE void for_each_place(int count, Body body) {
    if (count >= FULL) {
        _Pragma("clang loop vectorize(assume_safety)") for (int i = 0; i < FULL; i++) body(i);
    } else {
        for (int i = 0; i < count; i++) body(i);
    }
}

template <class Row>
OUTLINE void matmul(const MatmulArgs& args, Pool& pool, PanelRoutines<Row> panel) {
    pool.for_each(ceil_div(args.rows, PANEL_ROWS), [&](int task, u8* scratch) {
        const MatmulArgs a = args;  // a copy that no store can alias
        const int first_row = task * PANEL_ROWS;
        for (int place = 0; place < PANEL_ROWS; place++) {
            const int row = lesser(first_row + place, a.rows - 1);
            panel.unpack(scratch, place, a.weights, row, a.columns);
        }
        const auto input = [&](int token) { return Row::at(a.x, a.columns, token); };
        const auto emit = [&](int token, const float* products) {
            const i64 start = i64(token) * a.rows + first_row;
            for_each_place<PANEL_ROWS>(a.rows - first_row, [&](int i) {
                a.out[start + i] =
                    (a.residual ? a.residual[start + i] : 0.0f) + a.scale * products[i];
            });
        };
        panel_product(panel, scratch, a.tokens, a.columns, input, emit);
    });
}

// With two matrices, a panel has a vector of rows from each.
template <class Row, int MATRICES>
OUTLINE void expert_matmul(const ExpertMatmulArgs& args, Pool& pool, PanelRoutines<Row> panel) {
    constexpr int ROWS = PANEL_ROWS / MATRICES;
    const int panels = ceil_div(args.rows, ROWS);
    pool.for_each(*args.tile_count * panels, [&](int task, u8* scratch) {
        const ExpertMatmulArgs a = args;
        const int* entry = a.tiles + 3 * (task / panels);
        const u64* addresses = a.table + 3 * entry[0] + a.matrix;
        if (addresses[0] == 0) return;
        const int* pairs = a.hot + entry[1];
        const int first_row = task % panels * ROWS;
        for (int place = 0; place < PANEL_ROWS; place++) {
            const u8* matrix = reinterpret_cast<const u8*>(addresses[place / ROWS]);
            const int row = lesser(first_row + place % ROWS, a.rows - 1);
            panel.unpack(scratch, place, matrix, row, a.columns);
        }
        const auto input = [&](int token) {
            return Row::at(a.x, a.columns, pairs[token] / a.pairs_per_input);
        };
        const auto emit = [&](int token, const float* products) {
            const i64 start = i64(pairs[token]) * a.rows + first_row;
            for_each_place<ROWS>(a.rows - first_row, [&](int i) {
                const float last = products[PANEL_ROWS - ROWS + i];
                a.out[start + i] = expert_result<MATRICES>(a, start + i, products[i], last);
            });
        };
        panel_product(panel, scratch, entry[2], a.columns, input, emit);
    });
}

template <class F, class Row>
INLINE void matmul(const MatmulArgs& a, Pool& pool) {
    matmul<Row>(a, pool, panel_routines<F>(Row{}));
}

template <class F, class Row, int MATRICES>
INLINE void expert_matmul(const ExpertMatmulArgs& a, Pool& pool) {
    expert_matmul<Row, MATRICES>(a, pool, panel_routines<F>(Row{}));
}
