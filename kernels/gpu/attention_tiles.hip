// Attention on matrix cores, for many tokens. Keys pass through shared memory a block at a time
// under a running softmax, so no score is ever stored.
#pragma once

constexpr int ATTENTION_THREADS = 128;
constexpr int BLOCK_QUERIES = 64;
constexpr int PASS_QUERIES = 16 * ATTENTION_THREADS / Tile::LANES;  // a tile for each wave
constexpr int BLOCK_KEYS = 64;

INLINE Words<4> as_halves(const HalfCache::Packed& packed) { return packed; }

INLINE Words<4> as_halves(const ByteCache::Packed& packed) {
    Words<4> halves;
    UNROLL for (int i = 0; i < 4; i++) {
        const u32 codes = two_bytes_minus(packed.codes.at[i / 2] ^ 0x80808080u, i % 2, 128);
        halves.at[i] = fma_halves(codes, packed.scale * 0x10001u, 0);
    }
    return halves;
}

INLINE Words<4> query_octet(const AttendArgs& a, QueryGroup group, int query, int dimension) {
    Words<4> halves = {};
    if (dimension >= a.head_dim) return halves;
    const i64 start = group.start(a, query);
    const Words<8> loaded = load<8, 16>(a.queries + start + dimension);
    const auto scaled = [&](int i) {
        return clamped(a.scale * bits_float(loaded.at[i]), HALF_MAX);
    };
    UNROLL for (int i = 0; i < 4; i++)
        halves.at[i] = pack_halves(scaled(2 * i), scaled(2 * i + 1));
    return halves;
}

// A thread's octets of a block of keys or values, on their way to a panel. Keys outside the range
// and dimensions past the head repeat others, which weights or queries of zero then meet.
template <class Cache, int DIM, bool TRANSPOSES>
struct BlockCopy {
    static constexpr int OWN = BLOCK_KEYS * DIM / 8 / ATTENTION_THREADS;
    static constexpr bool IS_DIRECT = COPIES_ARE_ASYNC && !Cache::QUANTIZED;
    static constexpr bool HAS_REGISTERS = COPIES_ARE_ASYNC || DIM <= 64;  // to spare, unlike RDNA
    using Target = Panel<TRANSPOSES ? DIM : BLOCK_KEYS, TRANSPOSES ? BLOCK_KEYS : DIM>;
    typename Cache::Packed held[OWN];

    // To transpose, a thread takes the same octet of four keys in a row.
    INLINE_METHOD static int key(int i) {
        const u32 thread = thread_index();
        if (TRANSPOSES) return 4 * (thread % 8 + thread / 64 * 8) + i % 4;
        return thread / (DIM / 8) + BLOCK_KEYS / OWN * i;
    }

    INLINE_METHOD static int dimension(int i) {
        const u32 thread = thread_index();
        return TRANSPOSES ? 8 * (thread / 8 % 8) + i / 4 * 64 : 8 * (thread % (DIM / 8));
    }

    INLINE_METHOD void take(Target& panel, int i, const Half* octet, int head_dim, int column) {
        if constexpr (IS_DIRECT) {
            OctetCopy{}.begin(panel.at(key(i), dimension(i)), octet);
        } else {
            held[i] = Cache::fetch(octet, head_dim, column);
        }
    }

    // `rows` are the keys that may be read, counted from `start`. In a whole block, a thread's
    // octets lie at constant distances from its first, and need no addresses of their own.
    INLINE_METHOD void begin(Target& panel, const Half* start, KeyRange rows, int head_dim) {
        if (HAS_REGISTERS && head_dim == DIM && rows.oldest <= 0 && rows.end >= BLOCK_KEYS) {
            const int pitch = Cache::pitch(DIM);
            const Half* first = start + u32(key(0) * pitch + Cache::octet_start(dimension(0)));
            UNROLL for (int i = 0; i < OWN; i++) {
                const int columns = Cache::octet_start(dimension(i) - dimension(0));
                take(panel, i, first + ((key(i) - key(0)) * pitch + columns), DIM, dimension(i));
            }
            keep_order();  // or the two branches would share their last loads
        } else {
            UNROLL for (int i = 0; i < OWN; i++) {
                const int row = lesser(greater(key(i), rows.oldest), rows.end - 1);
                const int column = lesser(dimension(i), head_dim - 8);
                const u32 offset = row * Cache::pitch(head_dim) + Cache::octet_start(column);
                take(panel, i, start + offset, head_dim, column);
            }
        }
        if constexpr (IS_DIRECT) end_copy_batch();
    }

