// The part of sampling that needs the whole vocabulary.
#pragma once

INLINE void penalize(const PenalizeArgs& a, Pool&) {
    for (int i = 0; i < a.count; i++) apply_penalty(a, i);
}

INLINE void summarize_row(const TopLogitsArgs& a, int row) {
    const float* logits = a.logits + i64(row) * a.vocabulary;
    const int listed = row * LISTED_LOGITS;
    u64 ranks[LOGIT_GROUPS][BEST_PER_GROUP] = {};
    for (int id = 0; id < a.vocabulary; id++) {
        u64* best = ranks[id % LOGIT_GROUPS];
        const u64 rank = rank_of(logits[id], id);
        if (rank < best[BEST_PER_GROUP - 1]) continue;
        int place = BEST_PER_GROUP - 1;
        for (; place > 0 && best[place - 1] < rank; place--) best[place] = best[place - 1];
        best[place] = rank;
    }

    float highest[LOGIT_GROUPS], masses[LOGIT_GROUPS] = {};
    for (int group = 0; group < LOGIT_GROUPS; group++) {
        for (int place = 0; place < BEST_PER_GROUP; place++) {
            const u64 rank = ranks[group][place];
            a.ids[listed + group * BEST_PER_GROUP + place] = ranked_index(rank);
            a.best[listed + group * BEST_PER_GROUP + place] = rank ? ranked_value(rank) : NO_SCORE;
        }
        highest[group] = max_f(a.best[listed + group * BEST_PER_GROUP], NO_SCORE);
    }
    for (int first = 0; first < a.vocabulary; first += LOGIT_GROUPS) {
        for (int group = 0; group < lesser(LOGIT_GROUPS, a.vocabulary - first); group++) {
            masses[group] += exp_f((logits[first + group] - highest[group]) * a.sharpness);
        }
    }
    __builtin_memcpy(a.masses + row * LOGIT_GROUPS, masses, sizeof masses);
}

INLINE void top_logits(const TopLogitsArgs& a, Pool& pool) {
    for_each_row(pool, a.rows, a.vocabulary, [&](int row) { summarize_row(a, row); });
}

INLINE void draw_row(const DrawArgs& a, int row) {
    const Summary summary = Summary::of(a, row);
    u64 best = 0, lowest_leader = 0;
    for (int group = 0; group < LOGIT_GROUPS; group++) {
        best = greater(best, summary.first_rank(group));
        lowest_leader = greater(lowest_leader, summary.last_rank(group));
    }
    const float highest = ranked_value(best);
    float mass = 0.0f;
    for (int group = 0; group < LOGIT_GROUPS; group++) mass += summary.mass(a, group, highest);

    u64 ranks[LISTED_LOGITS];
    int leaders = 0;
    for (int entry = 0; entry < LISTED_LOGITS; entry++) {
        const u64 rank = summary.rank(entry);
        if (rank < lowest_leader) continue;
        int place = leaders++;
        for (; place > 0 && ranks[place - 1] < rank; place--) ranks[place] = ranks[place - 1];
        ranks[place] = rank;
    }
    int ids[LISTED_LOGITS];
    float weights[LISTED_LOGITS];
    for (int place = 0; place < leaders; place++) {
        ids[place] = ranked_index(ranks[place]);
        weights[place] = draw_weight(a, ranked_value(ranks[place]), highest);
    }
    store_drawn(a, row, ids, weights, leaders, mass);
}

INLINE void draw(const DrawArgs& a, Pool&) {
    for (int row = 0; row < a.rows; row++) draw_row(a, row);
}
