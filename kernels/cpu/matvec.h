// Products for few tokens, straight from the weights as they are stored.
#pragma once

// Each count of tokens is compiled apart, so those of `--precise` take one at a time.
template <class F, class Row>
constexpr bool SHARES_UNPACKING = F::QUANTIZED == Row::QUANTIZED;

// out[t][i] = row (first + i) of the matrix . x[t], for up to DOT_TOKENS tokens
//
// Four tokens' sums fit in AVX2's registers. Three take the place of four, for which `out` must
// have room: repeating a token costs less than unpacking the weights twice.
template <class F, class Row>
OUTLINE void dot_rows(const u8* matrix, int first, int count, const Row* x, int tokens, int columns,
                      TaskSums* out) {
    int t = 0;
    if constexpr (SHARES_UNPACKING<F, Row>) {
        for (; tokens - t > 2; t += 4) {
            const Row four[4] = {x[t], x[t + 1], x[t + 2], x[lesser(t + 3, tokens - 1)]};
            dot_tokens<F, Row, 4>(matrix, first, count, four, columns, out + t);
        }
        if (tokens - t == 2)
            return dot_tokens<F, Row, 2>(matrix, first, count, x + t, columns, out + t);
    }
    for (; t < tokens; t++) dot_tokens<F, Row, 1>(matrix, first, count, x + t, columns, out + t);
}

template <class Row>
using DotRows = void (*)(const u8* matrix, int first, int count, const Row* x, int tokens,
                         int columns, TaskSums* out);

// Calls body(begin, end) over rows of so many columns. The shortest runs take a few microseconds,
// against a fraction of one to hand a run over (unmeasured).
INLINE void for_row_runs(Pool& pool, int rows, int columns, const auto& body) {
    constexpr int LEAST_WEIGHTS = 65536;
    const int least = greater(ceil_div(LEAST_WEIGHTS, columns), 16);
    pool.for_runs(rows, least, MAX_TASK_ROWS, [&](int begin, int end, u8*) { body(begin, end); });
}

constexpr TaskSums NO_RESIDUAL = {};

OUTLINE void scale_and_add(float* __restrict sums, float scale, const float* residual, int count) {
    for (int i = 0; i < count; i++) sums[i] = residual[i] + scale * sums[i];
}

template <class Row>
OUTLINE void matvec(const MatvecArgs& a, Pool& pool, DotRows<Row> dot) {
    for_row_runs(pool, a.rows, a.columns, [&](int begin, int end) {
        for (int first = 0; first < a.tokens; first += DOT_TOKENS) {
            const int tokens = lesser(DOT_TOKENS, a.tokens - first);
            Row x[DOT_TOKENS];
            for (int t = 0; t < tokens; t++) x[t] = Row::at(a.x, a.columns, first + t);
            TaskSums sums[DOT_TOKENS];
            dot(a.weights, begin, end - begin, x, tokens, a.columns, sums);
            for (int t = 0; t < tokens; t++) {
                const i64 start = i64(first + t) * a.rows + begin;
                const float* residual = a.residual ? a.residual + start : NO_RESIDUAL;
                scale_and_add(sums[t], a.scale, residual, end - begin);
                __builtin_memcpy(a.out + start, sums[t], (end - begin) * sizeof(float));
            }
        }
    });
}

// The pairs that are present among up to MOST of a launch's, as a linked list for each expert.
struct PairGroups {
    static constexpr int MOST = 1024;

    int count = 0;
    int heads[MOST];  // each group's first place
    int pairs[MOST];
    int next[MOST];  // the group's following place, or -1

    PairGroups(const ExpertMatvecArgs& a, int begin, int end) {
        short last_of[MAX_EXPERTS];
        __builtin_memset(last_of, -1, sizeof last_of);
        for (int place = 0; place < end - begin; place++) {
            pairs[place] = a.list ? a.list[begin + place] : begin + place;
            const int id = a.ids[pairs[place]];
            if (id < 0 || a.table[3 * id + a.matrix] == 0) continue;
            (last_of[id] < 0 ? heads[count++] : next[last_of[id]]) = place;
            last_of[id] = short(place);
            next[place] = -1;
        }
    }
};

OUTLINE void gate_in_place(const ExpertMatvecArgs& a, const float* gate, float* __restrict up,
                           int count) {
    with_activation(a, [=](auto activation) {
        for (int i = 0; i < count; i++) up[i] = activation(gate[i], up[i]);
    });
}

