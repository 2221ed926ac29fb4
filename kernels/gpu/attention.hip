// RoPE and the KV cache, and attention without matrix cores.
#pragma once

INLINE float inverse_rms(const RopeStoreArgs& a, float squares) {
    return reciprocal(sqrt_f(fma_f(squares, reciprocal(a.head_dim), a.epsilon)));
}

// A lane's pairs of a head that its warp holds. All are read before any is used.
template <int PAIRS>
struct HeadPairs {
    PairTurn turns[PAIRS];
    float firsts[PAIRS], seconds[PAIRS];

    INLINE_METHOD static bool has(const RopeStoreArgs& a, int n) {
        return 2 * (WARP * n + u32(thread_index()) % WARP) < a.head_dim;
    }

    template <bool EXTRAS>
    INLINE_METHOD void read_turns(const RopeStoreArgs& a, const HeadJob<EXTRAS>& job) {
        UNROLL for (int n = 0; n < PAIRS; n++)
            turns[n] = PairTurn::of(a, job, has(a, n) ? WARP * n + lane_index() : 0);
    }

    template <bool EXTRAS>
    INLINE_METHOD void read_values(const HeadJob<EXTRAS>& job) {
        UNROLL for (int n = 0; n < PAIRS; n++) {
            firsts[n] = job.input(turns[n].i);
            seconds[n] = job.input(turns[n].j);
        }
    }

    // Their sum, over the whole head.
    INLINE_METHOD float squares(const RopeStoreArgs& a) const {
        float sum = 0.0f;
        UNROLL for (int n = 0; n < PAIRS; n++) {
            const float more = fma_f(firsts[n], firsts[n], fma_f(seconds[n], seconds[n], sum));
            sum = has(a, n) ? more : sum;
        }
        return reduce_lanes<Sum>(sum);
    }

    // Gives `use` each RotatedPair. `inverse` is the inverse RMS, or 1 for no norm.
    template <class Use>
    INLINE_METHOD void rotate(const RopeStoreArgs& a, float inverse, Use use) const {
        UNROLL for (int n = 0; n < PAIRS; n++) {
            if (has(a, n)) use(turns[n].apply(firsts[n], seconds[n], inverse));
        }
    }
};

// A block of 32 values shares a scale, so here each lane has the dimensions of its own number.
template <bool EXTRAS>
INLINE void store_bytes(const RopeStoreArgs& a, const HeadJob<EXTRAS>& job, float inverse_rms) {
    static_assert(ByteCache::BLOCK_VALUES == WARP);
    for (int first = 0; first < a.head_dim; first += WARP) {
        const int d = first + lane_index();
        const float value = d < a.head_dim ? rotated_value(a, job, d, inverse_rms) : 0.0f;
        const u32 largest = reduce_lanes<Max>(ByteCache::magnitude(value));
        if (d < a.head_dim) ByteCache::store(job.cached, a.head_dim, d, value, largest);
    }
}

template <class Cache, int DIM, bool EXTRAS>
INLINE void store_head(const RopeStoreArgs& a, const HeadJob<EXTRAS>& job) {
    HeadPairs<DIM / 2 / WARP> head;
    head.read_turns(a, job);
    head.read_values(job);
    const float inverse = job.gain ? inverse_rms(a, head.squares(a)) : 1.0f;
    if (Cache::QUANTIZED && job.cached) {
        store_bytes(a, job, inverse);
    } else {
        head.rotate(a, inverse, [&](RotatedPair pair) { store_pair(job, pair); });
    }
}

// Grid: tokens x groups of WARPS heads, counting those of queries, then keys, then values.
template <class Cache, bool EXTRAS = false>
INLINE void rope_store(const RopeStoreArgs& a) {
    const int token = block_x();
    const int any_head = block_y() * WARPS + warp_index();
    if (any_head >= a.heads + 2 * a.kv_heads) return;
    if (any_head >= a.heads && a.places[token].left <= 0) return;
    auto job = head_job<Cache, EXTRAS>(a, token, any_head);
    if constexpr (EXTRAS) job.bias = head_bias(a, any_head);
    if (a.head_dim <= 128) return store_head<Cache, 128>(a, job);
    if (a.head_dim <= 256) return store_head<Cache, 256>(a, job);
    store_head<Cache, MAX_HEAD_DIM>(a, job);
}

// Grid: rows.
INLINE void copy_ring(const CopyRingArgs& a) {
    copy_ring_row(a, block_x(), thread_index(), THREADS);
}

