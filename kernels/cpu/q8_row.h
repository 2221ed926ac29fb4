// A row of activations in 8 bits, as the CPU keeps it.
#pragma once

// The codes; then a scale for every 32; then the sum of every 16 decoded values, with which a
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
