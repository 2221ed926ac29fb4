// Products for many tokens. A thread unpacks a panel, and tokens pass over it a few at a time.
#pragma once
#include "cpu/panel_products.h"

template <class Row>
struct PanelRoutines {
    using Multiply = void (*)(Panel& panel, const Row* x, PanelSums* out);

    StoredRows (*unpack)(Ints* half, HalfSource source);
    Multiply multiply;       // PANEL_TOKENS tokens
    Multiply multiply_rest;  // half as many
};

template <class F>
INLINE PanelRoutines<FloatRow> panel_routines(FloatRow) {
    return {unpack_floats<F>, multiply_floats<PANEL_TOKENS>, multiply_floats<PANEL_TOKENS / 2>};
}

template <class F>
INLINE PanelRoutines<Q8Row> panel_routines(Q8Row) {
    return {unpack_codes<F>, code_multiplier<F, PANEL_TOKENS>(),
            code_multiplier<F, PANEL_TOKENS / 2>()};
}

// A thread's next panel most likely starts `rows_on` rows later. The lookahead spreads it over the
// passes of these tokens, unless they are so few that it would skip cache lines.
template <class Row>
INLINE Panel fill_panel(PanelRoutines<Row> routines, u8* scratch, const HalfSource (&sources)[2],
                        int rows_on, int tokens) {
    Panel panel = {.columns = sources[0].columns};
    const int advances = ceil_div(tokens, PANEL_TOKENS) * ceil_div(panel.columns, 32);
    for (int v = 0; v < 2; v++) {
        panel.halves[v] = reinterpret_cast<Ints*>(scratch) + v * HALF_VECTORS;
        const StoredRows stored = routines.unpack(panel.halves[v], sources[v]);
        panel.ahead.halves[v] = stored.start + rows_on * stored.row_bytes;
        panel.ahead.stride = lesser(ceil_div(int(LANES * stored.row_bytes), advances), CACHE_LINE);
    }
    return panel;
}

// Calls emit(place(token), the PANEL_ROWS products) for the inputs input(token). `emit` is to write
// up to ROWS results from out[place] on.
template <int ROWS, class Row>
INLINE void panel_product(PanelRoutines<Row> routines, Panel panel, int tokens, const float* out,
                          const auto& input, const auto& place, const auto& emit) {
    for (int first = 0; first < tokens; first += PANEL_TOKENS) {
        const int count = lesser(PANEL_TOKENS, tokens - first);
        Row x[PANEL_TOKENS];
        i64 places[PANEL_TOKENS];
        _Pragma("nounroll") for (int t = 0; t < PANEL_TOKENS; t++) {
            const int token = first + lesser(t, count - 1);
            x[t] = input(token);
            places[t] = place(token);
            UNROLL for (int i = 0; i < ROWS; i += CACHE_LINE / sizeof(float))
                __builtin_prefetch(out + places[t] + i);
        }
        PanelSums sums[PANEL_TOKENS];
        (count > PANEL_TOKENS / 2 ? routines.multiply : routines.multiply_rest)(panel, x, sums);
        for (int t = 0; t < count; t++) emit(places[t], reinterpret_cast<const float*>(sums[t]));
    }
}

// A thread takes neighbouring panels, for the lookahead. So that one busy expert does not hold up
// the other threads, it takes few of them (unmeasured).
INLINE void for_each_panel(Pool& pool, int panels, const auto& body) {
    pool.for_runs(panels, 1, 16, [&](int begin, int end, u8* scratch) {
        for (int panel = begin; panel < end; panel++) body(panel, scratch);
    });
}

// Calls body(i) for i below `count`, in a loop of fixed length where it can, which vectorises.
template <int FULL, class Body>
INLINE void for_each_place(int count, Body body) {
    if (count >= FULL) {
#pragma clang loop vectorize(assume_safety) unroll(disable)
        for (int i = 0; i < FULL; i++) body(i);
    } else {
#pragma clang loop vectorize(disable) unroll(disable)
        for (int i = 0; i < count; i++) body(i);
    }
}

// An optional input is tested outside of those loops. Inside, it becomes a masked load from the
// null address, whose hidden fault takes a quarter of an expert's time on Zen 3.
constexpr float NO_RESIDUAL[PANEL_ROWS] = {};

template <class Row>
OUTLINE void matmul(const MatmulArgs& args, Pool& pool, PanelRoutines<Row> routines) {
    for_each_panel(pool, ceil_div(args.rows, PANEL_ROWS), [&](int task, u8* scratch) {
        const MatmulArgs a = args;  // a copy that no store can alias
        const int first_row = task * PANEL_ROWS;
        const HalfSource sources[2] = {{a.weights, first_row, a.rows, a.columns},
                                       {a.weights, first_row + LANES, a.rows, a.columns}};
        const auto input = [&](int token) { return Row::at(a.x, a.columns, token); };
        const auto place = [&](int token) { return i64(token) * a.rows + first_row; };
        const auto emit = [&](i64 start, const float* products) {
            const float* residual = a.residual ? a.residual + start : NO_RESIDUAL;
            for_each_place<PANEL_ROWS>(a.rows - first_row, [&](int i) {
                a.out[start + i] = residual[i] + a.scale * products[i];
            });
        };
        const Panel panel = fill_panel(routines, scratch, sources, PANEL_ROWS, a.tokens);
        panel_product<PANEL_ROWS>(routines, panel, a.tokens, a.out, input, place, emit);
    });
}

// With two matrices, a panel has a half from each.
template <class Row, int MATRICES>
OUTLINE void expert_matmul(const ExpertMatmulArgs& args, Pool& pool, PanelRoutines<Row> routines) {
    constexpr int ROWS = PANEL_ROWS / MATRICES;
    const int panels = ceil_div(args.rows, ROWS);
    for_each_panel(pool, *args.tile_count * panels, [&](int task, u8* scratch) {
        const ExpertMatmulArgs a = args;
        const int* entry = a.tiles + 3 * (task / panels);
        const auto* matrices =
            reinterpret_cast<const u8* const*>(a.table + 3 * entry[0] + a.matrix);
        if (!matrices[0]) return;
        const int *pairs = a.hot + entry[1], tokens = entry[2];
        const int first_row = task % panels * ROWS;
        const HalfSource sources[2] = {
            {matrices[0], first_row, a.rows, a.columns},
            {matrices[MATRICES - 1], first_row + ROWS - LANES, a.rows, a.columns}};
        const auto input = [&](int token) {
            return Row::at(a.x, a.columns, pairs[token] / a.pairs_per_input);
        };
        const auto place = [&](int token) { return i64(pairs[token]) * a.rows + first_row; };
        const auto emit = [&](i64 start, const float* products) {
            const int rows = a.rows - first_row;
            float* out = a.out + start;
            if (MATRICES == 1 && !a.gate)
                return for_each_place<ROWS>(rows, [&](int i) { out[i] = products[i]; });
            const float* gate = MATRICES == 2 ? products : a.gate + start;
            const float* up = products + PANEL_ROWS - ROWS;
            with_activation(a, [&](auto activation) {
                for_each_place<ROWS>(rows, [&](int i) { out[i] = activation(gate[i], up[i]); });
            });
        };
        const Panel panel = fill_panel(routines, scratch, sources, ROWS, tokens);
        panel_product<ROWS>(routines, panel, tokens, a.out, input, place, emit);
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
