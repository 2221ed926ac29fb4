// What the GPU and the CPU share: the penalties, and the rules of a draw from the ordered leaders.
#pragma once

constexpr int LISTED_LOGITS = LOGIT_GROUPS * BEST_PER_GROUP;

INLINE void apply_penalty(const PenalizeArgs& a, int index) {
    const TokenPenalty penalty = static_cast<const TokenPenalty*>(a.penalties)[index];
    float& logit = a.logits[penalty.id];
    logit = penalized(logit + penalty.bias, penalty.repeat) - penalty.deduction;
}

// A token's probability over that of the best.
INLINE float draw_weight(const DrawArgs& a, float logit, float highest) {
    return exp_f((logit - highest) * a.sharpness);
}

// What top_logits left of one row.
struct Summary {
    const int* ids;
    const float* best;
    const float* masses;

    INLINE_METHOD static Summary of(const DrawArgs& a, int row) {
        const int listed = row * LISTED_LOGITS;
        return {a.ids + listed, a.best + listed, a.masses + row * LOGIT_GROUPS};
    }

    INLINE_METHOD u64 rank(int entry) const {
        return ids[entry] < 0 ? 0 : rank_of(best[entry], ids[entry]);
    }

    INLINE_METHOD u64 first_rank(int group) const { return rank(group * BEST_PER_GROUP); }

    // Never zero, which is the rank of an empty entry.
    INLINE_METHOD u64 last_rank(int group) const {
        return greater(rank((group + 1) * BEST_PER_GROUP - 1), u64(1));
    }

    INLINE_METHOD float mass(const DrawArgs& a, int group, float highest) const {
        return masses[group] * draw_weight(a, best[group * BEST_PER_GROUP], highest);
    }
};

// How many of these values, which rise, are below the limit, or with `or_equal` not above it.
INLINE int count_below(const float* values, int count, float limit, bool or_equal) {
    int low = 0;
    while (low < count) {
        const int middle = (low + count) / 2;
        if (values[middle] < limit || (or_equal && values[middle] == limit)) {
            low = middle + 1;
        } else {
            count = middle;
        }
    }
    return low;
}

// The place that the chance falls on. `weights` are the leaders', and become their running sums.
INLINE int place_drawn(const DrawArgs& a, float chance, float* weights, int leaders, float mass) {
    if (leaders < a.top_k && a.top_k < a.vocabulary) return PAST_THE_LEADERS;
    const int known = lesser(leaders, a.top_k);
    const float last_weight = weights[known - 1];
    float total = 0.0f;
    int likely = 0;
    for (int place = 0; place < known; place++) {
        likely += weights[place] >= a.min_p;
        weights[place] = total += weights[place];
    }
    if (known == a.top_k) mass = total;
    int end = likely < known ? greater(likely, 1) : a.top_k;
    if (a.top_p < 1.0f) end = lesser(end, count_below(weights, known, a.top_p * mass, false) + 1);
    if (end <= known) return count_below(weights, end - 1, chance * weights[end - 1], true);

    // The cut is out of sight. The mass before it has bounds, which mostly agree on the place.
    const float least = a.min_p > 0.0f ? total : a.top_p * mass;
    const float most = min_f(mass, a.top_p * mass + last_weight);
    const int place = count_below(weights, known, chance * least, true);
    const bool agree = place == count_below(weights, known, chance * most, true);
    return agree && place < known ? place : PAST_THE_LEADERS;
}

// `mass` is the sum of the weights of the whole vocabulary.
INLINE void store_drawn(const DrawArgs& a, int row, const int* ids, float* weights, int leaders,
                        float mass) {
    const bool is_number = mass > 0.0f && mass < 2.0f * a.vocabulary;
    const int place =
        is_number ? place_drawn(a, a.chances[row], weights, leaders, mass) : NOT_A_NUMBER;
    a.tokens[row] = place < 0 ? place : ids[place];
    if (a.best_shares) a.best_shares[row] = 1.0f / mass;
}