    INLINE_METHOD void store_transposed(Target& panel, int first) const {
        Words<4> rows[4];
        UNROLL for (int i = 0; i < 4; i++)
            rows[i] = as_halves(held[first + i]);
        UNROLL for (int d = 0; d < 8; d++) {
            const auto half = [&](int i) { return u64(Half(rows[i].at[d / 2] >> 16 * (d % 2))); };
            *reinterpret_cast<u64*>(panel.at(dimension(first) + d, key(0))) =
                half(0) | half(1) << 16 | half(2) << 32 | half(3) << 48;
        }
    }

    INLINE_METHOD void put(Target& panel) const {
        if constexpr (IS_DIRECT) {
            await_copies<0>();
        } else if constexpr (TRANSPOSES) {
            UNROLL for (int first = 0; first < OWN; first += 4)
                store_transposed(panel, first);
        } else {
            UNROLL for (int i = 0; i < OWN; i++)
                store(panel.at(key(i), dimension(i)), as_halves(held[i]));
        }
    }

    // The whole block may then read the panel.
    INLINE_METHOD void finish(Target& panel) const {
        put(panel);
        panel_barrier();
    }
};

// Takes away the scores for which `hidden(key, lane row)`.
template <int KEY_TILES, class Test>
INLINE void hide_keys(Tile (&scores)[KEY_TILES], int first_key, Test hidden) {
    UNROLL for (int tile = 0; tile < KEY_TILES; tile++) {
        UNROLL for (int i = 0; i < Tile::ELEMENTS; i++) {
            const int key = first_key + 16 * tile + Tile::column(i);
            if (hidden(key, Tile::lane_row_of(i))) scores[tile].at[i] = NO_SCORE;
        }
    }
}

// Joins the values of the lanes that share a row of a tile.
template <class Op>
INLINE void across_row(float (&values)[Tile::LANE_ROWS]) {
    UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++)
        values[r] = reduce_bits<Op, Tile::FIRST_ROW_MASK, Tile::LAST_ROW_MASK>(values[r]);
}

// The softmax so far, for each of a lane's queries.
template <int DIM>
struct RunningSoftmax {
    Tile sums[DIM / 16];
    float highest[Tile::LANE_ROWS];
    float mass[Tile::LANE_ROWS];  // of this lane's columns only

    // Turns a block's scores into weights, and fades what came before to the same base.
    template <int KEY_TILES>
    INLINE_METHOD void weigh(Tile (&scores)[KEY_TILES]) {
        float best[Tile::LANE_ROWS];
        UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++)
            best[r] = highest[r];
        UNROLL for (int i = 0; i < Tile::ELEMENTS; i++) {
            const int r = Tile::lane_row_of(i);
            UNROLL for (int tile = 0; tile < KEY_TILES; tile++)
                best[r] = max_f(best[r], scores[tile].at[i]);
        }
        across_row<Max>(best);

        float fade[Tile::LANE_ROWS];
        UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++) {
            fade[r] = exp_f(highest[r] - best[r]);
            highest[r] = best[r];
            mass[r] *= fade[r];
        }
        UNROLL for (int i = 0; i < Tile::ELEMENTS; i++) {
            const int r = Tile::lane_row_of(i);
            UNROLL for (int tile = 0; tile < KEY_TILES; tile++) {
                scores[tile].at[i] = exp_f(scores[tile].at[i] - highest[r]);
                mass[r] += scores[tile].at[i];
            }
            UNROLL for (int tile = 0; tile < DIM / 16; tile++)
                sums[tile].at[i] *= fade[r];
        }
    }
};

