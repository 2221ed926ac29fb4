// The parts of compression and latent attention that the GPU and the CPU share.
#pragma once
#include "common/places.h"

// The distance in bytes from the first page's compressed rows to one of a sequence's.
template <class Args>
INLINE i64 compressed_row(const Args& a, const Place& place, int index) {
    const u32 position = index * a.ratio;
    const u32 in_page = position % PAGE_TOKENS >> count_bits(a.ratio - 1);  // a power of two
    return page_at(a, place, position) + in_page * a.head_dim * u32(sizeof(float));
}

// Where a row of the pass goes in its ring, or null if a later row of its span goes there.
INLINE float* ring_row(const StoreRingArgs& a, int token) {
    const Place place = a.places[token];
    if (place.left <= 0 || place.left > a.size) return nullptr;
    return shifted(a.ring, place.state) + i64(place.position % a.size) * a.columns;
}

// Null before the start of a sequence.
INLINE const float* previous_row(const PreviousRowsArgs& a, int token) {
    const Place place = a.places[token];
    const int position = place.position - a.distance;
    if (a.batch && place.before >= a.distance) return a.batch + i64(token - a.distance) * a.columns;
    if (position < 0) return nullptr;
    return shifted(a.ring, place.state) + i64(position % a.size) * a.columns;
}

// Scales one pair of a head, and rotates it if it lies in the last `rope_dims`.
struct HeadTurn {
    const float* gain;  // may be null
    const float* rotations;
    int first_rotated;
    float direction;

    struct Pair {
        float first, second;

        INLINE_METHOD void store_to(float* head, int pair) const {
            head[2 * pair] = first;
            head[2 * pair + 1] = second;
        }
    };

    INLINE_METHOD Pair turned(const float* x, int pair, float inverse_rms) const {
        const int i = 2 * pair;
        const float first = x[i] * inverse_rms * (gain ? gain[i] : 1.0f);
        const float second = x[i + 1] * inverse_rms * (gain ? gain[i + 1] : 1.0f);
        const float cosine = i >= first_rotated ? rotations[i - first_rotated] : 1.0f;
        const float sine = i >= first_rotated ? direction * rotations[i - first_rotated + 1] : 0.0f;
        return {first * cosine - second * sine, first * sine + second * cosine};
    }

    INLINE_METHOD void apply(const float* x, float* out, int pair, float inverse_rms) const {
        turned(x, pair, inverse_rms).store_to(out, pair);
    }
};

template <class Args>
INLINE HeadTurn head_turn(const Args& a, const float* gain, int token, float direction) {
    return {gain, a.rotations + i64(token) * a.rope_dims, a.head_dim - a.rope_dims, direction};
}

// The key, if there is one, comes after the other heads.
INLINE float* turned_head(const TurnHeadsArgs& a, int token, int head) {
    if (head == a.heads) return a.key + i64(token) * a.head_dim;
    return a.x + (i64(token) * a.heads + head) * a.head_dim;
}

INLINE const float* turned_gain(const TurnHeadsArgs& a, int head) {
    return head == a.heads || !a.key ? a.gain : nullptr;
}

// The block of one row of the pass.
struct CompressedBlock {
    Place place;
    int token;

    INLINE_METHOD bool ends_here(const CompressArgs& a) const {
        return place.left > 0 && (place.position + 1) % a.ratio == 0;
    }

    INLINE_METHOD float* row(const CompressArgs& a) const {
        return shifted(a.rows, compressed_row(a, place, place.position / a.ratio));
    }

    // A softmax of the gates over the block's tokens, for one channel, weighs its values. No load
    // is under a branch, so that those of AT_ONCE tokens are in flight together.
    INLINE_METHOD float pool(const CompressArgs& a, int channel) const {
        constexpr int AT_ONCE = 8;
        const int width = a.spans * a.head_dim, ring_size = a.ring_size;
        if (!a.value_ring) return a.values[i64(token) * width + channel];
        const History values = History::of(a.values, a.value_ring, place, token, ring_size, width);
        const History gates =
            a.gates ? History::of(a.gates, a.gate_ring, place, token, ring_size, width) : values;
        const float* biases = a.gate_bias ? a.gate_bias : a.values;
        const int count = a.spans * a.ratio, start = place.position + 1 - count;
        float highest = NO_SCORE, mass = 0.0f, sum = 0.0f;
        _Pragma("unroll 1") for (int first = greater(-start, 0); first < count; first += AT_ONCE) {
            float own_values[AT_ONCE], own_gates[AT_ONCE], own_biases[AT_ONCE];
            UNROLL for (int k = 0; k < AT_ONCE; k++) {
                const int n = lesser(first + k, count - 1), span = n >> count_bits(a.ratio - 1);
                const int column = span * a.head_dim + channel;
                own_values[k] = values.row(start + n)[column];
                own_gates[k] = gates.row(start + n)[column];
                own_biases[k] = biases[a.gate_bias ? (n - span * a.ratio) * width + column : 0];
            }
            UNROLL for (int k = 0; k < AT_ONCE; k++) {
                const float biased = own_gates[k] + (a.gate_bias ? own_biases[k] : 0.0f);
                const float gate = a.gates ? biased : 0.0f, new_highest = max_f(highest, gate);
                const float fade = exp_f(highest - new_highest);
                const float weight = first + k < count ? exp_f(gate - new_highest) : 0.0f;
                highest = new_highest;
                mass = mass * fade + weight;
                sum = sum * fade + weight * own_values[k];
            }
        }
        return sum / mass;
    }

