// The parts of RoPE and attention that the GPU and the CPU share.
#pragma once
#include "common/places.h"

// Where a position's row lies in its page, in halves from the start of a layer's keys or values.
template <class Cache>
INLINE u32 row_in_page(int head_dim, int kv_head, int position) {
    return (kv_head * PAGE_TOKENS + u32(position) % PAGE_TOKENS) * Cache::pitch(head_dim);
}

// The distance to the page that holds a position's keys and values, be it a ring's or the table's.
template <class Cache, bool EXTRAS, class Args>
INLINE i64 kv_page_at(const Args& a, const Place& place, int position) {
    if (!EXTRAS || !a.ring_pages) return page_at(a, place, position);
    const u32 page = u32(position) / PAGE_TOKENS % u32(a.ring_pages);
    const u32 page_bytes = a.kv_heads * PAGE_TOKENS * Cache::pitch(a.head_dim) * sizeof(Half);
    return (a.ring_in_state ? place.state : 0) + i64(page) * page_bytes;
}

// Of the row that is `age` before the last one to copy: every `step`-th 8 bytes, from `first` on.
INLINE void copy_ring_row(const CopyRingArgs& a, int age, int first, int step) {
    const Place place = a.places[0];
    const int position = place.position + (a.back ? real_tokens(a) : 0) - 1 - age;
    if (position < (a.back ? place.position : 0)) return;
    const int page = position / PAGE_TOKENS, row = position % PAGE_TOKENS, quads = a.pitch / 4;
    for (int quad = first; quad < a.kv_heads * quads; quad += step) {
        const auto offset = [&](int pages) {
            const i64 head = i64(page % pages) * a.kv_heads + quad / quads;
            return (head * PAGE_TOKENS + row) * a.pitch + 4 * (quad % quads);
        };
        const auto copy = [&](Half* ring, Half* long_ring) {
            u64* own = (u64*)(shifted(ring, place.state) + offset(a.ring_pages));
            u64* other = (u64*)(long_ring + offset(a.long_pages));
            *(a.back ? own : other) = *(a.back ? other : own);
        };
        copy(a.keys, a.long_keys);
        copy(a.values, a.long_values);
    }
}

// What rope_store does to one head of one token.
template <bool EXTRAS>
struct HeadJob {
    const float* x;
    const float* gain;       // null for no norm
    const float* rotations;  // null for values
    float* query;            // the destination is this,
    Half* cached;            // or else this
    const float* bias;       // null for none; see head_bias

    INLINE_METHOD float input(int i) const { return EXTRAS && bias ? x[i] + bias[i] : x[i]; }
};

template <bool EXTRAS>
INLINE HeadJob<EXTRAS> query_job(const RopeStoreArgs& a, int token, int head) {
    const float* rotations = a.rotations + i64(token) * (EXTRAS ? a.rope_dims : a.head_dim);
    float* query = a.queries + (i64(token) * a.heads + head) * a.head_dim;
    return {query, a.query_gain, rotations, query, nullptr, nullptr};
}

// Heads are counted through queries, then keys, then values.
template <class Cache, bool EXTRAS>
INLINE HeadJob<EXTRAS> head_job(const RopeStoreArgs& a, int token, int any_head) {
    if (any_head < a.heads) return query_job<EXTRAS>(a, token, any_head);
    const float* rotations = a.rotations + i64(token) * (EXTRAS ? a.rope_dims : a.head_dim);
    const bool is_key = any_head < a.heads + a.kv_heads;
    const int head = any_head - a.heads - (is_key ? 0 : a.kv_heads);
    const i64 from = (i64(token) * a.kv_heads + head) * a.head_dim;
    const Place place = a.places[token];
    Half* cache = is_key ? a.key_cache : a.value_cache;
    Half* page = shifted(cache, kv_page_at<Cache, EXTRAS>(a, place, place.position));
    Half* to = page + row_in_page<Cache>(a.head_dim, head, place.position);
    if (is_key) return {a.keys + from, a.key_gain, rotations, nullptr, to, nullptr};
    return {a.values + from, a.value_gain, nullptr, nullptr, to, nullptr};
}

INLINE const float* head_bias(const RopeStoreArgs& a, int any_head) {
    if (!a.query_bias) return nullptr;
    if (any_head < a.heads) return a.query_bias + any_head * a.head_dim;
    const int head = any_head - a.heads;
    return (head < a.kv_heads ? a.key_bias : a.value_bias) + head % a.kv_heads * a.head_dim;
}

struct RotatedPair {
    int i, j;
    float first, second;
};

// Where a pair lies in its head, and what multiplies it.
struct PairTurn {
    int i, j;
    float gain_i, gain_j, cosine, sine;

