// The gated delta rule: linear attention whose memory is one matrix for each head.
#pragma once
#include "signatures/places.h"

constexpr int MAX_DELTA_DIM = 128;
constexpr int CONVOLUTION_TAPS = 4;
constexpr int DELTA_BLOCK_ROWS = 32;   // of a state, that a GPU block takes through the tokens
constexpr int DELTA_CHUNK = 32;        // tokens; at 64, a chunk would not fit in shared memory
constexpr int DELTA_CHUNK_NOTES = 40;  // the floats in ChunkNotes

// GPU instances with this argument follow `per_channel`. Those that work in chunks cannot.
constexpr bool PER_CHANNEL = true;

// A token's *channels* are key_heads queries, as many keys, and `heads` values, of head_dim each.
// Head h takes the query and key h % key_heads, unless heads are `grouped` by their key.
// At position 0, `ring` and `state` count as empty.
// The CPU's kernels and delta_step take any spans, and the others a single one.
struct DeltaArgs {
    const float* inputs;      // [tokens, channels]
    const float* alphas;      // [tokens, heads]: how fast the state fades, before its softplus
    const float* betas;       // [tokens, heads]: how strongly a token writes, before its sigmoid
    const float* gates;       // [tokens, heads, head_dim]
    const float* taps;        // [channels, CONVOLUTION_TAPS], the oldest first
    const float* alpha_bias;  // as one token's `alphas`
    const float* fade_rates;  // [heads], negative
    const float* gain;        // [head_dim]
    const Place* places;
    float* ring;        // [CONVOLUTION_TAPS, channels]: the latest inputs, by position
    float* state;       // [heads, value dimension, key dimension]
    float* mixed;       // optional, for delta_scan: [tokens, channels], after the convolution
    float* out;         // [tokens, heads, head_dim]; optional for delta_step
    void* quantized;    // optional: the result again, as Q8Row
    Half* split_heads;  // optional: [chunks, 2 * key_heads, DELTA_CHUNK, 2 * MAX_DELTA_DIM]
    Half* solutions;    // optional: [chunks, heads, DELTA_CHUNK, 4 * DELTA_CHUNK]
    float* notes;       // optional: [chunks, heads, DELTA_CHUNK_NOTES]
    int tokens;
    int heads;
    int key_heads;
    int head_dim;
    float epsilon;
    float length_epsilon;  // of the norm of queries and keys
    int per_channel;       // whether `alphas` is [tokens, heads, key dimension]
    float fastest_fade;  // if so, and this is positive, it takes a sigmoid in place of the softplus
    int grouped;
    int sigmoid_gates;  // in place of SiLU
    int leaves_state;   // a step of several tokens: whether `state` is to stay as it is
};

// Lays each token's queries, keys and values end to end, where they come from three products.
struct JoinChannelsArgs {
    const float* queries;  // [tokens, columns]
    const float* keys;
    const float* values;
    float* out;  // [tokens, 3 * columns]
    int tokens;
    int columns;
};

using DeltaMixArgs = DeltaArgs;     // from `inputs` to `mixed`
using DeltaScanArgs = DeltaArgs;    // from `mixed`, through `state`, to `out`
using DeltaFinishArgs = DeltaArgs;  // normalises and gates `out`
using DeltaStepArgs = DeltaArgs;    // GPU: all three, for short spans
using DeltaSolveArgs = DeltaArgs;   // matrix cores: from `inputs` to chunks, with values in `out`
using DeltaCarryArgs = DeltaArgs;   // matrix cores: from those, through `state`, to `out`
