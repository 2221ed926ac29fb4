// Products by dot instructions: for a step's tokens, for cold experts, and for everything when
// precise. Teams past an edge repeat its last row or token, so that every lane reaches the
// exchanges.
#pragma once

// The place of a `matvec` block. Blocks of the same rows are neighbours, so that they run together
// and only one of them reads those rows from memory.
struct MatvecBlock {
    int first_row;
    int token_group;

    INLINE_METHOD static MatvecBlock of(const MatvecArgs& a) {
        if (a.token_groups == 1) return {block_x() * a.block_rows, 0};
        const u32 index = block_x(), groups = a.token_groups;
        return {int(index / groups) * a.block_rows, int(index % groups)};
    }
};

// A team takes ROWS rows.
template <class F, class Row, int TOKENS, int ROWS>
INLINE void multiply_block(const MatvecArgs& a) {
    const Team team = {a.lanes};
    const MatvecBlock block = MatvecBlock::of(a);
    const int first_row = block.first_row + ROWS * team.index();
    const int first_token = block.token_group * TOKENS;
    WeightRow<F> weights[ROWS];
    UNROLL for (int w = 0; w < ROWS; w++)
        weights[w] = matrix_row<F>(a.weights, a.columns, lesser(first_row + w, a.rows - 1));
    const auto input = [&](int t) {
        return Row::at(a.x, a.columns, lesser(first_token + t, a.tokens - 1));
    };
    const int token = first_token + team.lane();
    const bool writes = team.lane() < TOKENS && token < a.tokens && first_row < a.rows;
    float old[ROWS] = {};  // read first, since no load could pass a store that may alias it
    const auto read_residual = [&](i64 at) {
        UNROLL for (int w = 0; w < ROWS; w++) {
            if (a.residual && writes && first_row + w < a.rows) old[w] = a.residual[at + w];
        }
    };
    const bool is_lone = TOKENS == 1 && a.tokens == 1;  // and so has registers to read it early
    const auto ready = [&] {
        await_previous_kernel();
        if (is_lone) read_residual(first_row);
    };
    float sums[TOKENS][ROWS] = {};
    dot_rows<F, Row>(team, weights, input, TOKENS, a.columns, sums, ready);
    if (TOKENS > 1) await_previous_kernel();  // a lane with no piece may write
    if (team.lanes > WARP) team.sum_warps(sums);

    if (!writes) return;
    i64 at = first_row;
    if (!is_lone) {
        at = place_in_parts(a.cuts, a.tokens, a.rows, token, first_row);
        read_residual(at);
    }
    UNROLL for (int w = 0; w < ROWS; w++) {
        if (first_row + w < a.rows) a.out[at + w] = fma_f(a.scale, sums[0][w], old[w]);
    }
}

INLINE bool waits_late(const MatvecArgs&) { return true; }

// Grid: (block of rows, group of TOKENS tokens).
template <class F, class Row, int TOKENS, int ROWS>
INLINE void matvec(const MatvecArgs& a) {
    multiply_block<F, Row, TOKENS, ROWS>(a);
    if constexpr (TOKENS == 1) run_tail<F, Row>(a.tail);
}

INLINE void prefetch_weights(const MatvecArgs& a) {
    prefetch_tail(a.tail);
    const MatvecBlock block = MatvecBlock::of(a);
    if (block.token_group > 0) return;
    const int rows = lesser(a.block_rows, a.rows - block.first_row);
    prefetch(a.weights + i64(block.first_row) * a.row_bytes, rows * a.row_bytes);
}

// Each pair by itself. Grid: groups of `block_rows` rows x pairs, after any row that copies.
template <class F, class Row, int MATRICES>
INLINE void expert_matvec(const ExpertMatvecArgs& a) {
    SHARED Quad results[WARP / 4];
    const int pair = block_y() - (a.copies.blocks > 0);
    if (pair < 0) {
        if (block_x() < a.copies.blocks) gather(a.copies);
        return;
    }
    if (a.ids[pair] < 0) return;
    u64 matrices[MATRICES];
    UNROLL for (int m = 0; m < MATRICES; m++)
        matrices[m] = a.table[3 * a.ids[pair] + a.matrix + m];
    if (matrices[0] == 0) return;

    const Team team = {a.lanes};
    const int first_row = block_x() * a.block_rows;
    const Row x = Row::at(a.x, a.columns, u32(pair) / a.pairs_per_input);
    _Pragma("unroll 1") for (int own = team.index(); own < a.block_rows; own += team.per_block()) {
        const int row = first_row + own;
        WeightRow<F> weights[MATRICES];
        UNROLL for (int m = 0; m < MATRICES; m++) {
            const u8* matrix = reinterpret_cast<const u8*>(matrices[m]);
            weights[m] = matrix_row<F>(matrix, a.columns, lesser(row, a.rows - 1));
        }
        float sums[1][MATRICES] = {};
        dot_rows<F, Row>(team, weights, [&](int) { return x; }, 1, a.columns, sums);
        if (team.lane() != 0 || row >= a.rows) continue;
        const i64 at = i64(pair) * a.rows + row;
        a.out[at] = results[own / 4].at[own % 4] =
            expert_result<MATRICES>(a, at, sums[0][0], sums[0][MATRICES - 1]);
    }
    if (!a.quantized) return;
    barrier();
    if (warp_index() > 0) return;
    const int column = first_row + 4 * lane_index();
    const bool inside = 4 * lane_index() < a.block_rows && column < a.rows;
    quantize_result(a, results[lane_index() % (WARP / 4)], pair, column, inside);
}

