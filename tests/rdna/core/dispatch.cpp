// Runs a launch: one workgroup at a time, and in it each wave as far as its next barrier.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

namespace {

// NaN as a float and as two halves, far outside every allocation as an address or an index.
constexpr u32 REGISTER_POISON = 0xffdaffda;
constexpr u8 MEMORY_POISON = 0xff;

thread_local jmp_buf escape;

struct Workgroup {
    Launch& launch;
    u32 threads;
    u32 wave_count;
    Wave* waves;
    u8* lds;  // the bytes, then their readers, then their writers
    u8* scratch;

    u64 scratch_per_wave() const { return u64(LANES) * launch.scratch_size; }
};

void set_group_id(Wave& wave, const u32* id) {
    const Launch& launch = *wave.launch;
    if (launch.group_id_in_ttmp) {
        wave.s[TTMP0 + 9] = id[0];
        wave.s[TTMP0 + 8] = wave.number << 25;
        wave.s[TTMP0 + 7] = id[1] | (launch.group_id_enabled[2] ? id[2] << 16 : 0);
        return;
    }
    u32 next = launch.user_sgpr_count;
    for (int axis = 0; axis < 3; axis++) {
        if (launch.group_id_enabled[axis]) {
            wave.s[next++] = id[axis];
        }
    }
}

// From gfx11 on, the hardware points FLAT_SCRATCH at the wave's scratch. On gfx10 the kernel must.
void set_scratch_registers(Wave& wave) {
    const Launch& launch = *wave.launch;
    if (launch.flat_scratch_is_preset) {
        u64 address = wave.scratch_address();
        memcpy(wave.s + FLAT_SCRATCH, &address, sizeof address);
    }
    if (launch.scratch_offset_sgpr) {
        wave.s[launch.scratch_offset_sgpr] = wave.scratch_offset();
    }
}

// v0 holds the three coordinates of the thread, ten bits each. On gfx10 they are in v0 to v2.
void set_thread_ids(Wave& wave, u32 threads) {
    const u32* block = wave.launch->block;
    u32 separate = wave.launch->thread_id_vgprs;
    u32 first = wave.number * LANES;
    u32 count = threads - first < LANES ? threads - first : LANES;
    wave.s[EXEC] = ALL_LANES >> (LANES - count);
    wave.s[EXEC + 1] = 0;
    if (block[0] == threads && separate <= 1) {
        for (u32 lane = 0; lane < count; lane++) {
            wave.v[0][lane] = first + lane;
        }
        return;
    }
    for (u32 lane = 0; lane < count; lane++) {
        u32 thread = first + lane;
        u32 row = thread / block[0];
        u32 plane = row / block[1];
        u32 id[] = {thread - row * block[0], row - plane * block[1], plane};
        wave.v[0][lane] = id[0] | id[1] << 10 | id[2] << 20;
        for (u32 axis = 0; axis < separate; axis++) {
            wave.v[axis][lane] = id[axis];
        }
    }
}

void start_wave(const Workgroup& group, u32 number, const u32* id) {
    Launch& launch = group.launch;
    Wave& wave = group.waves[number];
    wave.next = launch.program + launch.entry;
    wave.state = State::running;
    wave.signalled = false;
    wave.number = number;
    wave.deadline = launch.executed + launch.instruction_limit;
    wave.launch = &launch;
    wave.lds = {group.lds, group.lds + launch.lds_size, group.lds + 2 * launch.lds_size};
    wave.scratch = group.scratch + wave.scratch_offset();
    wave.region = {};

    for (u32 r = 0; r < launch.vgpr_count; r++) {
        for (u32& word : wave.v[r]) {
            word = REGISTER_POISON;
        }
    }
    for (u32& word : wave.s) {
        word = REGISTER_POISON;
    }
    wave.s[ZERO] = wave.s[ZERO + 1] = wave.s[SCC] = 0;
    memcpy(wave.s, launch.user_sgprs, launch.user_sgpr_count * sizeof(u32));
    set_group_id(wave, id);
    set_scratch_registers(wave);
    set_thread_ids(wave, group.threads);
}

void run_to_barrier(Wave& wave) {
    wave.state = State::running;
    u64& executed = wave.launch->executed;
    u64* counts = wave.launch->counts;
    do {
        if (counts) [[unlikely]] {
            counts[wave.next - wave.launch->program]++;
        }
        const Instruction& instruction = *wave.next++;
        executed++;
        instruction.run(wave, instruction);
    } while (wave.state == State::running);
}

// As on the hardware, a wave that has ended no longer takes part in barriers.
void run_workgroup(const Workgroup& group, const u32* id) {
    Launch& launch = group.launch;
    memset(group.lds, MEMORY_POISON, launch.lds_size);
    memset(group.scratch, MEMORY_POISON, group.wave_count * group.scratch_per_wave());
    for (u32 number = 0; number < group.wave_count; number++) {
        start_wave(group, number, id);
    }
    for (u32 alive = group.wave_count; alive;) {
        memset(group.lds + launch.lds_size, 0, 2 * launch.lds_size);
        for (u32 turn = 0; turn < group.wave_count; turn++) {
            Wave& wave = group.waves[launch.backwards ? group.wave_count - 1 - turn : turn];
            if (wave.state == State::ended) {
                continue;
            }
            run_to_barrier(wave);
            alive -= wave.state == State::ended;
        }
    }
}

void run_grid(const Workgroup& group) {
    Launch& launch = group.launch;
    const u32* grid = launch.grid;
    u64 total = u64(grid[0]) * grid[1] * grid[2];
    for (u64 turn = 0; turn < total; turn++) {
        u64 index = launch.backwards ? total - 1 - turn : turn;
        u32* id = launch.fault_group;
        id[0] = index % grid[0];
        id[1] = index / grid[0] % grid[1];
        id[2] = index / grid[0] / grid[1];
        run_workgroup(group, id);
    }
}

}  // namespace

void fault(Wave& wave, const char* format, ...) {
    Launch& launch = *wave.launch;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(launch.fault, sizeof launch.fault, format, arguments);
    va_end(arguments);
    launch.fault_index = wave.next - 1 - launch.program;
    launch.fault_wave = wave.number;
    longjmp(escape, 1);
}

// A fault leaves its description in launch.fault.
extern "C" __attribute__((visibility("default"))) void rdna_run(Launch& launch) {
    u32 threads = launch.block[0] * launch.block[1] * launch.block[2];
    u32 wave_count = (threads + LANES - 1) / LANES;
    const Workgroup group = {
        .launch = launch,
        .threads = threads,
        .wave_count = wave_count,
        .waves = (Wave*)aligned_alloc(alignof(Wave), wave_count * sizeof(Wave)),
        .lds = (u8*)malloc(3 * launch.lds_size + 1),
        .scratch = (u8*)malloc(u64(wave_count) * LANES * launch.scratch_size + 1),
    };
    if (setjmp(escape) == 0) {
        run_grid(group);
    }
    free(group.waves);
    free(group.lds);
    free(group.scratch);
}

extern "C" __attribute__((visibility("default"))) void rdna_free_footprint(Launch& launch) {
    free(launch.lines);
    launch.lines = nullptr;
}