// A wave's tile of queries, by way of PASS_QUERIES rows of shared memory.
template <int DIM>
INLINE void load_queries(Operand (&query)[DIM / 16], Half* shared, const AttendArgs& a,
                         QueryGroup group, int first_query, int last_query) {
    constexpr int PITCH = DIM + 8, ROWS_AT_ONCE = ATTENTION_THREADS / (DIM / 8);
    const int first_row = thread_index() / (DIM / 8), dimension = 8 * (thread_index() % (DIM / 8));
    UNROLL for (int step = 0; step < PASS_QUERIES; step += ROWS_AT_ONCE) {
        const int row = first_row + step, index = lesser(first_query + row, last_query);
        store(shared + row * PITCH + dimension, query_octet(a, group, index, dimension));
    }
    barrier();
    UNROLL for (int k = 0; k < DIM / 16; k++)
        query[k] = Operand::load(shared + 16 * wave_index() * PITCH + 16 * k, PITCH);
    barrier();
}

// Attends for up to PASS_QUERIES of the group's queries. Values arrive while keys are scored, and
// the next keys while values are added.
template <class Cache, int DIM, bool EXTRAS>
INLINE void attend_pass(const AttendTilesArgs& a, QueryGroup group, int first_query, int queries) {
    using KeyCopy = BlockCopy<Cache, DIM, false>;
    using ValueCopy = BlockCopy<Cache, DIM, !Operand::TRANSPOSES_QUICKLY>;
    // Bytes pass through registers. If both fit there, keys and values are loaded a block ahead.
    constexpr bool HOLDS_BOTH = Cache::QUANTIZED && KeyCopy::HAS_REGISTERS;
    union Memory {
        Half queries[PASS_QUERIES * (DIM + 8)];
        struct {
            typename KeyCopy::Target keys;
            typename ValueCopy::Target values;
        } block;
    };
    SHARED_PANELS Memory shared;
    auto& [keys, values] = shared.block;
    const int last_query = lesser(first_query + PASS_QUERIES, queries) - 1;
    const Place place = a.places[0];
    const int position = place.position;
    const int seen_by_all = position + group.token(first_query) + 1;
    const int seen_by_any = position + group.token(last_query) + 1;

    Operand query[DIM / 16];
    load_queries<DIM>(query, shared.queries, a, group, first_query, last_query);

    RunningSoftmax<DIM> softmax = {};
    int own_query[Tile::LANE_ROWS], own_position[Tile::LANE_ROWS];
    UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++) {
        softmax.highest[r] = NO_SCORE;
        own_query[r] = first_query + 16 * wave_index() + Tile::row(r);
        own_position[r] = position + group.token(own_query[r]);
    }

    const int oldest = oldest_key<EXTRAS>(a, seen_by_all - 1);
    const int first_block = oldest / BLOCK_KEYS * BLOCK_KEYS;  // so that none crosses a page
    const auto begin = [&](auto& copy, auto& panel, const Half* cache, i64 page, int first) {
        const Half* start =
            shifted(cache, page) + row_in_page<Cache>(a.head_dim, group.kv_head, first);
        copy.begin(panel, start, {0, seen_by_any - first, EXTRAS ? oldest - first : 0}, a.head_dim);
    };
    const int last_block = (seen_by_any - 1) / BLOCK_KEYS * BLOCK_KEYS;
    i64 next_page = kv_page_at<Cache, EXTRAS>(a, place, first_block);
    KeyCopy key_copy;
    ValueCopy value_copy;
    begin(key_copy, keys, a.key_cache, next_page, first_block);
    if constexpr (HOLDS_BOTH) begin(value_copy, values, a.value_cache, next_page, first_block);
    for (int first_key = first_block; first_key < seen_by_any; first_key += BLOCK_KEYS) {
        const i64 page = next_page;
        const int next_key = lesser(first_key + BLOCK_KEYS, last_block);
        next_page = kv_page_at<Cache, EXTRAS>(a, place, next_key);
        if constexpr (HOLDS_BOTH) {
            barrier();  // the last values may still be in use
            value_copy.put(values);
            key_copy.finish(keys);
            begin(key_copy, keys, a.key_cache, next_page, next_key);
            begin(value_copy, values, a.value_cache, next_page, next_key);
        } else {
            key_copy.finish(keys);
            begin(value_copy, values, a.value_cache, page, first_key);
        }

        Tile scores[BLOCK_KEYS / 16] = {};
        keys.multiply(scores, query);
        if (first_key + BLOCK_KEYS > seen_by_all) {
            UNROLL for (int tile = 0; tile < BLOCK_KEYS / 16; tile++) {
                UNROLL for (int i = 0; i < Tile::ELEMENTS; i++) {
                    const int key = first_key + 16 * tile + Tile::column(i);
                    if (key > own_position[Tile::lane_row_of(i)]) scores[tile].at[i] = NO_SCORE;
                }
            }
        }
        if (EXTRAS && first_key < oldest_key<EXTRAS>(a, seen_by_any - 1)) {
            // A query may see none of a block. Its first real score fades those weights to zero.
            hide_keys(scores, first_key,
                      [&](int key, int r) { return key < oldest_key<EXTRAS>(a, own_position[r]); });
        }
        if constexpr (!HOLDS_BOTH) {
            value_copy.finish(values);
            begin(key_copy, keys, a.key_cache, next_page, next_key);
        }
        softmax.weigh(scores);
        Operand weights[BLOCK_KEYS / 16];
        UNROLL for (int tile = 0; tile < BLOCK_KEYS / 16; tile++)
            weights[tile] = scores[tile].operand();
        if constexpr (Operand::TRANSPOSES_QUICKLY) {
            values.multiply_transposed(softmax.sums, weights);
        } else {
            values.multiply(softmax.sums, weights);
        }
    }
    await_copies<0>();
    UNROLL for (const Operand& part : query)
        outlive_loop(part);

    int columns[Tile::ELEMENTS];
    UNROLL for (int i = 0; i < Tile::ELEMENTS; i++)
        columns[i] = Tile::column(i);
    UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++) {
        float mass = reduce_bits<Sum, Tile::FIRST_ROW_MASK, Tile::LAST_ROW_MASK>(softmax.mass[r]);
        if (EXTRAS) mass += sink_mass(a, group.head(own_query[r]), softmax.highest[r]);
        const float inverse = 1.0f / mass;
        if (own_query[r] > last_query) continue;
        float* out = a.out + group.start(a, own_query[r]);
        UNROLL for (int k = 0; k < DIM / 16; k++) {
            UNROLL for (int i = 0; i < Tile::ELEMENTS; i++) {
                const int dimension = 16 * k + columns[i];
                if (Tile::lane_row_of(i) != r || dimension >= a.head_dim) continue;
                out[dimension] = softmax.sums[k].at[i] * inverse;
            }
        }
    }
}

// Grid: KV heads x blocks of queries. Heads narrower than DIM are padded with zeros.
template <class Cache, int DIM, bool EXTRAS = false>
INLINE void attend_tiles(const AttendTilesArgs& a) {
    const QueryGroup group = {block_x(), a.heads / a.kv_heads};
    const int queries = real_tokens(a) * group.heads;
    // Late queries have the most keys, so they start first.
    const int first_query = (ceil_div(queries, BLOCK_QUERIES) - 1 - block_y()) * BLOCK_QUERIES;
    if (first_query < 0) return;
    // Waves of 32 lanes take the block in one pass, and waves of 64 in two.
    for (int done = 0; done < BLOCK_QUERIES; done += PASS_QUERIES) {
        if (done > 0) {
            if (first_query + done >= queries) return;
            barrier();  // the last pass's keys may still be in use
        }
        attend_pass<Cache, DIM, EXTRAS>(a, group, first_query + done, queries);
    }
}