// With `early`, neither the ids nor the table ever change. Prefetching a routed
// expert, once it is known, gains nothing.
INLINE void prefetch_weights(const ExpertMatvecArgs& a) {
    const int first = block_x() * a.block_rows, rows = lesser(a.block_rows, a.rows - first);
    for (int m = 0; m < a.early; m++) {
        const int id = load_early(a.ids + block_y());
        const u8* matrix = reinterpret_cast<const u8*>(a.table[3 * id + a.matrix + m]);
        prefetch(matrix + i64(first) * a.row_bytes, rows * a.row_bytes);
    }
}

INLINE bool waits_late(const ExpertDownArgs&) { return true; }

// Grid: groups of `block_rows` rows x tokens. A team takes ROWS rows of one expert, which share the
// loads of its inputs.
template <class F, class Row, int ROWS>
INLINE void expert_down(const ExpertDownArgs& a) {
    SHARED float products[MAX_TOP_K * ROWS], shares[MAX_TOP_K];  // [top_k, block_rows], [top_k]
    const Team team = {a.lanes};
    const int first_row = block_x() * a.block_rows, own_row = first_row + thread_index();
    const bool writes = thread_index() < a.block_rows && own_row < a.rows;
    const u32 first_pair = block_y() * a.top_k, at = block_y() * a.rows + own_row;
    if (!a.early) await_previous_kernel();
    const u32 pair_teams = a.block_rows / ROWS, jobs = a.top_k * pair_teams;
    _Pragma("unroll 1") for (u32 first_job = 0; first_job < jobs; first_job += team.per_block()) {
        const u32 own_job = first_job + team.index(), job = lesser(own_job, jobs - 1);
        const int pair = job / pair_teams, row = first_row + ROWS * (job - pair * pair_teams);
        const int id = load_early(a.ids + (first_pair + pair));
        const float routing_weight = load_early(a.weights + (first_pair + pair));
        const u64 matrix = id < 0 || own_job >= jobs ? 0 : a.table[3 * id + DOWN];
        WeightRow<F> weights[ROWS] = {};
        if (matrix) {
            UNROLL for (int w = 0; w < ROWS; w++) {
                const u8* start = reinterpret_cast<const u8*>(matrix);
                weights[w] = matrix_row<F>(start, a.columns, lesser(row + w, a.rows - 1));
            }
        }
        const Row x = Row::at(a.x, a.columns, first_pair + pair);
        float sums[1][ROWS] = {};
        const auto input = [&](int) { return x; };
        const auto ready = [] { await_previous_kernel(); };
        // Its rows are short, and a second piece ahead would often be one past their end.
        dot_rows<F, Row, 1>(team, weights, input, 1, matrix ? a.columns : 0, sums, ready);
        if (team.lane() > 0 || own_job >= jobs) continue;
        UNROLL for (int w = 0; w < ROWS; w++)
            products[ROWS * job + w] = sums[0][w];
        if (row == first_row) shares[pair] = matrix ? routing_weight : 0.0f;
    }
    await_previous_kernel();
    const float old = writes ? a.residual[at] : 0.0f;
    barrier();
    if (writes) {
        float sum = 0.0f;
        _Pragma("unroll 2") for (int pair = 0; pair < a.top_k; pair++) {
            sum = fma_f(shares[pair], products[pair * a.block_rows + thread_index()], sum);
        }
        a.out[at] = fma_f(a.scale, sum, old);
    }
    run_tail<F, Row>(a.tail);
}

INLINE void prefetch_weights(const ExpertDownArgs& a) { prefetch_tail(a.tail); }
