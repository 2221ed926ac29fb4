// Products for few tokens, straight from the weights as they are stored.
#pragma once

constexpr int MAX_TASK_ROWS = 256;

// Tasks are long runs of memory, which read fastest, yet enough for threads to finish together.
// On 15 Xeon cores, one expert is read a fifth faster with 3 tasks a thread than with 8.
INLINE int task_rows(const Pool& pool, int rows, int jobs) {
    constexpr int TASKS_PER_THREAD = 3;
    const int fair_share = ceil_div(rows, ceil_div(TASKS_PER_THREAD * pool.size(), jobs));
    return lesser(MAX_TASK_ROWS, greater(fair_share, 16));
}

template <class Row>
OUTLINE void matvec(const MatvecArgs& a, Pool& pool, DotRows<Row> dot) {
    pool.for_ranges(a.rows, task_rows(pool, a.rows, 1), [&](int begin, int end) {
        float sums[MAX_TASK_ROWS];
        for (int token = 0; token < a.tokens; token++) {
            dot(a.weights, begin, end - begin, Row::at(a.x, a.columns, token), a.columns, sums);
            for (int i = 0; i < end - begin; i++) {
                const i64 at = i64(token) * a.rows + begin + i;
                a.out[at] = (a.residual ? a.residual[at] : 0.0f) + a.scale * sums[i];
            }
        }
    });
}

// A task takes its rows for all neighbouring pairs of one expert, so that it reads them once.
template <class Row, int MATRICES>
OUTLINE void expert_matvec(const ExpertMatvecArgs& a, Pool& pool, DotRows<Row> dot) {
    const int count = a.list ? *a.count : a.pairs;
    if (count == 0) return;
    const int grain = task_rows(pool, a.rows, count);
    const int blocks = ceil_div(a.rows, grain);
    const auto pair_at = [&](int index) { return a.list ? a.list[index] : index; };
    pool.for_each(count * blocks, [&](int task, u8*) {
        const int first = task / blocks, expert = a.ids[pair_at(first)];
        const u64* addresses = a.table + 3 * expert + a.matrix;
        if (addresses[0] == 0 || (first > 0 && a.ids[pair_at(first - 1)] == expert)) return;
        const int begin = task % blocks * grain;
        const int rows = lesser(grain, a.rows - begin);
        for (int index = first; index < count && a.ids[pair_at(index)] == expert; index++) {
            const int pair = pair_at(index);
            const Row x = Row::at(a.x, a.columns, pair / a.pairs_per_input);
            float sums[MATRICES][MAX_TASK_ROWS];
            for (int m = 0; m < MATRICES; m++) {
                dot(reinterpret_cast<const u8*>(addresses[m]), begin, rows, x, a.columns, sums[m]);
            }
            for (int i = 0; i < rows; i++) {
                const i64 at = i64(pair) * a.rows + begin + i;
                a.out[at] = expert_result<MATRICES>(a, at, sums[0][i], sums[MATRICES - 1][i]);
            }
        }
    });
}

template <class Row>
OUTLINE void expert_down(const ExpertDownArgs& a, Pool& pool, DotRows<Row> dot) {
    pool.for_ranges(a.rows, task_rows(pool, a.rows, 1), [&](int begin, int end) {
        const int rows = end - begin;
        for (int token = 0; token < a.tokens; token++) {
            float sums[MAX_TASK_ROWS] = {}, products[MAX_TASK_ROWS];
            for (int pair = token * a.top_k; pair < (token + 1) * a.top_k; pair++) {
                const u8* matrix = reinterpret_cast<const u8*>(a.table[3 * a.ids[pair] + DOWN]);
                if (!matrix) continue;
                dot(matrix, begin, rows, Row::at(a.x, a.columns, pair), a.columns, products);
                add_scaled(sums, products, a.weights[pair], rows);
            }
            const i64 start = i64(token) * a.rows + begin;
            for (int i = 0; i < rows; i++)
                a.out[start + i] = a.residual[start + i] + a.scale * sums[i];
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
