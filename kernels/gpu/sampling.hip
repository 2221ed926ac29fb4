// The part of sampling that needs the whole vocabulary.
#pragma once

// Grid: groups of THREADS penalties.
INLINE void penalize(const PenalizeArgs& a) {
    const int index = block_x() * THREADS + thread_index();
    if (index < a.count) apply_penalty(a, index);
}

// Calls visit(logit, id) for each of a thread's tokens. So many are loaded at once that one round
// covers the usual vocabularies.
template <class Visit>
INLINE void for_own_logits(const TopLogitsArgs& a, Visit visit) {
    constexpr int AT_ONCE = 8, APART = LOGIT_GROUPS * THREADS;
    const float* logits = a.logits + i64(block_y()) * a.vocabulary;
    _Pragma("unroll 1") for (int first = block_x() + LOGIT_GROUPS * thread_index();
                             first < a.vocabulary; first += AT_ONCE * APART) {
        float values[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            values[i] = logits[lesser(first + i * APART, a.vocabulary - 1)];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * APART < a.vocabulary) visit(values[i], first + i * APART);
        }
    }
}

// A thread's best ranks, in falling order.
struct BestRanks {
    u64 at[BEST_PER_GROUP] = {};

    INLINE_METHOD void insert(u64 rank) {
        UNROLL for (u64& held : at) {
            const u64 lower = lesser(held, rank);
            held = greater(held, rank);
            rank = lower;
        }
    }

    INLINE_METHOD void drop_first() {
        UNROLL for (int i = 0; i < BEST_PER_GROUP; i++)
            at[i] = i + 1 < BEST_PER_GROUP ? at[i + 1] : 0;
    }
};

// The best ranks of the warp's logits, in falling order in its first lanes. Zero stands for none.
INLINE u64 best_of_warp(const TopLogitsArgs& a) {
    if (block_x() + LOGIT_GROUPS * WARP * warp_index() >= a.vocabulary) return 0;
    BestRanks own;
    for_own_logits(a, [&](float logit, int id) { own.insert(rank_of(logit, id)); });
    u64 kept = 0;
    _Pragma("unroll 1") for (int place = 0; place < BEST_PER_GROUP; place++) {
        const u64 best = reduce_lanes<Max>(own.at[0]);
        if (lane_index() == place) kept = best;
        if (own.at[0] == best) own.drop_first();
    }
    return kept;
}

// Grid: LOGIT_GROUPS x rows. Each of the warps' best finds its place by counting those above it.
INLINE void top_logits(const TopLogitsArgs& a) {
    constexpr int FINALISTS = WARPS * BEST_PER_GROUP;
    SHARED u64 finalists[FINALISTS];
    const int group = block_y() * LOGIT_GROUPS + block_x();
    const auto value_of = [](u64 rank) { return rank ? ranked_value(rank) : NO_SCORE; };
    const u64 kept = best_of_warp(a);
    if (lane_index() < BEST_PER_GROUP)
        finalists[warp_index() * BEST_PER_GROUP + lane_index()] = kept;
    barrier();
    if (thread_index() < FINALISTS) {
        const u64 own = finalists[thread_index()];
        // Empty entries come last, each in a place of its own.
        const auto order = [&](u64 index) { return greater(finalists[index], index); };
        int place = 0;
        UNROLL for (int other = 0; other < FINALISTS; other++)
            place += order(other) > order(thread_index());
        if (place < BEST_PER_GROUP) {
            a.ids[group * BEST_PER_GROUP + place] = ranked_index(own);
            a.best[group * BEST_PER_GROUP + place] = value_of(own);
        }
    }

    u64 best = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++)
        best = greater(best, finalists[warp * BEST_PER_GROUP]);
    const float highest = max_f(value_of(best), NO_SCORE);
    float mass = 0.0f;
    for_own_logits(a, [&](float logit, int) { mass += exp_f((logit - highest) * a.sharpness); });
    mass = reduce_block<Sum>(mass);
    if (thread_index() == 0) a.masses[group] = mass;
}

// Grid: rows. A leader finds its place by counting those that rank above it.
INLINE void draw(const DrawArgs& a) {
    static_assert(LOGIT_GROUPS <= THREADS && LISTED_LOGITS % THREADS == 0);
    SHARED u64 ranks[LISTED_LOGITS];
    SHARED int ids[LISTED_LOGITS];
    SHARED float weights[LISTED_LOGITS];
    const Summary summary = Summary::of(a, block_x());
    const int group = thread_index() % LOGIT_GROUPS;
    const float highest = ranked_value(reduce_block<Max>(summary.first_rank(group)));
    const u64 lowest_leader = reduce_block<Max>(summary.last_rank(group));
    const float own_mass = thread_index() < LOGIT_GROUPS ? summary.mass(a, group, highest) : 0.0f;
    const float mass = reduce_block<Sum>(own_mass);

    int leaders = 0;
    UNROLL for (int first = 0; first < LISTED_LOGITS; first += THREADS) {
        const u64 rank = summary.rank(first + thread_index());
        const Scan scan = scan_block(rank >= lowest_leader);
        if (rank >= lowest_leader) ranks[leaders + scan.before] = rank;
        leaders += scan.total;
    }
    barrier();
    for (int leader = thread_index(); leader < leaders; leader += THREADS) {
        const u64 own = ranks[leader];
        int place = 0;
        _Pragma("unroll 16") for (int other = 0; other < leaders; other++) {
            place += ranks[other] > own;
        }
        ids[place] = ranked_index(own);
        weights[place] = draw_weight(a, ranked_value(own), highest);
    }
    barrier();
    if (thread_index() == 0) store_drawn(a, block_x(), ids, weights, leaders, mass);
}
