// Tuned readers of blocks whose codes come from a codebook. See blocks.h.
// Each works out a whole block's indices and signs with vectors, which leaves only loads for a
// group.
#pragma once
#include "formats/iq1_m.h"
#include "formats/iq2_s.h"
#include "formats/iq2_xs.h"
#include "formats/iq2_xxs.h"
#include "formats/iq3_s.h"
#include "formats/iq3_xxs.h"

using Bytes32 = Vector<u8, 32>;
using Unsigned8 = Vector<u32, 8>;

// Values that were made as a vector, and are read one at a time.
template <class T, int N>
struct Stored {
    alignas(sizeof(T) * N) T at[N];

    template <class V>
    INLINE_METHOD Stored(V values) {
        static_assert(sizeof values == sizeof at);
        write(at, values);
        keep_in_memory(at);
    }
};

// The entries that fill 32 bytes.
template <class Entry>
INLINE Ints8 read_entries(const Entry* codebook, const auto* indices) {
    Vector<Entry, 32 / sizeof(Entry)> entries;
    UNROLL for (u32 i = 0; i < 32 / sizeof(Entry); i++)
        entries[i] = codebook[indices[i]];
    return Ints8(entries);
}

// Bit i of `signs` negates byte i.
INLINE Ints8 with_signs(Ints8 bytes, u32 signs) {
    const Bytes32 negative = Bytes32(where_bits(signs));
    return Ints8((Bytes32(bytes) ^ negative) - negative);
}

INLINE Ints8 read_signed_entries(const auto* codebook, const auto* indices, u32 signs) {
    return with_signs(read_entries(codebook, indices), signs);
}

// Each byte's low nibble, and then its high one.
template <int BYTES>
INLINE Vector<u8, 2 * BYTES> read_nibble_pairs(const void* address) {
    const auto bytes = widened<u16>(read<Vector<u8, BYTES>>(address));
    return Vector<u8, 2 * BYTES>((bytes | bytes << 4) & 0x0f0f);
}

// 32 indices from their low bytes, and from each group's four fields, whose low BITS go above them.
template <int BITS, int FIELD_BITS>
INLINE Vector<u16, 32> read_indices(const void* low, Vector<u16, 8> groups) {
    Vector<u16, 32> fields, to_top;
    UNROLL for (int i = 0; i < 32; i++) {
        fields[i] = groups[i / 4];
        to_top[i] = 1 << (16 - BITS - i % 4 * FIELD_BITS);
    }
    const Vector<u16, 32> high = fields * to_top >> (8 - BITS) & 0xff00;
    return widened<u16>(read<Vector<u8, 32>>(low)) | high;
}

// Each byte gets the bit that makes its parity even.
INLINE Unsigned8 with_eighth_signs(Unsigned8 sevens) {
    Unsigned8 parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    return sevens | (parity & 0x80808080u);
}

// Of eight SignsAndFactor.
INLINE Unsigned8 signs_of(Unsigned8 words) {
    Unsigned8 sevens = 0;
    UNROLL for (int i = 0; i < 4; i++)
        sevens |= words << i & 127u << 8 * i;
    return with_eighth_signs(sevens);
}

INLINE Floats8 factors_of(Unsigned8 words) { return 0.5f + to_floats(Ints8(words >> 28)); }

INLINE Vector<float, 16> read_iq2_scales(Half scale, const u8* factors) {
    const auto nibbles = to_floats(widened<int>(read_nibble_pairs<8>(factors)));
    return 0.25f * as_scale(scale) * (0.5f + nibbles);
}

INLINE void read_block(const IQ2_XXS::Block& block, auto use) {
    const Unsigned8 rest = read<Vector<u32, 16>>(block.groups).odd;
    const Stored<u32, 8> signs = signs_of(rest);
    use(0.25f * as_scale(block.scale) * factors_of(rest), 0.0f, [&](int group) {
        return read_signed_entries(IQ2_XXS_CODEBOOK, block.groups[group], signs.at[group]);
    });
}

INLINE auto block_indices(const IQ2_XS::Block& block) {
    return read<Vector<u16, 32>>(block.octets) & 511;
}

INLINE void read_block(const IQ2_XS::Block& block, const u16* indices, auto use) {
    const auto octets = read<Vector<u16, 32>>(block.octets);
    const Stored<u32, 8> signs =
        with_eighth_signs(Unsigned8(__builtin_convertvector(octets >> 9, Bytes32)));
    use(read_iq2_scales(block.scale, block.factors), 0.0f, [&](int group) {
        return read_signed_entries(IQ2_XS_CODEBOOK, indices + 4 * group, signs.at[group]);
    });
}

INLINE auto block_indices(const IQ2_S::Block& block) {
    return read_indices<2, 2>(block.indices, widened<u16>(read<Vector<u8, 8>>(block.high)));
}