// Some rows of one expert, for all of its pairs from the place `head` on.
template <class Row, int MATRICES>
INLINE void multiply_group(const ExpertMatvecArgs& a, const PairGroups& groups, int head, int begin,
                           int rows, DotRows<Row> dot) {
    const u64* addresses = a.table + 3 * a.ids[groups.pairs[head]] + a.matrix;
    for (int place = head; place >= 0;) {
        int pairs[DOT_TOKENS], tokens = 0;
        Row x[DOT_TOKENS];
        for (; place >= 0 && tokens < DOT_TOKENS; place = groups.next[place], tokens++) {
            pairs[tokens] = groups.pairs[place];
            x[tokens] = Row::at(a.x, a.columns, pairs[tokens] / a.pairs_per_input);
        }
        TaskSums sums[MATRICES][DOT_TOKENS];
        for (int m = 0; m < MATRICES; m++) {
            const u8* matrix = reinterpret_cast<const u8*>(addresses[m]);
            dot(matrix, begin, rows, x, tokens, a.columns, sums[m]);
        }
        for (int t = 0; t < tokens; t++) {
            const i64 start = i64(pairs[t]) * a.rows + begin;
            float* results = sums[MATRICES - 1][t];
            if (MATRICES == 2 || a.gate) {
                const float* gate = MATRICES == 2 ? sums[0][t] : a.gate + start;
                gate_in_place(a, gate, results, rows);
            }
            __builtin_memcpy(a.out + start, results, rows * sizeof(float));
        }
    }
}

// The groups' rows are numbered end to end, so a run may pass from one expert to the next.
template <class Row, int MATRICES>
INLINE void multiply_groups(const ExpertMatvecArgs& a, const PairGroups& groups, Pool& pool,
                            DotRows<Row> dot) {
    for_row_runs(pool, groups.count * a.rows, a.columns, [&](int begin, int end) {
        while (begin < end) {
            const int first = begin % a.rows, rows = lesser(end - begin, a.rows - first);
            multiply_group<Row, MATRICES>(a, groups, groups.heads[begin / a.rows], first, rows,
                                          dot);
            begin += rows;
        }
    });
}

template <class Row, int MATRICES>
OUTLINE void expert_matvec(const ExpertMatvecArgs& a, Pool& pool, DotRows<Row> dot) {
    const int count = a.list ? *a.count : a.pairs;
    for (int begin = 0; begin < count; begin += PairGroups::MOST) {
        const PairGroups groups(a, begin, lesser(begin + PairGroups::MOST, count));
        if (groups.count > 0) multiply_groups<Row, MATRICES>(a, groups, pool, dot);
    }
}

template <class Row>
OUTLINE void expert_down(const ExpertDownArgs& a, Pool& pool, DotRows<Row> dot) {
    for_row_runs(pool, a.rows, a.columns, [&](int begin, int end) {
        const int rows = end - begin;
        for (int token = 0; token < a.tokens; token++) {
            TaskSums sums = {}, products;
            for (int pair = token * a.top_k; pair < (token + 1) * a.top_k; pair++) {
                if (a.ids[pair] < 0) continue;
                const u8* matrix = reinterpret_cast<const u8*>(a.table[3 * a.ids[pair] + DOWN]);
                if (!matrix) continue;
                const Row x = Row::at(a.x, a.columns, pair);
                dot(matrix, begin, rows, &x, 1, a.columns, &products);
                add_scaled(sums, products, a.weights[pair], rows);
            }
            const i64 start = i64(token) * a.rows + begin;
            scale_and_add(sums, a.scale, a.residual + start, rows);
            __builtin_memcpy(a.out + start, sums, rows * sizeof(float));
        }
    });
}

template <class F, class Row>
INLINE void matvec(const MatvecArgs& a, Pool& pool) {
    matvec<Row>(a, pool, dot_rows<F, Row>);
}

template <class F, class Row, int MATRICES>
INLINE void expert_matvec(const ExpertMatvecArgs& a, Pool& pool) {
    expert_matvec<Row, MATRICES>(a, pool, dot_rows<F, Row>);
}

template <class F, class Row>
INLINE void expert_down(const ExpertDownArgs& a, Pool& pool) {
    expert_down<Row>(a, pool, dot_rows<F, Row>);
}