// One head's softmax so far, over a lane's keys, with some dimensions of their weighted values.
template <int VALUES>
struct LaneSoftmax {
    float highest = NO_SCORE;
    float mass = 0.0f;
    float sums[VALUES] = {};

    INLINE_METHOD void rebase(float new_highest) {
        const float fade = exp_f(highest - new_highest);
        highest = new_highest;
        mass *= fade;
        UNROLL for (int i = 0; i < VALUES; i++)
            sums[i] *= fade;
    }

    // With the warp's other lanes that hold the same dimensions.
    template <int KEY_LANES>
    INLINE_METHOD void join_lanes() {
        rebase(reduce_bits<Max, KEY_LANES, WARP / 2>(highest));
        mass = reduce_bits<Sum, KEY_LANES, WARP / 2>(mass);
        UNROLL for (int i = 0; i < VALUES; i++)
            sums[i] = reduce_bits<Sum, KEY_LANES, WARP / 2>(sums[i]);
    }
};

// A block's attention for a few heads that share their keys, so that each key is loaded once.
// Every KEY_LANES lanes take their own keys, an octet of dimensions a lane, or two of the widest.
template <class Cache, int DIM, bool EXTRAS>
struct SharedKeys {
    static constexpr int OCTETS = DIM > 8 * WARP ? 2 : 1;
    static constexpr int VALUES = 8 * OCTETS;
    static constexpr int HEADS = ATTEND_HEADS / OCTETS;
    static constexpr int KEY_LANES = DIM / VALUES;
    static constexpr int WARP_KEYS = WARP / KEY_LANES;
    static constexpr int AHEAD = 2 / OCTETS;  // keys that a lane loads before it waits; more spill
    using Softmax = LaneSoftmax<VALUES>;

    // A lane's share of a key or a value.
    struct Share {
        typename Cache::Packed octets[OCTETS];

        INLINE_METHOD float operator[](int i) const { return Cache::decode(octets[i / 8], i % 8); }
    };

    const AttendArgs& a;
    int token, split, kv_head;
    int first_head, heads;
    SelectedKeys selected;

    // Of one of this lane's values.
    INLINE_METHOD static int dimension(int i) {
        return 8 * (lane_index() % KEY_LANES + i / 8 * KEY_LANES) + i % 8;
    }

    INLINE_METHOD i64 query_index(int h) const { return i64(token) * a.heads + first_head + h; }

    INLINE_METHOD void load_queries(float (&queries)[HEADS][VALUES]) const {
        UNROLL for (int h = 0; h < HEADS; h++) {
            UNROLL for (int first = 0; first < VALUES; first += 8) {
                Words<8> loaded = {};
                if (h < heads && dimension(first) < a.head_dim) {
                    loaded =
                        load<8, 16>(a.queries + query_index(h) * a.head_dim + dimension(first));
                }
                UNROLL for (int i = 0; i < 8; i++)
                    queries[h][first + i] = a.scale * bits_float(loaded.at[i]);
            }
        }
    }

