// What attend_step brings to shared memory: the cache's rows, the queries, and the *fresh* keys and
// values, which are those of the step itself.
#pragma once

constexpr int ATTENTION_WARPS = ATTENTION_THREADS / WARP;

enum Side { KEY_SIDE, VALUE_SIDE };

// A thread's octets of STEP_KEYS rows of the cache, on their way to where StepProducts reads them.
template <class Cache, int DIM, bool EXTRAS>
struct StepCopy {
    static constexpr int PITCH = StepProducts<Cache, DIM>::PITCH;
    static constexpr int ROW_HALVES = Cache::QUANTIZED ? PITCH : DIM;  // in the cache, at most
    static constexpr int OCTETS = STEP_KEYS * ROW_HALVES / 8;
    static constexpr int OWN = (OCTETS + ATTENTION_THREADS - 1) / ATTENTION_THREADS;
    static constexpr int STEP = 8 * ATTENTION_THREADS;  // between a thread's octets in the cache
    Words<4> held[OWN];

    INLINE_METHOD static u32 first() { return 8 * (u32(thread_index()) % ATTENTION_THREADS); }

    INLINE_METHOD static bool has(int i) { return first() + i * STEP < 8 * OCTETS; }

    // Halves are padded row by row. Bytes are copied as one run, whatever the rows in it.
    INLINE_METHOD static Half* place(Half* shared, int i) {
        if (Cache::QUANTIZED) return shared + first() + i * STEP;
        return shared + (first() / DIM * PITCH + first() % DIM) + i * (STEP / DIM * PITCH);
    }

    INLINE_METHOD void take(Half* shared, int i, const Half* source) {
        if constexpr (COPIES_ARE_ASYNC) {
            OctetCopy{}.begin(place(shared, i), source);
        } else {
            held[i] = load_changing(source);
        }
    }

    INLINE_METHOD void take_part(Half* shared, int i, const Half* start, KeyRange rows,
                                 int head_dim) {
        if constexpr (Cache::QUANTIZED) {
            const u32 last = STEP_KEYS * Cache::pitch(head_dim) - 8;
            if (has(i)) take(shared, i, start + lesser(first() + i * STEP, last));
            return;
        }
        const int row = first() / DIM + i * (STEP / DIM), dimension = first() % DIM;
        if (rows.has<EXTRAS>(row) && dimension < head_dim) {
            take(shared, i, start + u32(row * head_dim + dimension));
        } else if constexpr (COPIES_ARE_ASYNC) {
            store(place(shared, i), {});
        } else {
            held[i] = {};
        }
    }

    // `rows` are those that count, from `start` on.
    INLINE_METHOD void begin(Half* shared, const Half* start, KeyRange rows, int head_dim) {
        const bool all_count = rows.has<EXTRAS>(0) && rows.has<EXTRAS>(STEP_KEYS - 1);
        if (head_dim == DIM && (Cache::QUANTIZED || all_count)) {
            const Half* own = start + first();
            UNROLL for (int i = 0; i < OWN; i++) {
                if (has(i)) take(shared, i, own + i * STEP);
            }
        } else if constexpr (COPIES_ARE_ASYNC) {
            _Pragma("unroll 1") for (int i = 0; i < OWN; i++)
                take_part(shared, i, start, rows, head_dim);
        } else {
            UNROLL for (int i = 0; i < OWN; i++)
                take_part(shared, i, start, rows, head_dim);
        }
    }

    // The whole block may then read the rows. LATER batches of copies go on.
    template <int LATER>
    INLINE_METHOD void finish(Half* shared) const {
        await_copies<LATER>();
        UNROLL for (int i = 0; i < OWN * !COPIES_ARE_ASYNC; i++) {
            if (has(i)) store(place(shared, i), held[i]);
        }
        barrier();
    }
};

// The heads of one token that a block attends for.
struct StepHeads {
    int token, kv_head;
    int first, count;

    // Those past the last repeat it.
    INLINE_METHOD int at(int index) const { return first + lesser(index, count - 1); }
};

// The warps take turns at the queries.
template <class Cache, int DIM>
struct StepQueries {
    using Products = StepProducts<Cache, DIM>;
    static constexpr int PITCH = QUERY_PITCH<DIM>;
    static constexpr int OWN = STEP_HEADS / ATTENTION_WARPS;
    Half halves[2 * STEP_HEADS * PITCH];

    INLINE_METHOD static int own_head(int i) { return ATTENTION_WARPS * i + warp_index(); }

    INLINE_METHOD void put(int head, int dimension, float value, float scale) {
        const float scaled = clamped(scale * value, HALF_MAX);
        Half* high = halves + head * PITCH + Products::query_place(dimension);
        high[0] = float_to_half(scaled);
        high[STEP_HEADS * PITCH] = float_to_half(lost_in_half(scaled));
    }

    INLINE_METHOD void stage(const AttendArgs& a, StepHeads heads) {
        float values[OWN][DIM / WARP];
        UNROLL for (int i = 0; i < OWN; i++) {
            const int head = heads.token * a.heads + heads.at(own_head(i));
            UNROLL for (int n = 0; n < DIM / WARP; n++) {
                const int dimension = WARP * n + lane_index();
                values[i][n] =
                    dimension < a.head_dim ? a.queries[head * a.head_dim + dimension] : 0;
            }
        }
        UNROLL for (int i = 0; i < OWN; i++) {
            UNROLL for (int n = 0; n < DIM / WARP; n++)
                put(own_head(i), WARP * n + lane_index(), values[i][n], a.scale);
        }
    }
};

