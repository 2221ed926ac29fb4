// RoPE, the KV cache and attention.
#pragma once
#include "signatures/places.h"

constexpr int MAX_HEAD_DIM = 512;
constexpr int MAX_MLA_DIM = 576;
constexpr int ATTEND_HEADS = 4;       // of one GPU block of `attend`; half as many of the widest
constexpr int FEW_SPLITS = 4;         // that each warp of `merge_splits` loads at once, by default
constexpr int STEP_HEADS = 8;         // of one block of `attend_step`
constexpr int STEP_KEYS = 64;         // that it takes at a time
constexpr int MOST_FRESH_TOKENS = 8;  // for which it can do the work of `rope_store`
constexpr int WIDENED_ROWS = 64;      // that a block of `widen_cache` takes at a time

// Fields marked "extra" are read by the CPU, and by GPU instances that have this argument.
constexpr bool WITH_EXTRAS = true;

// A layer with a window keeps its keys and values in a *ring* of a few pages, which lie end to end.
// Position p is in page p / PAGE_TOKENS % ring_pages, and the table of pages is not read.

// Normalises and rotates queries in place, and keys on their way into the cache.
struct RopeStoreArgs {
    float* queries;           // [tokens, heads, head_dim]
    const float* keys;        // [tokens, kv_heads, head_dim]
    const float* values;      // [tokens, kv_heads, head_dim]
    const float* query_gain;  // optional: RMSNorm over each head
    const float* key_gain;    // optional
    const float* value_gain;  // optional
    const float* rotations;   // [tokens, rope_dims / 2, (cos, sin)]
    const Place* places;
    const i64* pages;
    Half* key_cache;  // [kv_heads, PAGE_TOKENS] rows in a layout of kv_rows.h
    Half* value_cache;
    int tokens;
    int heads;
    int kv_heads;
    int head_dim;
    int adjacent;  // rotate (2i, 2i + 1), and not (i, i + rope_dims / 2)
    float epsilon;
    int rope_dims;            // extra: the start of each head that is rotated, if not all of it
    const float* query_bias;  // optional, extra: [heads, head_dim], added before the norm
    const float* key_bias;    // optional, extra
    const float* value_bias;  // optional, extra: all three or none
    int ring_pages;           // extra: 0 for no ring
    int ring_in_state;        // extra: whether it is in the sequence's rolling state
};

// Causal attention, with each query's keys divided among `splits`. With several splits the rows may
// be of any spans. With one, the kernels that work in tiles take a single span.
//
// With `selected`, a token sees only those blocks of `ratio` keys, and its own unfinished one.
// attend_tiles and attend_step do not take that.
struct AttendArgs {
    const float* queries;  // [tokens, heads, head_dim]
    const Half* key_cache;
    const Half* value_cache;
    const Place* places;
    const i64* pages;
    float* out;     // [tokens, heads, splits, value_dim], each normalised by itself
    float* masses;  // optional with one split: [tokens, heads, splits], log of the sum of exp
    int tokens;
    int heads;
    int kv_heads;
    int head_dim;
    int splits;
    float scale;
    int value_dim;       // head_dim, but for multi-head latent attention
    int window;          // extra: how many keys a query sees at most, its own among them
    const float* sinks;  // optional, extra: [heads], the score of one more key, whose value is zero
    int ring_pages;      // extra: as in RopeStoreArgs
    int ring_in_state;   // extra
    const int* selected;  // optional, extra: [tokens, top_blocks], as select_rows lists them
    int top_blocks;
    int ratio;
};

using AttendTilesArgs = AttendArgs;
using AttendWideArgs = AttendArgs;

// A split with no keys gets neither a mass nor a part.
struct AttendStepArgs {
    AttendArgs attend;
    int stride;          // the splits that have blocks of their own
    RopeStoreArgs rope;  // with any tokens, this comes first, but leaves the queries as they are
};

// Multi-head latent attention has one KV head, of halves, whose values are the start of its keys.
using AttendMlaArgs = AttendArgs;

// Copies rows between the ring of a span's sequence and a longer one, which has room for the span.
struct CopyRingArgs {
    Half* keys;  // [ring_pages, kv_heads, PAGE_TOKENS, pitch], in the rolling state
    Half* values;
    Half* long_keys;  // [long_pages, kv_heads, PAGE_TOKENS, pitch]
    Half* long_values;
    const Place* places;
    int tokens;
    int kv_heads;
    int pitch;  // a multiple of 4
    int ring_pages;
    int long_pages;
    int rows;  // at most
    int back;  // 0 takes the rows before the span to the long ring; 1 brings its last rows back
};

// Decodes an 8-bit cache, up to the end of a span, into an FP16 one whose pages lie end to end.
struct WidenCacheArgs {
    const Half* key_cache;
    const Half* value_cache;
    const Place* places;
    const i64* pages;
    Half* wide_keys;  // [pages, kv_heads, PAGE_TOKENS, head_dim]
    Half* wide_values;
    i64* wide_pages;  // with the span's entries where `pages` has them
    int tokens;
    int kv_heads;
    int head_dim;
    int stride;
};

// Joins each query's two parts, and appends the key: a normalised latent, then a rotated part.
struct MlaStoreArgs {
    const float* absorbed;   // [tokens, heads, rank]
    const float* turning;    // [tokens, heads, rope_dims]
    const float* keys;       // [tokens, rank + rope_dims]
    const float* gain;       // [rank]
    const float* rotations;  // [tokens, rope_dims / 2, (cos, sin)], of adjacent pairs
    const Place* places;
    const i64* pages;
    float* queries;  // [tokens, heads, rank + rope_dims]
    Half* cache;     // [PAGE_TOKENS, rank + rope_dims]
    int tokens;
    int heads;
    int rank;
    int rope_dims;
    float epsilon;
};

struct MergeSplitsArgs {
    const float* parts;
    const float* masses;
    float* out;              // [tokens, heads * head_dim]
    void* quantized;         // optional
    const float* rotations;  // optional: these are undone, as by turn_heads
    int tokens;
    int heads;
    int head_dim;
    int splits;
    int rope_dims;
    int groups;           // GPU: the rows of `quantized` into which a token's result is cut
    const Place* places;  // optional: after attend_step, these two tell which splits have keys
    int window;
};