    // Past the rotated part of a head, neighbours pair up and stay as they are.
    template <bool EXTRAS>
    INLINE_METHOD static PairTurn of(const RopeStoreArgs& a, const HeadJob<EXTRAS>& job, int pair) {
        const int rope_dims = EXTRAS ? a.rope_dims : a.head_dim;
        const bool stays = EXTRAS && 2 * pair >= rope_dims, turns = job.rotations && !stays;
        const int i = a.adjacent || stays ? 2 * pair : pair;
        const int j = a.adjacent || stays ? i + 1 : i + rope_dims / 2;
        return {i,
                j,
                job.gain ? job.gain[i] : 1.0f,
                job.gain ? job.gain[j] : 1.0f,
                turns ? job.rotations[2 * pair] : 1.0f,
                turns ? job.rotations[2 * pair + 1] : 0.0f};
    }

    // `inverse_rms` is 1 for no norm.
    INLINE_METHOD RotatedPair apply(float first, float second, float inverse_rms) const {
        const float x = first * inverse_rms * gain_i, y = second * inverse_rms * gain_j;
        return {i, j, fma_f(x, cosine, -(y * sine)), fma_f(x, sine, y * cosine)};
    }
};

template <bool EXTRAS>
INLINE RotatedPair rotated_pair(const RopeStoreArgs& a, const HeadJob<EXTRAS>& job, int pair,
                                float inverse_rms) {
    const PairTurn turn = PairTurn::of(a, job, pair);
    return turn.apply(job.input(turn.i), job.input(turn.j), inverse_rms);
}

template <bool EXTRAS>
INLINE float rotated_value(const RopeStoreArgs& a, const HeadJob<EXTRAS>& job, int dimension,
                           float inverse_rms) {
    const int rope_dims = EXTRAS ? a.rope_dims : a.head_dim;
    const bool stays = EXTRAS && dimension >= rope_dims;
    const int pair = a.adjacent || stays ? dimension / 2 : dimension % (rope_dims / 2);
    const RotatedPair both = rotated_pair(a, job, pair, inverse_rms);
    return dimension == both.i ? both.first : both.second;
}

// An infinity in the cache would turn every later token into NaN.
INLINE Half cached_half(float value) { return float_to_half(clamped(value, HALF_MAX)); }

// Into the queries, or into a HalfCache.
template <bool EXTRAS>
INLINE void store_pair(const HeadJob<EXTRAS>& job, RotatedPair pair) {
    const auto [i, j, first, second] = pair;
    if (job.query) {
        job.query[i] = first;
        job.query[j] = second;
    } else {
        job.cached[i] = cached_half(first);
        job.cached[j] = cached_half(second);
    }
}

template <bool EXTRAS>
INLINE void store_pair(const RopeStoreArgs& a, const HeadJob<EXTRAS>& job, int pair,
                       float inverse_rms) {
    store_pair(job, rotated_pair(a, job, pair, inverse_rms));
}

// What mla_store does to one head of one token. The head after the last query is the key.
struct MlaHead {
    const float* plain;
    const float* turning;
    const float* rotations;
    float* query;  // the destination is this,
    Half* cached;  // or else this

    INLINE_METHOD static MlaHead of(const MlaStoreArgs& a, int token, int head) {
        const int width = a.rank + a.rope_dims;
        const float* rotations = a.rotations + i64(token) * a.rope_dims;
        if (head == a.heads) {
            const float* key = a.keys + i64(token) * width;
            const Place place = a.places[token];
            Half* page = shifted(a.cache, page_at(a, place, place.position));
            return {key, key + a.rank, rotations, nullptr,
                    page + row_in_page<HalfCache>(width, 0, place.position)};
        }
        const i64 index = i64(token) * a.heads + head;
        return {a.absorbed + index * a.rank, a.turning + index * a.rope_dims, rotations,
                a.queries + index * width, nullptr};
    }

    INLINE_METHOD void put(int dimension, float value) const {
        if (cached) {
            cached[dimension] = cached_half(value);
        } else {
            query[dimension] = value;
        }
    }

    // Every `step`-th value or pair, from `first` on.
    INLINE_METHOD void store(const MlaStoreArgs& a, float inverse_rms, int first, int step) const {
        for (int d = first; d < a.rank; d += step) {
            put(d, cached ? plain[d] * inverse_rms * a.gain[d] : plain[d]);
        }
        for (int d = 2 * first; d < a.rope_dims; d += 2 * step) {
            const float x = turning[d], y = turning[d + 1];
            const float cosine = rotations[d], sine = rotations[d + 1];
            put(a.rank + d, x * cosine - y * sine);
            put(a.rank + d + 1, x * sine + y * cosine);
        }
    }
};

INLINE int window_start(int position, int window) { return greater(position + 1 - window, 0); }

