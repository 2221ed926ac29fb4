// The expert cache, and the profiler's clock.
#pragma once

// The cache's policy: gives a slot to every routed expert of one layer in [first, last).
// ds4run/experts/policy.py is its specification. Arrays over "all" cover every layer's experts.
// Without `ids` it works *ahead*: it takes in every expert, warms none, and spares the layer
// before.
struct AdmitArgs {
    const int* ids;     // optional
    u32* heat;          // [all]
    int* slot_of;       // [all]; -1 when absent
    int* owner;         // [slots] of this layer's pool; -1 when empty
    u8* pool;           // the first slot
    u64* resident;      // table of the routed experts that were present
    u64* missing;       // [portions] tables of those to be fetched
    u64* routed;        // table of both
    int* fetches;       // a count, then (expert, slot) for each missing expert
    const int* shares;  // optional, GPU: [pairs]; of 1, 2... misses, how many the CPU takes
    int* declined;      // optional, GPU: a count, then those experts, which get no slot
    u64* counters;      // running totals: pairs that missed, bytes fetched
    i64 slot_bytes;     // of the pool
    i64 expert_bytes;
    i64 up_offset;  // within a slot
    i64 down_offset;
    int pairs;
    int experts;
    int layer_start;  // this layer's first index in "all"
    int first;
    int last;
    int slots;
    int keep;  // heat = heat * keep / 65536 + pairs of the expert * gain
    int gain;
    int came_ahead;  // `fetches` lists what was taken in ahead, which counts as missed
    int portions;    // the fetches are dealt out to so many, in turn
};

struct GatherArgs {
    const int* fetches;
    const u64* sources;  // an expert table, of host memory
    u8* pool;
    i64 slot_bytes;
    i64 expert_bytes;  // a multiple of 16
    i64 up_offset;
    i64 down_offset;
    int portion;  // the one to copy, of those that `admit` dealt the fetches to
    int portions;
    int blocks;  // GPU: the size of the grid
};

// Gives one token's declined experts to the CPU. A *request* is a serial number above the index of
// a program, which is `first_program` + the number of experts - 1.
constexpr int PROGRAM_BITS = 16;

struct HandOverArgs {
    const int* declined;
    const int* ids;        // [top_k]
    const float* weights;  // [top_k]
    const float* x;        // [columns]
    u32* request;          // the latest
    u64* started;          // the clock
    u32* posted;           // the request; this and the next three are in host memory
    int* posted_ids;
    float* posted_weights;
    float* posted_x;
    int top_k;
    int columns;
    int first_program;
};

// Adds the CPU's answer to `residual`. If that is late, the experts are entered in the tables where
// they lie in host memory, for the GPU to compute, and `shares` is cleared.
struct TakeBackArgs {
    const int* declined;
    const int* fetches;
    const u32* request;
    const u64* started;
    const u64* sources;
    u64* missing;
    u64* routed;
    int* shares;
    float* residual;
    u64* totals;          // bytes fetched, the ticks that they took, late answers
    const u32* answered;  // this and the next are in host memory
    const float* answer;  // [columns]
    i64 expert_bytes;
    i64 patience;  // in ticks
    int top_k;
    int columns;
    float scale;
};

// Adds the clock ticks since the previous mark to one stage's total.
struct MarkArgs {
    u64* previous;
    u64* total;  // optional: (ticks, marks); without it the time is dropped
};