    // Every `step`-th channel from `first` on. `pooled` is null where no block ends.
    INLINE_METHOD void store_unturned(const CompressArgs& a, const float* pooled, float inverse_rms,
                                      int first, int step) const {
        if (!a.unturned) return;
        for (int channel = first; channel < a.head_dim; channel += step) {
            const float gain = a.gain ? a.gain[channel] : 1.0f;
            const float value = pooled ? pooled[channel] * inverse_rms * gain : 0.0f;
            a.unturned[i64(token) * a.head_dim + channel] = value;
        }
    }
};

// Every `step`-th column from `first` on. With several rows, one may still need what another's
// would replace in the rings, so store_ring follows instead.
INLINE void store_lone_token(const CompressArgs& a, int first, int step) {
    if (a.tokens > 1 || !a.value_ring) return;
    const Place place = a.places[0];
    const int width = a.spans * a.head_dim;
    const i64 start = i64(place.position % a.ring_size) * width;
    for (int column = first; column < width; column += step) {
        shifted(a.value_ring, place.state)[start + column] = a.values[column];
        if (a.gates) shifted(a.gate_ring, place.state)[start + column] = a.gates[column];
    }
}

INLINE void store_lone_token(const AttendLatentArgs& a, int first, int step) {
    if (a.tokens > 1) return;
    const Place place = a.places[0];
    float* row = shifted(a.ring, place.state) + i64(place.position % a.ring_size) * a.head_dim;
    for (int column = first; column < a.head_dim; column += step) row[column] = a.batch[column];
}

// A block's last token already sees its row. Padding sees none.
template <class Args>
INLINE int visible_rows(const Args& a, const Place& place) {
    return place.left > 0 ? (place.position + 1) / a.ratio : 0;
}

// The rows that a token's scores stand for.
struct ScoredRows {
    const int* blocks;  // null for all
    int block_rows;
    int count;

    template <class Args>
    INLINE_METHOD static ScoredRows of(const Args& a, int token) {
        const int visible = visible_rows(a, a.places[token]);
        const int left_out = a.candidates ? ceil_div(visible, a.block_rows) - a.top_blocks : 0;
        if (left_out <= 0) return {nullptr, 1, visible};
        return {a.candidates + i64(token) * a.top_blocks, a.block_rows,
                visible - left_out * a.block_rows};
    }

    INLINE_METHOD int row(int index) const {
        return blocks ? blocks[index / block_rows] * block_rows + index % block_rows : index;
    }
};

INLINE ScoredRows selectable(const SelectRowsArgs& a, int token) {
    const ScoredRows rows = ScoredRows::of(a, token);
    return a.of_blocks ? ScoredRows{nullptr, 1, ceil_div(rows.count, a.block_rows)} : rows;
}

// Of every `step`-th block from `first` on.
INLINE void score_blocks_of(const ScoreBlocksArgs& a, int token, int first, int step) {
    const int visible = visible_rows(a, a.places[token]), blocks = ceil_div(visible, a.block_rows);
    if (blocks <= a.top_blocks) return;
    const float* scores = a.scores + i64(token) * a.capacity;
    float* out = a.block_scores + i64(token) * ceil_div(a.capacity, a.block_rows);
    for (int block = first; block < blocks; block += step) {
        float best = block == blocks - 1 ? -NO_SCORE : NO_SCORE;
        const int end = lesser(visible, (block + 1) * a.block_rows);
        for (int row = block * a.block_rows; row < end; row++) best = max_f(best, scores[row]);
        out[block] = best;
    }
}

INLINE float head_weight(const ScoreRowsArgs& a, i64 index) {
    return a.weights ? a.weights[index] : 1.0f;
}

INLINE void pass_on_nan(const SelectRowsArgs& a, int token, float score) {
    if (is_nan(score)) a.queries[i64(token) * a.query_columns] = score;
}

// What one split of one token attends to, numbered through the window and then compressed rows.
struct LatentKeys {
    const AttendLatentArgs& a;
    Place place;
    History recent;
    const int* selected;
    int first;  // the position at which the window starts
    int in_window;
    int begin, end;

    INLINE_METHOD static LatentKeys of(const AttendLatentArgs& a, int token, int split) {
        const Place place = a.places[token];
        const int first = greater(place.position + 1 - a.window, 0);
        const int in_window = place.position - first + (a.sees_ahead ? greater(place.left, 1) : 1);
        const int visible = a.compressed ? visible_rows(a, place) : 0;
        const int count = in_window + (a.selected ? lesser(visible, a.top_k) : visible);
        const int each = ceil_div(count, a.splits);
        return {a,
                place,
                History::of(a.batch, a.ring, place, token, a.ring_size, a.head_dim),
                a.selected ? a.selected + i64(token) * a.top_k : nullptr,
                first,
                in_window,
                split * each,
                lesser(count, (split + 1) * each)};
    }

    // Among the compressed rows, if the key is one.
    INLINE_METHOD int index(int key) const {
        return selected && key >= in_window ? selected[key - in_window] : key - in_window;
    }

    // Finding it takes a load of its own, so GPU kernels ask for it a step before they read it.
    INLINE_METHOD const float* row(int key, int index) const {
        if (key < in_window) return recent.row(first + key);
        return shifted(a.compressed, compressed_row(a, place, index));
    }

    INLINE_METHOD const float* row(int key) const { return row(key, index(key)); }
};
