// The layouts of a row of the KV cache, which is one head of one token. A row is read in octets.
// Offsets count halves. KvCache in ds4run/launch/kv_cache.py sizes the arrays to match.
#pragma once

struct HalfCache {
    static constexpr bool QUANTIZED = false;
    using Packed = Words<4>;

    INLINE_METHOD static int pitch(int head_dim) { return head_dim; }

    INLINE_METHOD static int octet_start(int dimension) { return dimension; }

    INLINE_METHOD static Packed fetch(const Half* octet, int, int) { return load_changing(octet); }

    INLINE_METHOD static float decode(const Packed& packed, int index) {
        return half_to_float(Half(packed.at[index / 2] >> 16 * (index % 2)));
    }
};

// Q8_0's numbers: 8-bit codes, then a half that scales each 32 of them. Padded to 8 bytes.
struct ByteCache {
    static constexpr bool QUANTIZED = true;
    static constexpr int BLOCK_VALUES = 32;
    static constexpr float MAX_CODE = 127.0f;
    static constexpr float MAX_SCALE = 512.0f;  // so that every value is a finite half

    struct Packed {
        Words<2> codes;
        u32 scale;  // a half. In 16 bits, the compiler would wait for its load, to pack it
    };

    INLINE_METHOD static int pitch(int head_dim) {
        return head_dim / 2 + 4 * ceil_div(head_dim, 4 * BLOCK_VALUES);
    }

    INLINE_METHOD static int scale_index(int head_dim, int dimension) {
        return head_dim / 2 + dimension / BLOCK_VALUES;
    }

    INLINE_METHOD static int octet_start(int dimension) { return dimension / 2; }

    INLINE_METHOD static Packed fetch(const Half* octet, int head_dim, int dimension) {
        const Half* row = octet - octet_start(dimension);
        return {load_changing<2>(octet), row[scale_index(head_dim, dimension)]};
    }

    INLINE_METHOD static float decode(const Packed& packed, int index) {
        const float code = byte_minus(packed.codes.at[index / 4] ^ 0x80808080u, index % 4, 128);
        return half_to_float(packed.scale) * code;
    }

    // Magnitudes order as their bits do, with NaN above all, so that it reaches the scale.
    INLINE_METHOD static u32 magnitude(float value) { return float_bits(abs_f(value)); }

    struct Encoded {
        i8 code;
        Half scale;
    };

    // `largest` is the greatest `magnitude` in the value's block.
    INLINE_METHOD static Encoded encode(float value, u32 largest) {
        const Half scale = float_to_half(at_most(bits_float(largest) / MAX_CODE, MAX_SCALE));
        const float step = half_to_float(scale);
        const float level = step > 0.0f ? clamped(value / step, MAX_CODE) : 0.0f;
        return {i8(level + (level < 0.0f ? -0.5f : 0.5f)), scale};
    }

    INLINE_METHOD static void store(Half* row, int head_dim, int dimension, Encoded value) {
        reinterpret_cast<i8*>(row)[dimension] = value.code;
        if (dimension % BLOCK_VALUES == 0) row[scale_index(head_dim, dimension)] = value.scale;
    }

    INLINE_METHOD static void store(Half* row, int head_dim, int dimension, float value,
                                    u32 largest) {
        store(row, head_dim, dimension, encode(value, largest));
    }
};
