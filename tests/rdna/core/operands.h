// Reading and writing operands as C++ values.
#pragma once

#include <string.h>

#include "machine.h"

template <class T> inline T from_bits(u64 bits) {
    if constexpr (__is_same(T, bool)) {
        return u32(bits) != 0;
    } else if constexpr (sizeof(T) == 2) {
        return __builtin_bit_cast(T, u16(bits));
    } else if constexpr (sizeof(T) == 4) {
        return __builtin_bit_cast(T, u32(bits));
    } else {
        return __builtin_bit_cast(T, bits);
    }
}

template <class T> inline auto to_bits(T value) {
    if constexpr (__is_same(T, bool)) {
        return u32(value);
    } else if constexpr (sizeof(T) == 2) {
        return u32(__builtin_bit_cast(u16, value));
    } else if constexpr (sizeof(T) == 4) {
        return __builtin_bit_cast(u32, value);
    } else {
        return __builtin_bit_cast(u64, value);
    }
}

// Two 16-bit values in one register.
template <class T> struct Pair {
    u32 bits;

    T low() const { return from_bits<T>(bits); }
    T high() const { return from_bits<T>(bits >> 16); }
};

template <class T> inline Pair<T> pair(T low, T high) {
    return {to_bits(low) | to_bits(high) << 16};
}

// A result with a second output: SCC for a scalar instruction, a lane mask for a vector one.
template <class T> struct Flagged {
    T value;
    bool flag;
};

inline u32 modify(u32 bits, const Operand& operand) {
    u32 low = bits >> (operand.halves & 1 ? 16 : 0) & 0xffff;
    u32 high = bits << (operand.halves & 2 ? 16 : 0) & 0xffff0000;
    return ((low | high) & operand.keep) ^ u32(operand.flip);
}

template <class T> inline T read_scalar(const Wave& wave, const Operand& operand) {
    const u32* words = wave.s + operand.index;
    if constexpr (sizeof(T) == 8) {
        return from_bits<T>((words[0] | u64(words[1] & operand.keep) << 32) ^ operand.flip);
    } else {
        return from_bits<T>(modify(words[0], operand));
    }
}

template <class T> inline void write_scalar(Wave& wave, const Operand& operand, T value) {
    auto bits = to_bits(value);
    memcpy(wave.s + operand.index, &bits, sizeof bits);
}

// The slow paths of Source and write_lanes.
void fetch_modified(const Wave& wave, const Operand& operand, u32* words);
void fetch_wide(const Wave& wave, const Operand& operand, u32* words);
void merge_lanes(u32* target, const u32* words, u32 lanes, u32 bits, int shift);

// An operand's value in every lane. A bool is one bit of a lane mask.
template <class T> class Source {
public:
    INLINE Source(const Wave& wave, const Operand& operand) : words(buffer) {
        if (operand.kind == Kind::vector) {
            words = wave.v[operand.index];
        } else if constexpr (sizeof(T) == 8) {
            fetch_wide(wave, operand, buffer);
        } else if (operand.kind == Kind::modified_vector) {
            fetch_modified(wave, operand, buffer);
        } else {
            u32 bits = read_scalar<u32>(wave, operand);
            for (int lane = 0; lane < LANES; lane++) {
                buffer[lane] = __is_same(T, bool) ? bits & 1u << lane : bits;
            }
        }
    }
    Source(const Source&) = delete;

    const u32* data() const { return words; }

    T operator[](int lane) const {
        if constexpr (sizeof(T) == 8) {
            return from_bits<T>(words[lane] | u64(words[LANES + lane]) << 32);
        } else {
            return from_bits<T>(words[lane]);
        }
    }

private:
    const u32* words;
    alignas(32) u32 buffer[sizeof(T) == 8 ? 2 * LANES : LANES];
};

// Writes one whole register in these lanes.
inline void write_lanes(Wave& wave, int index, const u32* words, u32 lanes) {
    if (lanes == ALL_LANES) {
        memcpy(wave.v[index], words, sizeof wave.v[index]);
    } else {
        merge_lanes(wave.v[index], words, lanes, ~0u, 0);
    }
}

inline void write_lanes(Wave& wave, int index, const u32* words) {
    write_lanes(wave, index, words, wave.exec());
}

// Collects an instruction's result lane by lane, so that it may overlap the sources.
template <class T> struct Result {
    alignas(32) u32 words[sizeof(T) == 8 ? 2 * LANES : LANES];

    void set(int lane, T value) {
        words[lane] = to_bits(value);
        if constexpr (sizeof(T) == 8) {
            words[LANES + lane] = to_bits(value) >> 32;
        }
    }

    void write(Wave& wave, const Operand* target) const {
        if constexpr (sizeof(T) == 2) {
            // A 16-bit result leaves the register's other half as it was.
            int shift = target->halves & 1 ? 16 : 0;
            merge_lanes(wave.v[target->index], words, wave.exec(), 0xffffu << shift, shift);
        } else {
            write_lanes(wave, target->index, words);
        }
        if constexpr (sizeof(T) == 8) {
            write_lanes(wave, target->index + 1, words + LANES);
        }
    }
};

// A lane mask has 0 for every inactive lane.
template <> struct Result<bool> {
    alignas(32) i32 words[LANES];

    void set(int lane, bool value) { words[lane] = value ? -1 : 0; }

    void write(Wave& wave, const Operand* target) const {
        using Words = i32 __attribute__((ext_vector_type(LANES), aligned(32)));
        using Bits = bool __attribute__((ext_vector_type(LANES)));
        Bits bits = __builtin_convertvector(*(const Words*)words < 0, Bits);
        wave.s[target->index] = __builtin_bit_cast(u32, bits) & wave.exec();
    }
};

template <class T> struct Result<Flagged<T>> {
    Result<T> values;
    Result<bool> flags;

    void set(int lane, Flagged<T> result) {
        values.set(lane, result.value);
        flags.set(lane, result.flag);
    }

    void write(Wave& wave, const Operand* target) const {
        values.write(wave, target);
        flags.write(wave, target + 1);
    }
};
