// Plain bytes, int8 or FP8, with float scales in an array of their own, as checkpoints keep them.
// GGUF has no such formats. They serve experts alone, whose table then points at a ScaledMatrix.
#pragma once
#include "formats/e4m3.h"

// A scale covers a block of rows and columns. ds4run/launch/scaled.py writes these.
struct ScaledMatrix {
    const u8* codes;      // [rows, columns]
    const float* scales;  // [blocks of rows, row_scales]
    u32 block_rows;
    u32 column_shift;  // a block has 2^this columns, and at least 32
    u64 row_scales;
};
static_assert(sizeof(ScaledMatrix) == 32);

struct ScaledRow {
    const u8* codes;
    const float* scales;
    u32 column_shift;

    INLINE_METHOD static ScaledRow of(const u8* address, int columns, int row) {
        const auto matrix = __builtin_bit_cast(ScaledMatrix, load<8, 16>(address));
        return {matrix.codes + i64(row) * columns,
                matrix.scales + row / matrix.block_rows * matrix.row_scales, matrix.column_shift};
    }

    INLINE_METHOD float scale(u32 column) const {
        return bits_float(load<1, 4>(scales + (column >> column_shift)).at[0]);
    }
};

struct ScaledI8 : QuantizedFormat {
    using WeightRow = ScaledRow;
    using Block = i8[32];

    static constexpr int BLOCK_VALUES = 32;
    static constexpr int MAX_CODE = 128;
    static constexpr bool SIGNED = true;

    struct Packed {
        Words<8> codes;
        float scale;
    };

    INLINE_METHOD static Packed fetch(WeightRow row, int slice) {
        return {load<8, 16>(row.codes + 32 * slice), row.scale(32 * slice)};
    }

    INLINE_METHOD static Run decode(const Packed& packed, int, int run) {
        const u32* codes = packed.codes.at + 4 * run;
        return {{codes[0], codes[1], codes[2], codes[3]}, packed.scale, 0.0f};
    }
};

// E4M3.
struct ScaledFP8 : FloatFormat {
    using WeightRow = ScaledRow;
    using Block = u8;

    struct Packed {
        Words<2> bytes;
        float scale;
    };

    INLINE_METHOD static Packed fetch(WeightRow row, int octet) {
        return {load<2, 8>(row.codes + 8 * octet), row.scale(8 * octet)};
    }

    INLINE_METHOD static float decode(const Packed& packed, int index) {
        return e4m3_times(packed.scale, packed.bytes, index);
    }
};
