// Instructions that move values between lanes, or between registers chosen at run time.
#include "table.h"

namespace {

// Eight lanes are what AVX2 can permute at once.
using Octet = u32 __attribute__((ext_vector_type(8)));

INLINE inline Octet look_up(const Octet* table, Octet index) {
    auto part = [&](int number) { return __builtin_shufflevector(table[number], index); };
    auto odd = (index & 8) != 0;
    return (index & 16) != 0 ? (odd ? part(3) : part(2)) : (odd ? part(1) : part(0));
}

// Each active lane takes source[0] from the lane that `source_lane` names. Returns the lanes that
// were written.
template <class F> u32 gather(Wave& wave, const Instruction& instruction, F source_lane) {
    Source<u32> values(wave, instruction.source[0]);
    alignas(Octet) u32 lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        lanes[lane] = source_lane(lane);
    }
    const Octet readable = instruction.fetch_inactive ? ALL_LANES : wave.exec();
    alignas(Octet) u32 words[LANES];
    u32 valid = 0;
    for (int first = 0; first < LANES; first += 8) {
        using Bits = bool __attribute__((ext_vector_type(8)));
        const Octet from = *(const Octet*)(lanes + first);
        const auto ok = (from < LANES) & ((readable >> from % LANES & 1) != 0);
        *(Octet*)(words + first) = ok ? look_up((const Octet*)values.data(), from) : 0;
        valid |= u32(__builtin_bit_cast(u8, __builtin_convertvector(ok, Bits))) << first;
    }
    u32 written = wave.exec() & (instruction.zero_invalid ? ALL_LANES : valid);
    write_lanes(wave, instruction.result[0].index, words, written);
    return written;
}

void swizzle(Wave& wave, const Instruction& instruction) {
    gather(wave, instruction, [&](int lane) { return instruction.lanes[lane]; });
}

// An instruction with DPP runs as three: this, the plain instruction, and a move that restores
// EXEC. source[1] has the lanes that the row and bank masks enable.
void begin_dpp(Wave& wave, const Instruction& instruction) {
    u32 written = gather(wave, instruction, [&](int lane) { return instruction.lanes[lane]; });
    wave.s[SAVED_EXEC] = wave.exec();
    wave.s[EXEC] = written & read_scalar<u32>(wave, instruction.source[1]);
}

void backward_permute(Wave& wave, const Instruction& instruction) {
    Source<u32> address(wave, instruction.source[1]);
    gather(wave, instruction,
           [&](int lane) { return (address[lane] + instruction.offset) / 4 % LANES; });
}

void forward_permute(Wave& wave, const Instruction& instruction) {
    Source<u32> values(wave, instruction.source[0]);
    Source<u32> address(wave, instruction.source[1]);
    u32 words[LANES] = {};
    for (int lane = 0; lane < LANES; lane++) {
        if (wave.active(lane)) {
            words[(address[lane] + instruction.offset) / 4 % LANES] = values[lane];
        }
    }
    write_lanes(wave, instruction.result[0].index, words);
}

// CROSS is 16 to read from the other row of 16 lanes, else 0.
template <int CROSS> void permute_row(Wave& wave, const Instruction& instruction) {
    u32 low = read_scalar<u32>(wave, instruction.source[1]);
    u32 high = read_scalar<u32>(wave, instruction.source[2]);
    gather(wave, instruction, [&](int lane) {
        return ((lane & 16) ^ CROSS) | ((lane & 8 ? high : low) >> lane % 8 * 4 & 15);
    });
}

template <int CROSS> void permute_row_by_lane(Wave& wave, const Instruction& instruction) {
    Source<u32> selectors(wave, instruction.source[1]);
    gather(wave, instruction,
           [&](int lane) { return ((lane & 16) ^ CROSS) | (selectors[lane] & 15); });
}

void read_first_lane(Wave& wave, const Instruction& instruction) {
    int lane = __builtin_ctzg(wave.exec(), 0);
    write_scalar(wave, instruction.result[0], Source<u32>(wave, instruction.source[0])[lane]);
}