template <bool EXTRAS>
INLINE int oldest_key(const AttendArgs& a, int position) {
    return EXTRAS ? window_start(position, a.window) : 0;
}

// Numbers the keys of a token as if those that it has not selected were not there.
struct SelectedKeys {
    const int* blocks;
    int in_blocks;  // the keys before those of the unfinished block
    int skipped;

    template <bool EXTRAS>
    INLINE_METHOD static SelectedKeys of(const AttendArgs& a, int token) {
        if (!EXTRAS || !a.selected) return {nullptr, 0, 0};
        const int finished = (a.places[token].position + 1) / a.ratio;
        const int count = lesser(finished, a.top_blocks);
        return {a.selected + i64(token) * a.top_blocks, count * a.ratio,
                (finished - count) * a.ratio};
    }

    // The ratio is a power of two.
    INLINE_METHOD int position(const AttendArgs& a, int key) const {
        if (!skipped || key >= in_blocks) return key + skipped;
        return blocks[key >> count_bits(a.ratio - 1)] * a.ratio + (key & (a.ratio - 1));
    }

    template <class Cache>
    INLINE_METHOD const Half* row(const AttendArgs& a, const Half* cache, const Place& place,
                                  int kv_head, int key) const {
        const int at = position(a, key);
        const Half* page = shifted(cache, kv_page_at<Cache, WITH_EXTRAS>(a, place, at));
        return page + row_in_page<Cache>(a.head_dim, kv_head, at);
    }
};

struct KeyRange {
    int begin, end;
    int oldest;  // the keys before it are outside the window

    template <bool EXTRAS>
    INLINE_METHOD bool has(int key) const {
        return key < end && (!EXTRAS || key >= oldest);
    }
};

// How the keys from `oldest` to before `end` are divided. Each split begins on a multiple of
// `granule`, so that no run of so many keys crosses a page. Late splits may get none.
struct KeySplits {
    int oldest, end;
    int start, each;

    INLINE_METHOD static KeySplits of(int oldest, int end, int splits, int granule) {
        const int start = oldest / granule * granule;
        return {oldest, end, start, ceil_div(ceil_div(end - start, splits), granule) * granule};
    }

    INLINE_METHOD int with_keys() const { return ceil_div(end - start, each); }

    INLINE_METHOD KeyRange share(int split) const {
        return {start + split * each, lesser(end, start + (split + 1) * each), oldest};
    }
};

// One split's share of the keys that the positions from `first` to `last` see.
template <bool EXTRAS>
INLINE KeyRange split_keys(const AttendArgs& a, int first, int last, int split, int granule) {
    return KeySplits::of(oldest_key<EXTRAS>(a, first), last + 1, a.splits, granule).share(split);
}

template <bool EXTRAS = false>
INLINE KeyRange split_keys(const AttendArgs& a, int position, int split, int granule) {
    return split_keys<EXTRAS>(a, position, position, split, granule);
}

// The first split takes the sink.
INLINE float sink_score(const AttendArgs& a, int head, int split) {
    return a.sinks && split == 0 ? a.sinks[head] : NO_SCORE;
}

// What a sink adds to a softmax's mass. Too large a sink gives infinity, and so a result of zero.
INLINE float sink_mass(const AttendArgs& a, int head, float highest) {
    return a.sinks ? exp_f(a.sinks[head] - highest) : 0.0f;
}

// A split that saw no key has no mass. These two let a NaN through.
INLINE float inverse_mass(float mass) { return mass == 0.0f ? 0.0f : 1.0f / mass; }

INLINE float log_mass(float highest, float mass) {
    return mass == 0.0f ? NO_SCORE : highest + log_f(mass);
}

// For the merged pair of a head that begins at `dimension`.
INLINE void turn_back(const MergeSplitsArgs& a, int token, int dimension, float& x, float& y) {
    const int place = dimension - (a.head_dim - a.rope_dims);
    if (place < 0) return;
    const float* rotation = a.rotations + i64(token) * a.rope_dims + place;
    const float first = x * rotation[0] + y * rotation[1];
    y = y * rotation[0] - x * rotation[1];
    x = first;
}

// The queries of one KV head, numbered with the heads of a token together.
struct QueryGroup {
    int kv_head;
    int heads;

    INLINE_METHOD int token(int query) const { return query / heads; }

    INLINE_METHOD int head(int query) const { return kv_head * heads + query % heads; }

    INLINE_METHOD i64 index(const AttendArgs& a, int query) const {
        return i64(token(query)) * a.heads + kv_head * heads + query % heads;
    }

    INLINE_METHOD i64 start(const AttendArgs& a, int query) const {
        return index(a, query) * a.head_dim;
    }
};
