// The layouts of a row of activations. ds4run/launch/activations.py sizes the buffers to match.
#pragma once

struct FloatRow {
    static constexpr bool QUANTIZED = false;
    const float* values;

    INLINE_METHOD static FloatRow at(const void* rows, int columns, int index) {
        return {static_cast<const float*>(rows) + i64(index) * columns};
    }
};

// 8-bit codes; then a scale for every 32; then the sum of every 16 decoded values, with which a
// weight format's offset costs one multiplication. Padded to 16 bytes.
struct Q8Row {
    static constexpr bool QUANTIZED = true;
    i8* codes;
    float* scales;
    float* sums;

    INLINE_METHOD static Q8Row at(const void* rows, int columns, int index) {
        const int bytes = (columns + columns / 8 + columns / 4 + 15) & ~15;
        i8* codes = static_cast<i8*>(const_cast<void*>(rows)) + i64(index) * bytes;
        float* scales = reinterpret_cast<float*>(codes + columns);
        return {codes, scales, scales + columns / 32};
    }
};

constexpr float REST_SCALE = 2048.0f;

// Halves, divided by the row's scale so that none overflows; then that scale, padded to 16 bytes.
// With two parts, the second holds what rounding took from the first: 22 bits between them.
// A third is the first over REST_SCALE. It meets what rounding took from F32 weights, times
// REST_SCALE, which keeps that clear of the subnormal halves.
template <int N>
struct HalfRows {
    static constexpr int PARTS = N;
    Half* values;  // [PARTS, columns]
    float* scale;

    INLINE_METHOD static HalfRows at(const void* rows, int columns, int index) {
        const int halves = PARTS * columns;
        Half* values = static_cast<Half*>(const_cast<void*>(rows)) + i64(index) * (halves + 8);
        return {values, reinterpret_cast<float*>(values + halves)};
    }
};

using HalfRow = HalfRows<1>;
using HalfPairRow = HalfRows<2>;
using HalfTripleRow = HalfRows<3>;

// Whether a row belongs to an expert that is not part of this launch, and so holds nothing yet.
template <class Args>
INLINE bool row_is_absent(const Args& a, int row) {
    return a.table && a.table[3 * a.ids[row]] == 0;
}