    // Selected keys lie in any page, and not in the one that is given.
    INLINE_METHOD Share fetch(const Half* cache, i64 page, int key, KeyRange range) const {
        Share share = {};
        if (!range.has<EXTRAS>(key)) return share;
        const Half* row = shifted(cache, page) + row_in_page<Cache>(a.head_dim, kv_head, key);
        if (EXTRAS && selected.skipped) {
            row = selected.row<Cache>(a, cache, a.places[token], kv_head, key);
        }
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            const int d = dimension(8 * octet);
            if (d >= a.head_dim) continue;
            share.octets[octet] = Cache::fetch(row + Cache::octet_start(d), a.head_dim, d);
        }
        return share;
    }

    // Takes in AHEAD keys of one page, WARP_KEYS apart.
    INLINE_METHOD void add_keys(const float (&queries)[HEADS][VALUES], Softmax (&softmax)[HEADS],
                                i64 page, int first, KeyRange range) const {
        Share keys[AHEAD], values[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) {
            keys[j] = fetch(a.key_cache, page, first + j * WARP_KEYS, range);
            values[j] = fetch(a.value_cache, page, first + j * WARP_KEYS, range);
        }
        float scores[HEADS][AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) {
            UNROLL for (int h = 0; h < HEADS; h++) {
                float partial = 0.0f;
                UNROLL for (int i = 0; i < VALUES; i++)
                    partial += queries[h][i] * keys[j][i];
                const float score = reduce_lanes<Sum, KEY_LANES>(partial);
                scores[h][j] = range.has<EXTRAS>(first + j * WARP_KEYS) ? score : NO_SCORE;
            }
        }
        UNROLL for (int h = 0; h < HEADS; h++) {
            float highest = softmax[h].highest;
            UNROLL for (int j = 0; j < AHEAD; j++)
                highest = max_f(highest, scores[h][j]);
            softmax[h].rebase(highest);
        }
        UNROLL for (int j = 0; j < AHEAD; j++) {
            if (!range.has<EXTRAS>(first + j * WARP_KEYS)) continue;
            UNROLL for (int h = 0; h < HEADS; h++) {
                const float weight = exp_f(scores[h][j] - softmax[h].highest);
                softmax[h].mass += weight;
                UNROLL for (int i = 0; i < VALUES; i++)
                    softmax[h].sums[i] += weight * values[j][i];
            }
        }
    }

    // Joins the warps' results, and the sink.
    INLINE_METHOD void write(Softmax (&softmax)[HEADS]) const {
        SHARED float highests[HEADS][WARPS], masses[HEADS][WARPS], sums[HEADS][WARPS][DIM];
        UNROLL for (int h = 0; h < HEADS; h++) {
            softmax[h].template join_lanes<KEY_LANES>();
            if (lane_index() >= KEY_LANES) continue;
            UNROLL for (int i = 0; i < VALUES; i++)
                sums[h][warp_index()][dimension(i)] = softmax[h].sums[i];
            if (lane_index() > 0) continue;
            highests[h][warp_index()] = softmax[h].highest;
            masses[h][warp_index()] = softmax[h].mass;
        }
        barrier();
        for (int index = thread_index(); index < heads * DIM; index += THREADS) {
            const int h = index / DIM, d = index % DIM;
            const float sink = EXTRAS ? sink_score(a, first_head + h, split) : NO_SCORE;
            float highest = sink;
            UNROLL for (int warp = 0; warp < WARPS; warp++)
                highest = max_f(highest, highests[h][warp]);
            float mass = sink != NO_SCORE ? exp_f(sink - highest) : 0.0f, sum = 0.0f;
            UNROLL for (int warp = 0; warp < WARPS; warp++) {
                const float fade = exp_f(highests[h][warp] - highest);
                mass += fade * masses[h][warp];
                sum += fade * sums[h][warp][d];
            }
            const i64 part = query_index(h) * a.splits + split;
            if (d < a.head_dim) a.out[part * a.head_dim + d] = sum * inverse_mass(mass);
            if (d == 0 && a.masses) a.masses[part] = log_mass(highest, mass);
        }
    }

    INLINE_METHOD void run() const {
        constexpr int STEP = AHEAD * WARP_KEYS;
        const Place place = a.places[token];
        if (place.left <= 0) return;
        const KeyRange keys = split_keys<EXTRAS>(a, place.position - selected.skipped, split, STEP);
        const int first = keys.begin + warp_index() * STEP;
        const auto page_of = [&](int key) {
            return kv_page_at<Cache, EXTRAS>(a, place, lesser(key, place.position));
        };
        i64 next_page = page_of(first);
        float queries[HEADS][VALUES];
        load_queries(queries);
        Softmax softmax[HEADS];
        for (int at = first; at < keys.end; at += WARPS * STEP) {
            const i64 page = next_page;
            next_page = page_of(at + WARPS * STEP);
            add_keys(queries, softmax, page, at + lane_index() / KEY_LANES, keys);
        }
        write(softmax);
    }
};

// Grid: tokens x (split, KV head, a few of its heads).
template <class Cache, int DIM, bool EXTRAS = false>
INLINE void attend(const AttendArgs& a) {
    using Block = SharedKeys<Cache, DIM, EXTRAS>;
    const int sharing = a.heads / a.kv_heads;
    const int groups = ceil_div(sharing, Block::HEADS);
    const int kv_head = block_y() / groups % a.kv_heads;
    const int split = block_y() / groups / a.kv_heads;
    const int first = block_y() % groups * Block::HEADS;
    const int first_head = kv_head * sharing + first;
    const int heads = lesser(Block::HEADS, sharing - first);
    const SelectedKeys selected = SelectedKeys::of<EXTRAS>(a, block_x());
    Block{a, block_x(), split, kv_head, first_head, heads, selected}.run();
}

INLINE bool waits_late(const MergeSplitsArgs&) { return true; }

