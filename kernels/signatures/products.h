// Dense and expert products, and the activations that they take.
#pragma once
#include "signatures/gather.h"
#include "signatures/routing.h"

constexpr int MAX_COLUMNS = 32768;
constexpr int MAX_CUTS = 7;     // between the matrices of one product
constexpr int GROUP_PAIRS = 8;  // GPU: the most pairs for which dot products decode an expert once

// An expert table has one row of three addresses for each expert. A row of zeros means that the
// expert is not part of this launch, and kernels leave its pairs untouched.
constexpr int GATE = 0;
constexpr int UP = 1;
constexpr int DOWN = 2;

struct DequantizeArgs {
    const u8* blocks;
    const int* chosen;  // optional: [rows] of `blocks`. A negative one stands for the first
    float* out;         // [rows, columns]
    int rows;
    int columns;
    float scale;
};

struct QuantizeArgs {
    const float* x;    // [rows, columns]
    void* out;         // Q8Row
    const u64* table;  // optional: the rows are pairs, and only those of this table's experts count
    const int* ids;    // optional: for `table`
    const int* list;   // optional, GPU: only these pairs' rows are wanted
    const int* count;  // optional: the length of `list`
    int pairs_per_input;
    int stride;  // GPU: the width of the grid
    int rows;
    int columns;
};

struct ToHalfArgs {
    const float* x;    // [rows, columns]
    void* out;         // HalfRows
    const u64* table;  // optional: as in QuantizeArgs
    const int* ids;    // optional
    int rows;
    int columns;
    int lanes;  // that share a row: a warp or a block
};

// A row is `groups` runs of `columns`, and each is normalised by itself.
struct RmsNormArgs {
    const float* x;         // [rows, groups, columns]
    const float* gain;      // [groups, columns]
    const float* residual;  // optional: makes the result scale * (residual + norm). It may be `out`
    float* out;
    void* quantized;  // optional: the result again, as Q8Row
    int rows;
    int groups;
    int columns;
    int parts;  // GPU: the blocks that share a run
    float epsilon;
    float scale;
};

struct SiluAndMulArgs {
    const float* x;  // [rows, 2 * columns]: a gate, and then its up
    float* out;      // [rows, columns]
    int rows;
    int columns;
    float clamp;  // 0 for none
};

struct ClearArgs {
    float* out;  // [rows, columns]
    int rows;
    int columns;
};

// GPU: a product's *tail* is a kernel of one block that would otherwise be launched after it. The
// block that ends last runs it. It is a norm, or after float weights it may be a router.
struct TailArgs {
    u32* arrivals;  // a count that is zero between launches. Null for no tail
    int blocks;     // of the product
    RmsNormArgs norm;
    RouteArgs route;
};

// out = residual + scale * x weights^T
struct MatvecArgs {
    const u8* weights;  // [rows, columns]
    const void* x;
    const float* residual;  // optional; may be `out`
    float* out;             // [tokens, rows]
    int tokens;
    int rows;
    int columns;
    int row_bytes;       // GPU: for the prefetch of its rows, or 0 for none
    int lanes;           // GPU: the lanes that share one row
    int block_rows;      // GPU: the rows of one block
    int token_groups;    // GPU: the blocks that share those rows
    int cuts[MAX_CUTS];  // GPU: see common/parts.h
    float scale;
    TailArgs tail;
};

// The same for many tokens.
struct MatmulArgs {
    const u8* weights;
    const void* x;
    const float* residual;  // optional; may be `out`
    float* out;             // [splits, tokens, rows]
    int tokens;
    int rows;
    int columns;
    int block_tokens;    // GPU: the tokens of one block
    int splits;          // GPU: the parts of the columns, each with its own result and no residual
    int cuts[MAX_CUTS];  // GPU: as in MatvecArgs, but multiples of a block's rows
    float scale;
};

// out = residual + the sum of a product's splits, in their order
struct SumSplitsArgs {
    const float* parts;     // [splits, values]
    const float* residual;  // optional; may be `out`
    float* out;
    int values;
    int splits;
};

// One matrix of each pair's expert times its input, or gate and up together with their SwiGLU.
struct ExpertMatvecArgs {
    const u64* table;
    const int* ids;
    const int* list;   // optional: the pairs to compute; without it, all of them
    const int* count;  // optional: the length of `list`
    const void* x;
    const float* gate;  // optional: the result is `up`, and this its gate; may be `out`
    float* out;         // [pairs, rows]
    int pairs;
    int pairs_per_input;  // top_k when `x` has a row a token, 1 when it has a row a pair
    int matrix;
    int rows;
    int columns;
    int lanes;
    float clamp;        // 0 for none
    int gelu;           // in place of SiLU
    void* quantized;    // optional, GPU: the result again, as Q8Row
    int joined;         // GPU: the pairs that lie end to end in each row of that
    int block_rows;     // GPU: the rows of one block, a multiple of 16
    int row_bytes;      // GPU: for `early`
    int early;          // GPU: the matrices that may be prefetched before the launch begins
    GatherArgs copies;  // GPU: with any `blocks`, the grid starts with one more row, to run this
};

// The same on a GPU for several tokens. Only this one takes a list there.
struct GroupedMatvecArgs {
    const u64* table;
    const int* ids;
    const int* list;   // optional
    const int* count;  // optional
    const void* x;
    const float* gate;  // optional
    float* out;
    int pairs;
    int pairs_per_input;
    int matrix;
    int rows;
    int columns;
    int lanes;
    int turn_rows;      // that a block takes together, a multiple of 16
    int turns;          // that cover the rows
    int parts;          // the blocks of each leader
    int fixed_experts;  // if not 0, every token takes this many, which count up from zero
    int leaders;        // without a list: the pairs, or with `fixed_experts` their groups
    int stride;         // the leaders that have blocks of their own
    float clamp;
    int gelu;
    void* quantized;  // optional
    int joined;
    GatherArgs copies;  // the grid starts with its `blocks`
};

// The same for the hotlist.
struct ExpertMatmulArgs {
    const u64* table;
    const int* hot;
    const int* tiles;
    const int* tile_count;
    const void* x;
    const float* gate;  // optional
    float* out;
    int pairs_per_input;
    int matrix;
    int rows;
    int columns;
    float clamp;
    int gelu;
};

// out = residual + scale * (the weighted sum, in routing order, of each expert's down product)
struct ExpertDownArgs {
    const u64* table;
    const int* ids;
    const float* weights;
    const void* x;  // a row a pair
    const float* residual;
    float* out;  // [tokens, rows]
    int tokens;
    int top_k;
    int rows;
    int columns;
    int lanes;
    int block_rows;  // GPU: the rows of one block
    int early;       // GPU: whether the experts never move, and the launch before is not the router
    float scale;
    TailArgs tail;
};

// The same sum over products that are already made.
struct ExpertSumArgs {
    const float* products;  // [tokens, top_k, columns]
    const float* weights;
    const u64* table;  // optional: only the pairs of its experts count
    const int* ids;    // optional: without it, every pair counts
    const float* residual;
    float* out;
    int tokens;
    int top_k;
    int columns;
    float scale;
};
