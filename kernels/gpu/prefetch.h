// What a kernel asks for while it waits for the one before: weights, which no kernel writes.
// One thread of each block runs this, and may read no array.
#pragma once

template <class Args>
INLINE void prefetch_weights(const Args&) {}

INLINE void prefetch_weights(const MatvecArgs& a) {
    if (block_y() > 0) return;
    const int rows = Team{a.lanes}.per_block(), first = block_x() * rows;
    prefetch(a.weights + i64(first) * a.row_bytes, lesser(rows, a.rows - first) * a.row_bytes);
}

INLINE void prefetch_weights(const RmsNormArgs& a) {
    if (block_x() == 0 && block_y() == 0) prefetch(a.gain, a.columns * sizeof(float));
}

INLINE void prefetch_weights(const RopeStoreArgs& a) {
    if (block_x() > 0 || block_y() > 0 || !a.query_gain) return;
    prefetch(a.query_gain, a.head_dim * sizeof(float));
    prefetch(a.key_gain, a.head_dim * sizeof(float));
}

INLINE void prefetch_weights(const RouteArgs& a) {
    if (block_x() == 0 && a.bias) prefetch(a.bias, a.experts * sizeof(float));
}

// Every kernel begins with this.
template <class Args>
INLINE void begin_kernel(const Args& a) {
    if (thread_index() == 0) prefetch_weights(a);
    await_previous_kernel();
}