// How many of a token's splits were written. Those of other kernels may have a mass of NO_SCORE.
INLINE int written_splits(const MergeSplitsArgs& a, int token) {
    if (!a.places) return a.splits;
    const int position = a.places[token].position, oldest = window_start(position, a.window);
    return KeySplits::of(oldest, position + 1, a.splits, STEP_KEYS).with_keys();
}

// Parts of a quad that are joined under one softmax.
struct MergedQuad {
    float highest, mass;
    Quad sum;

    INLINE_METHOD static MergedQuad none() { return {NO_SCORE, 0.0f, {}}; }

    // Parts with a score of NO_SCORE must be finite.
    template <int N>
    INLINE_METHOD void add(const MergedQuad (&parts)[N]) {
        float best = highest;
        UNROLL for (const MergedQuad& part : parts)
            best = max_f(best, part.highest);
        const float fade = exp_f(highest - best);
        highest = best;
        mass *= fade;
        UNROLL for (float& value : sum.at)
            value *= fade;
        UNROLL for (const MergedQuad& part : parts) {
            const float weight = exp_f(part.highest - best);
            mass = fma_f(part.mass, weight, mass);
            UNROLL for (int i = 0; i < 4; i++)
                sum.at[i] = fma_f(part.sum.at[i], weight, sum.at[i]);
        }
    }

    // Takes in up to N splits, WARPS apart, of the next `left`. All are loaded before any is used.
    template <int N>
    INLINE_METHOD void add_splits(const float* masses, const float* quads, int pitch, int left) {
        MergedQuad parts[N];
        UNROLL for (int i = 0; i < N; i++) {
            parts[i] = none();
            if (i * WARPS < left) parts[i] = {masses[i * WARPS], 1, Quad::load_fresh(quads)};
            quads += WARPS * pitch;
        }
        add(parts);
    }
};

// Grid: tokens x groups of 32 quads, a quad to a lane. Warps take turns at the splits, and each
// loads up to AT_ONCE of them before it waits.
template <int AT_ONCE = FEW_SPLITS>
INLINE void merge_splits(const MergeSplitsArgs& a) {
    SHARED MergedQuad of_warps[WARPS][WARP];
    const int splits = settled(written_splits(a, block_x()));
    const int columns = a.heads * a.head_dim;
    const int column = 4 * (block_y() * WARP + lane_index());
    const bool inside = column < columns;
    const int head = inside ? column / a.head_dim : 0;
    const int dimension = settled(column % a.head_dim), width = settled(columns / a.groups);
    const int group = settled(block_x() * a.groups + column / width);
    const int in_group = settled(column % width);
    const i64 first_part = (i64(block_x()) * a.heads + head) * a.splits + warp_index();
    const float* masses = a.masses + first_part;
    const float* quads = a.parts + first_part * a.head_dim + dimension;

    await_previous_kernel();
    MergedQuad own = MergedQuad::none();
    if (AT_ONCE > FEW_SPLITS && splits <= FEW_SPLITS * WARPS) {
        own.add_splits<FEW_SPLITS>(masses, quads, a.head_dim, splits - warp_index());
    } else {
        constexpr int ROUND = AT_ONCE * WARPS;
        _Pragma("unroll 1") for (int left = splits - warp_index(); left > 0; left -= ROUND) {
            own.add_splits<AT_ONCE>(masses, quads, a.head_dim, left);
            masses += ROUND;
            quads += ROUND * a.head_dim;
        }
    }
    of_warps[warp_index()][lane_index()] = own;
    barrier();
    if (warp_index() != 0) return;

    MergedQuad others[WARPS - 1];
    UNROLL for (int warp = 1; warp < WARPS; warp++)
        others[warp - 1] = of_warps[warp][lane_index()];
    own.add(others);
    Quad sum = own.sum;
    const float inverse = reciprocal(own.mass);
    UNROLL for (int i = 0; i < 4; i++)
        sum.at[i] *= inverse;
    UNROLL for (int i = 0; i < 4; i += 2)
        turn_back(a, block_x(), dimension + i, sum.at[i], sum.at[i + 1]);
    if (inside) sum.store_to(a.out + i64(block_x()) * columns + column);
    if (!a.quantized) return;
    quantize_quad(sum, Q8Row::at(a.quantized, width, group), in_group, inside);
}

INLINE void prefetch_weights(const RopeStoreArgs& a) {
    if (block_x() > 0 || block_y() > 0 || !a.query_gain) return;
    prefetch(a.query_gain, a.head_dim * sizeof(float));
    if (a.key_gain) prefetch(a.key_gain, a.head_dim * sizeof(float));
}
