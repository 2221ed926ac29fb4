// The rules of the router and of the cache, which the GPU and the CPU apply in their own loops.
#pragma once

// An expert's score. For a softmax, it is yet to be divided by the sum.
INLINE float router_score(int scoring, float logit, float highest) {
    if (scoring == SOFTMAX) return exp_f(logit - highest);
    return scoring == SIGMOID ? sigmoid(logit) : sqrt_f(softplus(logit));
}

// The rank of an expert. Every scoring rises with the logit, which has no ties from rounding.
INLINE u64 expert_rank(const RouteArgs& a, int expert, float logit, float score) {
    return rank_of(a.bias ? score + a.bias[expert] : logit, expert);
}

// A group ranks as its best expert, or with a bias as the sum of its best two.
INLINE u64 group_rank(const RouteArgs& a, const u64* expert_ranks, int group) {
    const int size = a.experts / a.groups;
    u64 best = 0, second = 0;
    for (int i = 0; i < size; i++) {
        const u64 rank = expert_ranks[group * size + i];
        second = greater(second, lesser(best, rank));
        best = greater(best, rank);
    }
    return rank_of(ranked_value(best) + (a.bias && second ? ranked_value(second) : 0.0f), group);
}

INLINE bool group_is_chosen(const RouteArgs& a, const u64* group_ranks, int group) {
    int ahead = 0;
    for (int other = 0; other < a.groups; other++) ahead += group_ranks[other] > group_ranks[group];
    return ahead < a.top_groups;
}

INLINE int listed_expert(const RouteArgs& a, int token, int k) {
    return a.table[i64(a.token_ids[token]) * a.top_k + k];
}

INLINE float routing_weight(const RouteArgs& a, float score, float chosen_sum) {
    return a.scale * (a.renormalize ? score / max_f(chosen_sum, 1e-30f) : score);
}

constexpr u64 NEVER_EVICT = ~0ull;

// The slot with the least key is taken next: an empty one, else the coldest.
INLINE u64 slot_key(const u32* heat, int owner, int slot) {
    return owner < 0 ? u32(slot) : (u64(heat[owner]) + 1) << 32 | u32(slot);
}

// The same, but it spares the experts that are needed now.
INLINE u64 eviction_key(const AdmitArgs& a, const int* counts, int slot) {
    const int owner = a.owner[slot], expert = owner - a.layer_start;
    if (expert >= a.first && expert < a.last && counts[expert] > 0) return NEVER_EVICT;
    if (!a.ids && owner >= 0 && expert >= -a.experts && expert < 0) return NEVER_EVICT;
    return slot_key(a.heat, owner, slot);
}

template <class Args>
INLINE void take_slot(const Args& a, int expert, int slot) {
    if (a.owner[slot] >= 0) a.slot_of[a.owner[slot]] = -1;
    a.owner[slot] = a.layer_start + expert;
    a.slot_of[a.layer_start + expert] = slot;
}

// Points an expert's row of a table at a slot, or at nothing when the slot is negative.
INLINE void point_at_slot(const AdmitArgs& a, u64* table, int expert, int slot) {
    const u64 address = u64(a.pool) + slot * a.slot_bytes;
    table[3 * expert + GATE] = slot < 0 ? 0 : address;
    table[3 * expert + UP] = slot < 0 ? 0 : address + a.up_offset;
    table[3 * expert + DOWN] = slot < 0 ? 0 : address + a.down_offset;
}

// Warms an expert by its `count` pairs, and enters it in the tables if present. True for a miss.
INLINE bool look_up(const AdmitArgs& a, int expert, int count) {
    const int index = a.layer_start + expert;
    if (!a.ids) return a.slot_of[index] < 0;
    const bool in_range = expert >= a.first && expert < a.last;
    if (in_range) a.heat[index] = u32(u64(a.heat[index]) * a.keep >> 16) + u32(count) * a.gain;
    const bool needed = in_range && count > 0;
    const int slot = needed ? a.slot_of[index] : -1;
    point_at_slot(a, a.resident, expert, slot);
    point_at_slot(a, a.routed, expert, slot);
    for (int portion = 0; portion < a.portions; portion++) {
        point_at_slot(a, a.missing + 3 * a.experts * portion, expert, -1);
    }
    return needed && slot < 0;
}

INLINE void assign_slot(const AdmitArgs& a, int fetch, int expert, int slot) {
    take_slot(a, expert, slot);
    a.fetches[1 + 2 * fetch] = expert;
    a.fetches[2 + 2 * fetch] = slot;
    if (!a.ids) return;
    point_at_slot(a, a.missing + 3 * a.experts * (fetch % a.portions), expert, slot);
    point_at_slot(a, a.routed, expert, slot);
}

INLINE void count_fetches(const AdmitArgs& a, int fetches, int missed_pairs) {
    a.fetches[0] = fetches;
    if (a.ids) a.counters[0] += missed_pairs;
    a.counters[1] += fetches * a.expert_bytes;
}

// Where one expert's share of each output of sort_pairs begins, or how large it is.
struct SortPlaces {
    int hot, cold, tiles;
};

INLINE SortPlaces places_needed(const SortPairsArgs& a, int count) {
    if (count < a.hot_rows) return {0, count, 0};
    return {count, 0, ceil_div(count, a.tile_rows)};
}

INLINE void write_tile(const SortPairsArgs& a, int expert, SortPlaces start, int tile) {
    int* entry = a.tiles + 3 * (start.tiles + tile);
    entry[0] = expert;
    entry[1] = start.hot + tile * a.tile_rows;
    entry[2] = lesser(a.tile_rows, a.counts[expert] - tile * a.tile_rows);
}

INLINE void mark_time(const MarkArgs& a) {
    const u64 now = clock_ticks();
    if (a.total) {
        a.total[0] += now - *a.previous;
        a.total[1] += 1;
    }
    *a.previous = now;
}