// The work of rope_store, for heads that fill DIM. No block can wait for another's rows, so each
// that needs them makes those of its token, and of the tokens before it in the span.
template <class Cache, int DIM>
struct FreshRows {
    using Pairs = HeadPairs<DIM / 2 / WARP>;
    using Queries = StepQueries<Cache, DIM>;
    static constexpr int PITCH = StepProducts<Cache, DIM>::PITCH;
    Half rows[2][MOST_FRESH_TOKENS][PITCH];  // keys and values, the latest first

    // `cached` is optional.
    INLINE_METHOD static void put(const RopeStoreArgs& rope, RotatedPair pair, Half* row,
                                  Half* cached) {
        if constexpr (Cache::QUANTIZED) {
            // A block of 32 values is both of 16 lanes' adjacent pairs, or else one side of all 32.
            u32 first = reduce_lanes<Max, WARP / 2>(ByteCache::magnitude(pair.first));
            u32 second = reduce_lanes<Max, WARP / 2>(ByteCache::magnitude(pair.second));
            const u32 far_first = exchange(first, WARP / 2);
            const u32 far_second = exchange(second, WARP / 2);
            first = greater(first, rope.adjacent ? second : far_first);
            second = rope.adjacent ? first : greater(second, far_second);
            const auto x = ByteCache::encode(pair.first, first);
            const auto y = ByteCache::encode(pair.second, second);
            const auto put_in = [&](Half* to) {
                ByteCache::store(to, DIM, pair.i, x);
                ByteCache::store(to, DIM, pair.j, y);
            };
            put_in(row);
            if (cached) put_in(cached);
        } else {
            const auto put_in = [&](Half* to) {
                to[pair.i] = cached_half(pair.first);
                to[pair.j] = cached_half(pair.second);
            };
            put_in(row);
            if (cached) put_in(cached);
        }
    }

    // Stages the queries, and makes `count` rows. The token's own goes to the cache too, at
    // `own_row` bytes from its start. It waits for the previous kernel.
    INLINE_METHOD void rotate(RopeStoreArgs rope, StepHeads heads, int count, i64 own_row,
                              Queries& queries, float scale) {
        constexpr int AGES = ATTENTION_WARPS / 2;  // at once: even warps take keys, and odd values
        rope.head_dim = DIM;
        const Side side = warp_index() % 2 ? VALUE_SIDE : KEY_SIDE;
        const int first_age = warp_index() / 2;
        const float* gain = side == VALUE_SIDE ? rope.value_gain : rope.key_gain;
        const auto row_job = [&](int age) -> HeadJob<false> {
            const u32 token = greater(heads.token - age, 0);
            const u32 start = (token * rope.kv_heads + heads.kv_head) * DIM;
            return {(side == VALUE_SIDE ? rope.values : rope.keys) + start, gain,
                    side == VALUE_SIDE ? nullptr : rope.rotations + token * DIM};
        };
        Pairs own[Queries::OWN], next;
        next.read_turns(rope, row_job(first_age));
        own[0].read_turns(rope, query_job<false>(rope, heads.token, 0));

        await_previous_kernel();
        next.read_values(row_job(first_age));
        UNROLL for (int i = 0; i < Queries::OWN; i++) {
            own[i] = own[0];
            const u32 head = heads.token * rope.heads + heads.at(Queries::own_head(i));
            own[i].read_values(HeadJob<false>{rope.queries + head * DIM});
        }
        float squares[Queries::OWN], next_squares = next.squares(rope);
        UNROLL for (int i = 0; i < Queries::OWN; i++)
            squares[i] = own[i].squares(rope);
        UNROLL for (int i = 0; i < Queries::OWN; i++) {
            const float inverse = rope.query_gain ? inverse_rms(rope, squares[i]) : 1.0f;
            own[i].rotate(rope, inverse, [&](RotatedPair pair) {
                queries.put(Queries::own_head(i), pair.i, pair.first, scale);
                queries.put(Queries::own_head(i), pair.j, pair.second, scale);
            });
        }
        Half* cached = shifted(side == VALUE_SIDE ? rope.value_cache : rope.key_cache, own_row);
        _Pragma("unroll 1") for (int age = first_age; age < count; age += AGES) {
            const Pairs now = next;
            const bool is_last = age + AGES >= count;
            if (!is_last) {
                next.read_turns(rope, row_job(age + AGES));
                next.read_values(row_job(age + AGES));
            }
            now.rotate(rope, gain ? inverse_rms(rope, next_squares) : 1.0f, [&](RotatedPair pair) {
                put(rope, pair, rows[side][age], age == 0 ? cached : nullptr);
            });
            if (is_last) break;
            next_squares = next.squares(rope);
        }
    }

    // Into a block of keys or values, whose row `latest` is the token's own.
    INLINE_METHOD void insert(Half* block, Side side, int latest, int count) const {
        constexpr int ROW_THREADS = ATTENTION_THREADS / MOST_FRESH_TOKENS;
        const int age = u32(thread_index()) / ROW_THREADS;
        if (age < count && u32(latest - age) < STEP_KEYS) {
            const u64* from = reinterpret_cast<const u64*>(rows[side][age]);
            u64* to = reinterpret_cast<u64*>(block + (latest - age) * PITCH);
            UNROLL for (int first = 0; first < Cache::pitch(DIM) / 4; first += ROW_THREADS) {
                const int i = first + u32(thread_index()) % ROW_THREADS;
                if (i < Cache::pitch(DIM) / 4) to[i] = from[i];
            }
        }
        barrier();
    }
};
