// Turns a lane's address into host memory, or into a fault.
#pragma once

#include "operands.h"

// The upper halves of the flat addresses that stand for LDS and scratch.
constexpr u32 SHARED_APERTURE = 0x10000;
constexpr u32 PRIVATE_APERTURE = 0x20000;

inline const char* const VERBS[] = {"read", "write", "atomic update"};

// Makes wave.region the allocation that holds the whole access.
void find_region(Wave& wave, u64 address, u32 size, Access access);

// Reports the race that note_local_access suspects, unless it is a write that changes nothing.
void examine_race(Wave& wave, u32 address, u32 size, Access access, const u8* data);

inline u8* locate_global(Wave& wave, u64 address, u32 size, Access access) {
    const Region& region = wave.region;
    bool inside = address - region.start < region.size;
    inside &= address - region.start + size <= region.size;
    if (!inside || (access != READ && !region.writable)) [[unlikely]] {
        find_region(wave, address, size, access);
    }
    if (access != READ) {
        wave.launch->wrote = true;
    }
    if (wave.launch->record_footprint) [[unlikely]] {
        record_access(*wave.launch, address, size, access);
    }
    return region.bytes + (address - region.start);
}

template <int SIZE> INLINE inline void note_local_read(u8* readers, u8 self) {
    using Marks = u8 __attribute__((ext_vector_type(SIZE)));
    Marks reader = 0;
    memcpy(&reader, readers, SIZE);
    reader = reader == 0 ? Marks(self) : reader;
    memcpy(readers, &reader, SIZE);
}

// Between two barriers the waves run one after another. So a byte's first reader and its writer
// are all that a later wave needs to know.
template <int SIZE>
void note_local_access(Wave& wave, u32 address, Access access, const u8* data) {
    using Marks = u8 __attribute__((ext_vector_type(SIZE)));
    u8 self = wave.number + 1;
    Marks reader = 0;
    Marks writer = 0;
    memcpy(&reader, wave.lds.reader + address, SIZE);
    memcpy(&writer, wave.lds.writer + address, SIZE);

    auto conflict = (writer != 0) & ((writer & u8(~ATOMIC_WRITER)) != self);
    if (access == ATOMIC) {
        conflict &= (writer & ATOMIC_WRITER) == 0;
    }
    if (access != READ) {
        conflict |= (reader != 0) & (reader != self);
    }
    if (__builtin_reduce_or(conflict)) [[unlikely]] {
        examine_race(wave, address, SIZE, access, data);
    }

    if (access == READ) {
        note_local_read<SIZE>(wave.lds.reader + address, self);
    } else {
        writer =
            access == WRITE ? Marks(self) : (writer == 0 ? Marks(self) : writer) | ATOMIC_WRITER;
        memcpy(wave.lds.writer + address, &writer, SIZE);
    }
}

template <int SIZE>
inline u8* locate_local(Wave& wave, u32 address, Access access, const u8* data) {
    if (u64(address) + SIZE > wave.launch->lds_size) [[unlikely]] {
        fault(wave, "%s of %d bytes at LDS offset %d, outside the workgroup's %u bytes",
              VERBS[access], SIZE, i32(address), wave.launch->lds_size);
    }
    if (wave.launch->detect_lds_races) {
        note_local_access<SIZE>(wave, address, access, data);
    }
    return wave.lds.bytes + address;
}

inline u8* locate_scratch(Wave& wave, int lane, u32 address, u32 size, Access access) {
    u32 limit = wave.launch->scratch_size;
    if (u64(address) + size > limit) [[unlikely]] {
        fault(wave, "%s of %u bytes at scratch offset %d, outside the lane's %u bytes",
              VERBS[access], size, i32(address), limit);
    }
    return wave.scratch + u64(lane) * limit + address;
}

inline void check_flat_scratch(Wave& wave) {
    if (read_scalar<u64>(wave, {.index = FLAT_SCRATCH, .keep = ~0u}) != wave.scratch_address()) {
        fault(wave, "FLAT_SCRATCH does not point to the wave's scratch memory");
    }
}

// `data` is what a write is about to store.
template <int SIZE>
INLINE inline u8* locate(Wave& wave, Space space, int lane, u64 address, Access access,
                         const void* data = nullptr) {
    if (space == Space::flat) {
        u32 aperture = address >> 32;
        space = aperture == SHARED_APERTURE    ? Space::local
                : aperture == PRIVATE_APERTURE ? Space::scratch
                                               : Space::global;
    }
    switch (space) {
        case Space::local:
            return locate_local<SIZE>(wave, address, access, (const u8*)data);
        case Space::scratch:
            check_flat_scratch(wave);
            [[fallthrough]];
        case Space::buffer:
            return locate_scratch(wave, lane, address, SIZE, access);
        default:
            return locate_global(wave, address, SIZE, access);
    }
}
