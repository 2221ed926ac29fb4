// Loads, stores and atomics. One opcode serves global, LDS, scratch and flat addresses.
// source[0] is the vector part of the address, source[1] the scalar part, and the rest is data.
#include "address.h"
#include "reads.h"
#include "table.h"

namespace {

INLINE inline void find_addresses(const Wave& wave, const Instruction& instruction,
                                  u64* __restrict addresses) {
    u64 base = read_scalar<u64>(wave, instruction.source[1]) + instruction.offset;
    auto add_base = [&](const auto& vector) {
        for (int lane = 0; lane < LANES; lane++) {
            addresses[lane] = base + vector[lane];
        }
    };
    if (instruction.wide_address) {
        add_base(Source<u64>(wave, instruction.source[0]));
    } else {
        add_base(Source<u32>(wave, instruction.source[0]));
    }
}

// Calls visit(space, lane, address) for each active lane, with the common spaces as constants.
template <class F>
INLINE inline void each_address(Wave& wave, const Instruction& instruction, F visit) {
    u64 addresses[LANES];
    find_addresses(wave, instruction, addresses);
    auto visit_all = [&](Space space) INLINE {
        for (u32 lanes = wave.exec(); lanes; lanes &= lanes - 1) {
            int lane = __builtin_ctz(lanes);
            visit(space, lane, addresses[lane]);
        }
    };
    if (instruction.space == Space::global) {
        visit_all(Space::global);
    } else if (instruction.space == Space::local) {
        visit_all(Space::local);
    } else {
        visit_all(instruction.space);
    }
}

// Fills `values` with SIZE bytes for each lane. Those of inactive lanes mean nothing.
template <int SIZE>
INLINE inline void read(Wave& wave, const Instruction& instruction, u8* values) {
    u64 addresses[LANES];
    find_addresses(wave, instruction, addresses);
    if (const u32 exec = wave.exec(); exec != ALL_LANES) {
        const u64 first = addresses[__builtin_ctz(exec)];
        for (int lane = 0; lane < LANES; lane++) {
            addresses[lane] = exec & 1u << lane ? addresses[lane] : first;
        }
    }
    if (instruction.space == Space::global && read_global<SIZE>(wave, addresses, values)) {
        return;
    }
    if (instruction.space == Space::local && read_local<SIZE>(wave, addresses, values)) {
        return;
    }
    for (int lane = 0; lane < LANES; lane++) {
        const u8* bytes = locate<SIZE>(wave, instruction.space, lane, addresses[lane], READ);
        memcpy(values + SIZE * lane, bytes, SIZE);
    }
}

template <int WORDS> void load_words(Wave& wave, const Instruction& instruction) {
    if (!wave.exec()) {
        return;
    }
    u32 values[LANES][WORDS];
    read<4 * WORDS>(wave, instruction, (u8*)values);
    u32 words[WORDS][LANES];
#pragma clang loop unroll(disable)
    for (int lane = 0; lane < LANES; lane++) {
        for (int i = 0; i < WORDS; i++) {
            words[i][lane] = values[lane][i];
        }
    }
    for (int i = 0; i < WORDS; i++) {
        write_lanes(wave, instruction.result[0].index + i, words[i]);
    }
}

template <int WORDS> void store_words(Wave& wave, const Instruction& instruction) {
    auto* source = wave.v + instruction.source[2].index;
    each_address(wave, instruction, [&](Space space, int lane, u64 address) INLINE {
        u32 words[WORDS];
        for (int i = 0; i < WORDS; i++) {
            words[i] = source[i][lane];
        }
        memcpy(locate<4 * WORDS>(wave, space, lane, address, WRITE, words), words, sizeof words);
    });
}

// Extends a T to fill a Target, which is a register or half of one.
template <class T, class Target> void load_narrow(Wave& wave, const Instruction& instruction) {
    if (!wave.exec()) {
        return;
    }
    T values[LANES];
    read<sizeof(T)>(wave, instruction, (u8*)values);
    Result<Target> result;
    for (int lane = 0; lane < LANES; lane++) {
        result.set(lane, values[lane]);
    }
    result.write(wave, instruction.result);
}

template <class T> void store_narrow(Wave& wave, const Instruction& instruction) {
    Source<u32> data(wave, instruction.source[2]);
    each_address(wave, instruction, [&](Space space, int lane, u64 address) INLINE {
        T value = data[lane];
        memcpy(locate<sizeof(T)>(wave, space, lane, address, WRITE, &value), &value, sizeof value);
    });
}

template <class T> using Update = T (*)(T old, T data, T second);

template <class T>
__attribute__((noinline)) void atomic(Wave& wave, const Instruction& instruction,
                                      Update<T> update) {
    Source<T> data(wave, instruction.source[2]);
    Source<T> second(wave, instruction.source[3]);
    Result<T> result = {};
    each_address(wave, instruction, [&](Space space, int lane, u64 address) {
        if (address % sizeof(T)) {
            fault(wave, "atomic update of %zu bytes at %#lx is misaligned", sizeof(T), address);
        }
        T* cell = (T*)locate<sizeof(T)>(wave, space, lane, address, ATOMIC);
        result.set(lane, *cell);
        *cell = update(*cell, data[lane], second[lane]);
    });
    if (instruction.result[0].kind == Kind::vector) {
        result.write(wave, instruction.result);
    }
}

template <class T, class F> void define_atomic(Table table, const char* name, F) {
    table.irregular(name, [](Wave& wave, const Instruction& instruction) {
        atomic<T>(wave, instruction, F{});
    });
}

template <class T, class Signed> void define_atomics(Table table) {
    define_atomic<T>(table, "atomic_swap_b#", [](T, T a, T) { return a; });
    define_atomic<T>(table, "atomic_cmpswap_b#",
                     [](T old, T a, T expected) { return old == expected ? a : old; });
    define_atomic<T>(table, "atomic_add_u#", [](T old, T a, T) { return old + a; });
    define_atomic<T>(table, "atomic_sub_u#", [](T old, T a, T) { return old - a; });
    define_atomic<T>(table, "atomic_and_b#", [](T old, T a, T) { return old & a; });
    define_atomic<T>(table, "atomic_or_b#", [](T old, T a, T) { return old | a; });
    define_atomic<T>(table, "atomic_xor_b#", [](T old, T a, T) { return old ^ a; });
    define_atomic<T>(table, "atomic_min_u#", [](T old, T a, T) { return lesser(old, a); });
    define_atomic<T>(table, "atomic_max_u#", [](T old, T a, T) { return greater(old, a); });
    define_atomic<T>(table, "atomic_min_i#",
                     [](T old, T a, T) { return T(lesser<Signed>(old, a)); });
    define_atomic<T>(table, "atomic_max_i#",
                     [](T old, T a, T) { return T(greater<Signed>(old, a)); });
    define_atomic<T>(table, "atomic_inc_u#",
                     [](T old, T top, T) { return old >= top ? 0 : old + 1; });
    define_atomic<T>(table, "atomic_dec_u#",
                     [](T old, T top, T) { return old == 0 || old > top ? top : old - 1; });
}

// The hardware drops the low bits of each part of a scalar address, so each must be aligned.
//
// The compiler widens an aligned scalar load to the next size that exists, such as 2 bytes to 4 or
// 12 to 16. The bytes that this can add may lie past the allocation, and read as poison.
void load_scalar_bytes(Wave& wave, const Instruction& instruction, void* target, u32 size) {
    u64 base = read_scalar<u64>(wave, instruction.source[0]);
    u32 index = read_scalar<u32>(wave, instruction.source[1]);
    u64 address = base + index + instruction.offset;
    if ((base | index | instruction.offset) % lesser(size, 4u)) {
        fault(wave, "scalar read of %u bytes at %#lx + %u + %d is misaligned", size, base, index,
              instruction.offset);
    }
    u32 needed = size == 4 ? 1 : size >= 16 && address % 16 == 0 ? size / 2 + 4 : size;
    const u8* bytes = locate_global(wave, address, needed, READ);
    u32 present = lesser<u64>(size, wave.region.start + wave.region.size - address);
    if (wave.launch->record_footprint) {
        record_access(*wave.launch, address, present, READ);
    }
    memset(target, 0xff, size);
    memcpy(target, bytes, present);
}

template <int WORDS> void load_scalar_words(Wave& wave, const Instruction& instruction) {
    load_scalar_bytes(wave, instruction, wave.s + instruction.result[0].index, 4 * WORDS);
}

template <class T> void load_scalar_narrow(Wave& wave, const Instruction& instruction) {
    T value;
    load_scalar_bytes(wave, instruction, &value, sizeof value);
    wave.s[instruction.result[0].index] = value;
}

// On gfx10 a buffer instruction reaches scratch through the descriptor in source[0], to which the
// kernel has added the wave's offset. The lanes' words are interleaved, so the scalar offset in
// source[1] counts the bytes of all lanes. The result is that offset for one lane.
void begin_scratch_buffer(Wave& wave, const Instruction& instruction) {
    if (read_scalar<u64>(wave, instruction.source[0]) != wave.scratch_address()) {
        fault(wave, "the buffer is not the wave's scratch memory");
    }
    u32 offset = read_scalar<u32>(wave, instruction.source[1]);
    if (offset % (4 * LANES)) {
        fault(wave, "the scalar offset %u would reach other lanes' scratch memory", offset);
    }
    write_scalar<u64>(wave, instruction.result[0], offset / LANES);
}

template <int WORDS> void define_words(Table table) {
    table.irregular("s_load_#", load_scalar_words<WORDS>);
    if constexpr (WORDS <= 4) {
        table.irregular("load_#", load_words<WORDS>);
        table.irregular("store_#", store_words<WORDS>);
    }
}

template <class T> void define_narrow(Table table) {
    table.irregular("s_load_#", load_scalar_narrow<T>);
    table.irregular("load_#", load_narrow<T, u32>);
    table.irregular("load_d16_#", load_narrow<T, u16>);
}

}  // namespace

void define_memory() {
    define_words<1>({"b32"});
    define_words<2>({"b64"});
    define_words<3>({"b96"});
    define_words<4>({"b128"});
    define_words<8>({"b256"});
    define_words<16>({"b512"});
    define_narrow<u8>({"u8"});
    define_narrow<i8>({"i8"});
    define_narrow<u16>({"u16"});
    define_narrow<i16>({"i16"});
    define_atomics<u32, i32>({"32"});
    define_atomics<u64, i64>({"64"});

    Table table;
    table.irregular("begin_scratch_buffer", begin_scratch_buffer);
    table.irregular("store_b8", store_narrow<u8>);
    table.irregular("store_b16", store_narrow<u16>);
    define_atomic<float>(table, "atomic_add_f32",
                         [](float old, float a, float) { return old + a; });
    define_atomic<float>(table, "atomic_min_f32",
                         [](float old, float a, float) { return min_number(old, a); });
    define_atomic<float>(table, "atomic_max_f32",
                         [](float old, float a, float) { return max_number(old, a); });
}
