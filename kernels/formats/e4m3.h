// 8-bit floats are decoded as halves, which have room for their exponent and their mantissa.
#pragma once

// The two biases differ by 8, so the half is this many times too small.
constexpr float E4M3_OVER_HALF = 256.0f;

// `factor` times one of eight. The compiler shares the work between two of a word.
INLINE float e4m3_times(float factor, const Words<2>& codes, int index) {
#ifdef HAS_E4M3_CONVERSION
    const u32 halves = e4m3_to_halves(u16(codes.at[index / 4] >> 8 * (index & 2)));
    return factor * half_to_float(Half(halves >> 16 * (index % 2)));
#else
    const u32 two = codes.at[index / 4] << 8 * (1 - index % 2);  // in bytes 1 and 3
    const u32 halves = (two & 0x80008000u) | (two >> 1 & 0x3f803f80u);
    // Seven ones are a NaN. Only they carry into the top bit of the half's exponent.
    const u32 nans = (halves + 0x00800080u) & 0x40004000u;
    return E4M3_OVER_HALF * factor * half_to_float(Half((halves | nans) >> 8 * (index & 2)));
#endif
}