void read_lane(Wave& wave, const Instruction& instruction) {
    int lane = read_scalar<u32>(wave, instruction.source[1]) % LANES;
    write_scalar(wave, instruction.result[0], Source<u32>(wave, instruction.source[0])[lane]);
}

void write_lane(Wave& wave, const Instruction& instruction) {
    int lane = read_scalar<u32>(wave, instruction.source[1]) % LANES;
    wave.v[instruction.result[0].index][lane] = read_scalar<u32>(wave, instruction.source[0]);
}

void count_bits_below_lane(Wave& wave, const Instruction& instruction) {
    Source<u32> mask(wave, instruction.source[0]);
    Source<u32> addend(wave, instruction.source[1]);
    Result<u32> result;
    for (int lane = 0; lane < LANES; lane++) {
        result.set(lane, __builtin_popcount(mask[lane] & low_bits(lane)) + addend[lane]);
    }
    result.write(wave, instruction.result);
}

// The operand, moved up by M0 registers.
Operand relative(Wave& wave, Operand operand, u32 words = 1) {
    u64 index = u64(operand.index) + wave.s[M0];
    u32 limit = operand.kind == Kind::scalar ? SGPR_COUNT : wave.launch->vgpr_count;
    if (index + words > limit) {
        fault(wave, "indexed register %lu is outside the wave's %u", index, limit);
    }
    operand.index = index;
    return operand;
}

template <bool SOURCE, bool TARGET> void move_vector(Wave& wave, const Instruction& instruction) {
    Source<u32> values(wave,
                       SOURCE ? relative(wave, instruction.source[0]) : instruction.source[0]);
    Operand target = TARGET ? relative(wave, instruction.result[0]) : instruction.result[0];
    Result<u32> result;
    for (int lane = 0; lane < LANES; lane++) {
        result.set(lane, values[lane]);
    }
    result.write(wave, &target);
}

template <class T> void define_relative_scalar(Table table) {
    static constexpr const char* types[] = {TYPE_NAME<T>, TYPE_NAME<T>, nullptr};
    table.add("s_movrels_#", types, [](Wave& wave, const Instruction& instruction) {
        Operand source = relative(wave, instruction.source[0], sizeof(T) / 4);
        write_scalar(wave, instruction.result[0], read_scalar<T>(wave, source));
    });
    table.add("s_movreld_#", types, [](Wave& wave, const Instruction& instruction) {
        Operand target = relative(wave, instruction.result[0], sizeof(T) / 4);
        write_scalar(wave, target, read_scalar<T>(wave, instruction.source[0]));
    });
}

}  // namespace

void define_cross_lane() {
    static constexpr const char* unary[] = {"b32", "b32", nullptr};
    static constexpr const char* binary[] = {"b32", "b32", "b32", nullptr};

    Table table;
    table.irregular("begin_dpp", begin_dpp);
    table.irregular("ds_swizzle_b32", swizzle);
    table.irregular("ds_bpermute_b32", backward_permute);
    table.irregular("ds_permute_b32", forward_permute);
    table.irregular("v_permlane16_b32", permute_row<0>);
    table.irregular("v_permlanex16_b32", permute_row<16>);
    table.irregular("v_permlane16_var_b32", permute_row_by_lane<0>);
    table.irregular("v_permlanex16_var_b32", permute_row_by_lane<16>);
    table.add("v_readfirstlane_b32", unary, read_first_lane);
    table.add("v_readlane_b32", binary, read_lane);
    table.add("v_writelane_b32", binary, write_lane);
    table.add("v_mbcnt_lo_u32_b32", binary, count_bits_below_lane);
    table.vector("v_mbcnt_hi_u32_b32",
                 [](u32, u32 addend) { return addend; });  // no lane is above 31

    table.add("v_movrels_b32", unary, move_vector<true, false>);
    table.add("v_movreld_b32", unary, move_vector<false, true>);
    table.add("v_movrelsd_b32", unary, move_vector<true, true>);
    define_relative_scalar<u32>({"b32"});
    define_relative_scalar<u64>({"b64"});
}
