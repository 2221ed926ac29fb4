// The GPU's side of the experts that the CPU computes. kernels/cpu/handover.h has the other.
#pragma once

// Grid: one block.
INLINE void hand_over(const HandOverArgs& a) {
    const int count = a.declined[0];
    if (thread_index() == 0) *a.started = clock_ticks();
    if (count == 0) return;
    _Pragma("unroll 4") for (int i = 4 * thread_index(); i < a.columns; i += 4 * THREADS) {
        Quad::load_from(a.x + i).store_to(a.posted_x + i);
    }
    if (thread_index() < count) {
        const int expert = a.declined[1 + thread_index()];
        float weight = 0.0f;  // a hash table may list an expert twice
        for (int k = 0; k < a.top_k; k++) weight += a.ids[k] == expert ? a.weights[k] : 0.0f;
        a.posted_ids[thread_index()] = expert;
        a.posted_weights[thread_index()] = weight;
    }
    flush_to_host();
    barrier();
    if (thread_index() > 0) return;
    const u32 serial = (*a.request >> PROGRAM_BITS) + 1;
    *a.request = serial << PROGRAM_BITS | (a.first_program + count - 1);
    signal(a.posted, *a.request);
}

INLINE bool await_answer(const TakeBackArgs& a, u64 since) {
    const u32 request = *a.request;
    while (observe(a.answered) != request) {
        if (i64(clock_ticks() - since) > a.patience) return false;
    }
    return true;
}

INLINE void add_answer(const TakeBackArgs& a) {
    constexpr int AHEAD = 16;  // each read crosses the link
    for (int first = thread_index(); first < a.columns; first += AHEAD * THREADS) {
        float sums[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) {
            const int column = lesser(first + i * THREADS, a.columns - 1);
            sums[i] = a.residual[column] + a.scale * a.answer[column];
        }
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (first + i * THREADS < a.columns) a.residual[first + i * THREADS] = sums[i];
        }
    }
}

// Grid: one block.
INLINE void take_back(const TakeBackArgs& a) {
    SHARED bool in_time;
    const int count = a.declined[0];
    const u64 now = clock_ticks();
    if (thread_index() == THREADS - 1 && a.fetches[0] > 0) {
        a.totals[0] += a.fetches[0] * a.expert_bytes;
        a.totals[1] += now - *a.started;
    }
    if (count == 0) return;
    if (thread_index() == 0) in_time = await_answer(a, now);
    barrier();
    if (in_time) return add_answer(a);

    if (thread_index() == 0) a.totals[2] += 1;
    if (thread_index() < a.top_k) a.shares[thread_index()] = 0;
    if (thread_index() < 3 * count) {
        const int entry = 3 * a.declined[1 + thread_index() / 3] + thread_index() % 3;
        a.missing[entry] = a.routed[entry] = a.sources[entry];
    }
}
