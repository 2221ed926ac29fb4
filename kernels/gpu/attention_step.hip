// Attention on matrix cores for the rows of a step. A block takes a few heads of one token that
// share their keys. Each wave keeps a softmax of its own, over its tiles of each block of keys, and
// the waves join them at the end.
#pragma once
#include "gpu/step_products.h"
#include "gpu/step_inputs.h"

// A wave's softmax so far, for a lane's head.
template <int DIM>
struct WaveSoftmax {
    Tile sums[DIM / 16] = {};
    float highest = NO_SCORE;
    float mass = 0.0f;  // of this lane's keys only

    template <class Op>
    INLINE_METHOD static float across_keys(float value) {
        return reduce_bits<Op, Tile::FIRST_ROW_MASK, Tile::LAST_ROW_MASK>(value);
    }

    // Turns scores into weights, and fades what came before to the same base.
    INLINE_METHOD void weigh(LaneKeys& scores) {
        float best = highest;
        UNROLL for (float score : scores.at)
            best = max_f(best, score);
        best = across_keys<Max>(best);
        if (best > highest && highest != NO_SCORE) {
            const float fade = exp_f(highest - best);
            mass *= fade;
            UNROLL for (int i = 0; i < DIM / 16 * Tile::ELEMENTS; i++)
                sums[i / Tile::ELEMENTS].at[i % Tile::ELEMENTS] *= fade;
        }
        highest = best;
        UNROLL for (float& score : scores.at) {
            score = score == NO_SCORE ? 0.0f : exp_f(score - best);
            mass += score;
        }
    }
};

template <class Cache, int DIM, bool EXTRAS>
struct StepAttention {
    using Products = StepProducts<Cache, DIM>;
    using Copy = StepCopy<Cache, DIM, EXTRAS>;
    static constexpr int KEYS = STEP_KEYS;
    static constexpr int WAVES = ATTENTION_THREADS / Tile::LANES;
    static constexpr int OWN_TILES = KEYS / 16 / WAVES;
    static constexpr int BLOCK_HALVES = KEYS * Products::PITCH;
    static constexpr int STAGE_BYTES = 2 * BLOCK_HALVES * sizeof(Half);
    static constexpr int ROOM = 36 * 1024;  // what queries and fresh rows leave of 48 KiB
    // The blocks of keys that are under way at once.
    static constexpr int STAGES = COPIES_ARE_ASYNC && 2 * STAGE_BYTES <= ROOM ? 2 : 1;

    struct WaveParts {
        float sums[WAVES][STEP_HEADS][DIM + 4];
        float highest[WAVES][STEP_HEADS], mass[WAVES][STEP_HEADS];
    };

    struct Memory {
        union {
            Half keys[STAGES][BLOCK_HALVES];
            WaveParts parts;  // once all keys are scored
        };
        Half values[STAGES][BLOCK_HALVES];
        StepQueries<Cache, DIM> queries;
        FreshRows<Cache, DIM> fresh;
    };

    const AttendArgs& a;
    const RopeStoreArgs& rope;
    Memory& shared;
    StepHeads heads;
    Place place;

    INLINE_METHOD bool rotates() const { return !EXTRAS && rope.tokens; }

    // Of a block of keys. Were all lanes to name one key, NVIDIA's compiler would wait for the load
    // at once, to put its result in a uniform register.
    INLINE_METHOD i64 page_of(int first_key) const {
        const int key = first_key + u32(thread_index()) % KEYS;
        return kv_page_at<Cache, EXTRAS>(a, place, lesser(key, place.position));
    }

    // A split's keys and values, as they pass through shared memory. Each block of either is one
    // batch of copies, even past the end, and the two take turns.
    struct Pass {
        KeyRange range;
        int fresh;      // how many rows, up to the token's own, come from FreshRows
        i64 next_page;  // of the first block that is not yet on its way
        Copy copies[2];
    };

    template <Side SIDE>
    INLINE_METHOD Half* stage(int first_key) const {
        const int index = u32(first_key) / KEYS % STAGES;
        return SIDE == KEY_SIDE ? shared.keys[index] : shared.values[index];
    }

    template <Side SIDE>
    INLINE_METHOD void begin(Pass& pass, int first_key, i64 page) const {
        if (first_key < pass.range.end) {
            const Half* cache = SIDE == KEY_SIDE ? a.key_cache : a.value_cache;
            const Half* start =
                shifted(cache, page) + row_in_page<Cache>(a.head_dim, heads.kv_head, first_key);
            const KeyRange rows = {0, pass.range.end - first_key, pass.range.oldest - first_key};
            pass.copies[SIDE].begin(stage<SIDE>(first_key), start, rows, a.head_dim);
        }
        end_copy_batch();
    }