INLINE void read_block(const IQ2_S::Block& block, const u16* indices, auto use) {
    use(read_iq2_scales(block.scale, block.factors), 0.0f, [&](int group) {
        const u32 signs = read<u32>(block.signs[group]);
        return read_signed_entries(IQ2_S_CODEBOOK, indices + 4 * group, signs);
    });
}

// An IQ3 entry has only 4 magnitudes, so a group takes 8 loads. Where registers can hold a whole
// codebook as nibbles, those name the magnitudes instead, which is 1.3 to 1.4 times as fast on
// Zen 5.
template <int N>
INLINE Vector<u16, 64> quad_indices(const u16 (&nibbles)[N], Vector<u16, 64> indices) {
#ifdef HAS_WORD_SHUFFLES
    indices.lo = shuffle_words<N>(nibbles, indices.lo);
    indices.hi = shuffle_words<N>(nibbles, indices.hi);
#endif
    return indices;
}

INLINE Ints8 read_quads(const u32* codebook, Words<4> levels, const u16* indices, u32 signs) {
#ifdef HAS_WORD_SHUFFLES
    return with_signs(look_up(levels, Ints8(read_nibble_pairs<16>(indices))), signs);
#else
    return read_signed_entries(codebook, indices, signs);
#endif
}

INLINE auto block_indices(const IQ3_XXS::Block& block) {
    return quad_indices(IQ3_XXS_NIBBLES, widened<u16>(read<Vector<u8, 64>>(block.indices)));
}

INLINE void read_block(const IQ3_XXS::Block& block, const u16* indices, auto use) {
    const Unsigned8 rest = read<Unsigned8>(block.rest);
    const Stored<u32, 8> signs = signs_of(rest);
    use(0.5f * as_scale(block.scale) * factors_of(rest), 0.0f, [&](int group) {
        return read_quads(IQ3_XXS_CODEBOOK, iq3_xxs_levels(), indices + 8 * group, signs.at[group]);
    });
}

INLINE auto block_indices(const IQ3_S::Block& block) {
    const auto ninth_bits = [&](int half) {
        return widened<u16>(Vector<i8, 32>(where_bits(read<u32>(block.high + 4 * half)))) & 256;
    };
    auto indices = widened<u16>(read<Vector<u8, 64>>(block.indices));
    indices.lo |= ninth_bits(0);
    indices.hi |= ninth_bits(1);
    return quad_indices(IQ3_S_NIBBLES, indices);
}

INLINE void read_block(const IQ3_S::Block& block, const u16* indices, auto use) {
    const Ints8 factors = Ints8(read<int>(block.factors)) >> 4 * LANE_NUMBERS & 15;
    use(as_scale(block.scale) * to_floats(1 + 2 * factors), 0.0f, [&](int group) {
        const u32 signs = read<u32>(block.signs[group]);
        return read_quads(IQ3_S_CODEBOOK, iq3_s_levels(), indices + 8 * group, signs);
    });
}

INLINE auto block_indices(const IQ1_S::Block& block) {
    return read_indices<3, 3>(block.indices, read<Vector<u16, 8>>(block.rest));
}

INLINE void read_block(const IQ1_S::Block& block, const u16* indices, auto use) {
    const Ints8 rest = widened<int>(read<Vector<u16, 8>>(block.rest));
    const Stored<int, 8> raises = (rest < 0x8000) & 0x02020202;
    const Floats8 factors = 0.25f * to_floats(rest >> 12 & 7) + 0.125f;
    use(as_scale(block.scale) * factors, 0.0f, [&](int group) {
        return read_entries(IQ1_S_CODEBOOK, indices + 4 * group) | raises.at[group];
    });
}

INLINE auto block_indices(const IQ1_M::Block& block) {
    return read_indices<3, 4>(block.indices, read<Vector<u16, 8>>(block.rest));
}

INLINE void read_block(const IQ1_M::Block& block, const u16* indices, auto use) {
    constexpr Vector<int, 16> SHIFTS = {0, 3, 6, 9, 0, 3, 6, 9, 0, 3, 6, 9, 0, 3, 6, 9};
    const Stored<u32, 8> raised = read_nibble_pairs<16>(block.rest) < 8;  // a bit for each value
    const auto fields = widened<int>(read<Vector<u16, 4>>(block.factors)).s0000111122223333;
    const auto factors = 0.25f * to_floats(fields >> SHIFTS & 7) + 0.125f;
    use(IQ1_M::block_scale(load<2, 2>(block.factors)) * factors, 0.0f, [&](int group) {
        return read_entries(IQ1_S_CODEBOOK, indices + 4 * group) |
               (where_bits(raised.at[group]) & 0x02020202);
    });
}
