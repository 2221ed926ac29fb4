// Experts' products for several tokens, by dot instructions. Up to GROUP_PAIRS pairs of one expert
// form a *group*, for which its weights are read and decoded once.
//
// No launch sorts a step's pairs. A block is given a pair, and finds the other members of its
// group. The blocks of all members then divide the expert's rows, so each has about the same work.
#pragma once

// In shared memory.
struct Members {
    int pairs[GROUP_PAIRS];
    const void* inputs[GROUP_PAIRS];
};

struct Group {
    int size;           // 0 if there is nothing to do
    int share, shares;  // of its rows: which one is this pair's, and of how many
    const u8* matrices[2];
};

// The whole block must call `find`.
template <class Row, int MATRICES>
struct GroupFinder {
    const GroupedMatvecArgs& a;
    Members& members;

    INLINE_METHOD Group find(int index, int count) const {
        return a.fixed_experts ? fixed(index) : around(index, count);
    }

    INLINE_METHOD int pair_at(int index) const { return a.list ? a.list[index] : index; }

    INLINE_METHOD void enrol(int place, int pair) const {
        members.pairs[place] = pair;
        members.inputs[place] = Row::at(a.x, a.columns, u32(pair) / a.pairs_per_input).start();
    }

    INLINE_METHOD Group empty_group(int expert) const {
        const u64* addresses = a.table + 3 * expert + a.matrix;
        const auto matrix = [&](int m) { return reinterpret_cast<const u8*>(addresses[m]); };
        return {0, 0, 1, {matrix(0), matrix(MATRICES - 1)}};
    }

    // The group of the pair at `index`. Members come from the same THREADS of the list.
    INLINE_METHOD Group around(int index, int count) const {
        constexpr u32 EARLIER = 1 << 16;  // so that one scan also counts those before it
        const int own = index / THREADS * THREADS + thread_index();
        const int pair = pair_at(lesser(own, count - 1));
        const int id = a.ids[pair_at(index)];
        const bool same = (a.ids[pair] == id) & (own < count);
        Group group = empty_group(greater(id, 0));
        const Scan scan = scan_block(same ? (own < index ? EARLIER + 1 : 1) : 0);
        if (id < 0 || !group.matrices[0]) return group;

        group.share = scan.total / EARLIER % GROUP_PAIRS;
        const u32 before_group = scan.total / EARLIER - group.share;
        const u32 place = scan.before % EARLIER - before_group;
        if (same && place < GROUP_PAIRS) enrol(place, pair);
        barrier();
        group.size = group.shares = lesser(int(scan.total % EARLIER - before_group), GROUP_PAIRS);
        return group;
    }

    // Where every token takes every expert, the groups are known, and `index` counts them.
    INLINE_METHOD Group fixed(int index) const {
        const int id = index % a.fixed_experts, first_token = index / a.fixed_experts * GROUP_PAIRS;
        Group group = empty_group(id);
        group.size = lesser(a.pairs / a.fixed_experts - first_token, GROUP_PAIRS);
        barrier();  // the previous group's members may still be in use
        if (thread_index() < group.size)
            enrol(thread_index(), (first_token + thread_index()) * a.fixed_experts + id);
        barrier();
        return group;
    }
};

// A team takes two rows at a time, which share the loads of the inputs: a gate and its up, or two
// neighbours. The group has up to MOST pairs.
template <class F, class Row, int MATRICES, int MOST>
INLINE void multiply_group(const GroupedMatvecArgs& a, const Group& group, const Members& members,
                           int begin, int end) {
    constexpr int TEAM_ROWS = 2 / MATRICES;
    const Team team = {a.lanes};
    const int size = MOST == 1 ? 1 : group.size;
    const auto input = [&](int t) { return Row::at(members.inputs[t], a.columns, 0); };
    for (int first = begin; first < end; first += TEAM_ROWS * team.per_block()) {
        const int row = first + TEAM_ROWS * team.index();
        WeightRow<F> weights[2];
        UNROLL for (int w = 0; w < 2; w++) {
            const int own = lesser(row + w / MATRICES, end - 1);
            weights[w] = matrix_row<F>(group.matrices[w % MATRICES], a.columns, own);
        }
        float sums[MOST][2] = {};
        dot_rows<F, Row>(team, weights, input, size, a.columns, sums);

        if (team.lane() >= size) continue;
        const i64 at = i64(members.pairs[team.lane()]) * a.rows + row;
        UNROLL for (int w = 0; w < TEAM_ROWS; w++) {
            if (row + w >= end) continue;
            a.out[at + w] = expert_result<MATRICES>(a, at + w, sums[0][w], sums[0][1]);
        }
    }
}

// Of what the block has just stored. `begin` is a multiple of 16.
INLINE void quantize_group(const GroupedMatvecArgs& a, const Members& members, int size, int begin,
                           int end) {
    static_assert(GROUP_PAIRS <= WARPS);
    barrier();
    if (warp_index() >= size) return;
    const int pair = members.pairs[warp_index()];
    _Pragma("unroll 1") for (int first = begin; first < end; first += 4 * WARP) {
        const int column = first + 4 * lane_index();
        const Quad quad = Quad::load_fresh(a.out + i64(pair) * a.rows + lesser(column, end - 4));
        quantize_result(a, quad, pair, column, column < end);
    }
}

// Grid: the blocks that copy, and then (one of `stride` leaders, one of its `parts`).
template <class F, class Row, int MATRICES>
INLINE void grouped_matvec(const GroupedMatvecArgs& a) {
    SHARED Members members;
    const int block = block_x() - a.copies.blocks;
    if (block < 0) {
        gather(a.copies);
        return;
    }
    const GroupFinder<Row, MATRICES> finder = {a, members};
    const int count = a.count ? *a.count : a.leaders;
    for (int index = u32(block) / a.parts; index < count; index += a.stride) {
        const Group group = finder.find(index, count);
        const u32 part = u32(block) % a.parts * group.shares + group.share;
        const u32 parts = a.parts * group.shares;
        const int begin = a.turns * part / parts * a.turn_rows;
        const int end = lesser(int(a.turns * (part + 1) / parts * a.turn_rows), a.rows);
        if (!group.size || begin >= end) continue;
        // Most of a step's experts have one pair, which leaves registers to load further ahead.
        if (F::QUANTIZED == Row::QUANTIZED && group.size == 1) {
            multiply_group<F, Row, MATRICES, 1>(a, group, members, begin, end);
        } else {
            multiply_group<F, Row, MATRICES, GROUP_PAIRS>(a, group, members, begin, end);
        }
        if (a.quantized) quantize_group(a, members, group.size, begin, end);
    }
}