    // `page` is that of the block which will take this one's place.
    template <Side SIDE>
    INLINE_METHOD const Half* acquire(Pass& pass, int first_key, i64 page) const {
        Half* rows = stage<SIDE>(first_key);
        pass.copies[SIDE].template finish<2 * STAGES - 1>(rows);
        if (!COPIES_ARE_ASYNC) begin<SIDE>(pass, first_key + KEYS, page);
        const int latest = place.position - first_key;
        if (pass.fresh && latest - pass.fresh + 1 < KEYS) {
            shared.fresh.insert(rows, SIDE, latest, pass.fresh);
        }
        return rows;
    }

    // Copies through registers need no barrier here: the other side's comes before they land.
    template <Side SIDE>
    INLINE_METHOD void release(Pass& pass, int first_key, i64 page) const {
        if (!COPIES_ARE_ASYNC) return;
        if (first_key + STAGES * KEYS < pass.range.end) barrier();
        begin<SIDE>(pass, first_key + STAGES * KEYS, page);
    }

    // Where one of a wave's tiles begins in a block of keys.
    INLINE_METHOD static int tile_start(int tile) { return 16 * (OWN_TILES * wave_index() + tile); }

    INLINE_METHOD void share(const WaveSoftmax<DIM>& softmax) const {
        const int head = Tile::row(0), wave = wave_index();
        const float mass = softmax.template across_keys<Sum>(softmax.mass);
        UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
            const int column = Tile::column(element_of(c, 0));
            UNROLL for (int k = 0; k < DIM / 16; k++) {
                const float sum = head_total(softmax.sums[k], c);
                if (head >= STEP_HEADS) continue;
                shared.parts.sums[wave][head][Products::dimension_of(k, column)] = sum;
            }
        }
        if (Tile::column(0) == 0 && head < STEP_HEADS) {
            shared.parts.highest[wave][head] = softmax.highest;
            shared.parts.mass[wave][head] = mass;
        }
        barrier();
    }

    // Joins the waves' results, and the sink.
    INLINE_METHOD void write(int split) const {
        constexpr int HEAD_THREADS = ATTENTION_THREADS / STEP_HEADS;
        const WaveParts& parts = shared.parts;
        const int head = u32(thread_index()) / HEAD_THREADS;
        const int first = 4 * (u32(thread_index()) % HEAD_THREADS);
        if (head >= heads.count) return;
        const float sink = EXTRAS ? sink_score(a, heads.first + head, split) : NO_SCORE;
        float highest = sink, fades[WAVES];
        UNROLL for (int wave = 0; wave < WAVES; wave++)
            highest = max_f(highest, parts.highest[wave][head]);
        float mass = sink != NO_SCORE ? exp_f(sink - highest) : 0.0f;
        UNROLL for (int wave = 0; wave < WAVES; wave++) {
            fades[wave] = exp_f(parts.highest[wave][head] - highest);
            mass = fma_f(fades[wave], parts.mass[wave][head], mass);
        }
        const float inverse = reciprocal(mass) * (1 / Products::WEIGHT_SCALE);
        const i64 part = (heads.token * a.heads + heads.first + head) * a.splits + split;
        UNROLL for (int done = 0; done < DIM; done += 4 * HEAD_THREADS) {
            const int dimension = done + first;
            Quad sum = {};
            UNROLL for (int wave = 0; wave < WAVES; wave++) {
                const Quad own =
                    __builtin_bit_cast(Quad, read_shared<4>(&parts.sums[wave][head][dimension]));
                UNROLL for (int i = 0; i < 4; i++)
                    sum.at[i] = fma_f(fades[wave] * inverse, own.at[i], sum.at[i]);
            }
            if (dimension < a.head_dim) sum.store_to(a.out + part * a.head_dim + dimension);
        }
        if (first == 0) a.masses[part] = highest + log_f(mass);
    }

    // `before_reading` comes once the pages are known.
    template <class Step>
    INLINE_METHOD void begin_split(Pass& pass, Step before_reading) const {
        i64 pages[STAGES];
        UNROLL for (int i = 0; i < STAGES; i++)
            pages[i] = page_of(pass.range.begin + i * KEYS);
        pass.next_page = page_of(pass.range.begin + STAGES * KEYS);
        before_reading();
        UNROLL for (int i = 0; i < STAGES; i++) {
            begin<KEY_SIDE>(pass, pass.range.begin + i * KEYS, pages[i]);
            begin<VALUE_SIDE>(pass, pass.range.begin + i * KEYS, pages[i]);
        }
    }

    INLINE_METHOD void attend_split(Pass& pass) const {
        const Products products(shared.queries.halves, a.head_dim);
        int own_keys[LANE_COLUMNS];  // in a block, of the wave's first tile
        UNROLL for (int c = 0; c < LANE_COLUMNS; c++)
            own_keys[c] = settled(tile_start(0) + Products::own_key(c));
        const KeyRange range = pass.range;
        WaveSoftmax<DIM> softmax;
        _Pragma("unroll 1") for (int first = range.begin; first < range.end; first += KEYS) {
            const i64 page = pass.next_page;
            pass.next_page = page_of(first + (STAGES + 1) * KEYS);
            const KeyRange in_block = {0, range.end - first, range.oldest - first};
            LaneKeys weights[OWN_TILES];
            const Half* rows = acquire<KEY_SIDE>(pass, first, page);
            UNROLL for (int tile = 0; tile < OWN_TILES; tile++) {
                const Tile scores = products.score(rows + tile_start(tile) * products.pitch());
                UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
                    const float score = head_total(scores, c);
                    const bool counts = in_block.has<EXTRAS>(16 * tile + own_keys[c]);
                    weights[tile].at[c] = counts ? score : NO_SCORE;
                }
            }
            release<KEY_SIDE>(pass, first, page);
            rows = acquire<VALUE_SIDE>(pass, first, page);
            UNROLL for (int tile = 0; tile < OWN_TILES; tile++) {
                softmax.weigh(weights[tile]);
                const Half* own = rows + tile_start(tile) * products.pitch();
                products.add_values(softmax.sums, weights[tile], own);
            }
            release<VALUE_SIDE>(pass, first, page);
        }
        share(softmax);
    }

    // How many rows this block must make, given the keys of its first split.
    INLINE_METHOD int fresh_rows(KeyRange first, int stride) const {
        if (!rotates()) return 0;
        const int rows = lesser(place.before, heads.token) + 1, each = first.end - first.begin;
        int last = first.begin;  // of its last split
        while (last + stride * each <= place.position) last += stride * each;
        return last + each > place.position + 1 - rows ? rows : 0;
    }

    INLINE_METHOD void run(int split, int stride) const {
        if (place.left <= 0) return await_previous_kernel();
        const KeyRange first = split_keys<EXTRAS>(a, place.position, split, KEYS);
        if (first.begin >= first.end) return;
        Pass pass = {first, fresh_rows(first, stride)};
        const i64 own_page = page_of(place.position / KEYS * KEYS);
        begin_split(pass, [&] {
            if (!rotates()) await_previous_kernel();  // which stores the latest keys
        });
        if (rotates()) {
            const u32 row = row_in_page<Cache>(DIM, heads.kv_head, place.position);
            const i64 own_row = own_page + row * sizeof(Half);
            shared.fresh.rotate(rope, heads, pass.fresh, own_row, shared.queries, a.scale);
        } else {
            shared.queries.stage(a, heads);
        }
        _Pragma("unroll 1") while (true) {
            attend_split(pass);
            write(split);
            split += stride;
            pass.range.begin += stride * (first.end - first.begin);
            if (pass.range.begin > place.position) return;
            pass.range.end = lesser(pass.range.begin + first.end - first.begin, place.position + 1);
            begin_split(pass, [] { barrier(); });  // the waves' parts lie where the keys will
        }
    }
};

INLINE bool waits_late(const AttendStepArgs&) { return true; }

// Grid: (one of `stride` splits, KV head) x (token, STEP_HEADS of its heads). Heads narrower than
// DIM are padded with zeros.
template <class Cache, int DIM, bool EXTRAS = false>
INLINE void attend_step(const AttendStepArgs& step) {
    using Block = StepAttention<Cache, DIM, EXTRAS>;
    SHARED typename Block::Memory shared;
    const AttendArgs& a = step.attend;
    const u32 kv_heads = a.kv_heads, sharing = a.heads / kv_heads;
    const u32 groups = (sharing + STEP_HEADS - 1) / STEP_HEADS;
    const int kv_head = block_x() % kv_heads, token = block_y() / groups;
    const int first = block_y() % groups * STEP_HEADS;
    const int count = lesser<int>(STEP_HEADS, sharing - first);
    const StepHeads heads = {token, kv_head, int(kv_head * sharing + first), count};
    Block{a, step.rope, shared, heads, a.places[token]}.run(block_x() / kv_heads, step.stride);
}
