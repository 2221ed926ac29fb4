// Reads for all 32 lanes at once, which is several times as fast as locating each lane's bytes.
// If some lane may be at fault, these return false, and leave the verdict to `locate`.
#pragma once

#include "address.h"

// Whether SIZE bytes at each address lie within the `size` bytes at `start`.
template <int SIZE, class T> INLINE inline bool all_inside(const T* addresses, T start, T size) {
    T signs = 0;
    for (int lane = 0; lane < LANES; lane++) {
        T offset = addresses[lane] - start;
        signs |= offset | (size - SIZE - offset);
    }
    return !(signs >> (8 * sizeof(T) - 1));
}

template <int SIZE> void record_reads(Launch& launch, const u64* addresses) {
    u64 start = addresses[0];
    u64 end = start;
    for (int lane = 0; lane < LANES; lane++) {
        if (addresses[lane] != end && addresses[lane] + SIZE != end) {
            record_access(launch, start, end - start, READ);
            start = addresses[lane];
        }
        end = addresses[lane] + SIZE;
    }
    record_access(launch, start, end - start, READ);
}

template <int SIZE> INLINE inline bool read_global(Wave& wave, const u64* addresses, u8* values) {
    if (addresses[0] - wave.region.start >= wave.region.size) {
        find_region(wave, addresses[0], SIZE, READ);
    }
    const Region region = wave.region;
    if (!all_inside<SIZE>(addresses, region.start, region.size)) {
        return false;
    }
    if (wave.launch->record_footprint) {
        record_reads<SIZE>(*wave.launch, addresses);
    }
    for (int lane = 0; lane < LANES; lane++) {
        memcpy(values + SIZE * lane, region.bytes + (addresses[lane] - region.start), SIZE);
    }
    return true;
}

template <int SIZE> INLINE inline bool read_local(Wave& wave, const u64* addresses, u8* values) {
    using Marks = u8 __attribute__((ext_vector_type(SIZE)));
    u32 offsets[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        offsets[lane] = addresses[lane];
    }
    if (!all_inside<SIZE>(offsets, 0u, wave.launch->lds_size)) {
        return false;
    }
    const LocalMemory lds = wave.lds;
    const u8 self = wave.number + 1;
    Marks conflict = 0;
    Marks unread = 0;
    for (int lane = 0; lane < LANES; lane++) {
        Marks reader = 0;
        Marks writer = 0;
        memcpy(&reader, lds.reader + offsets[lane], SIZE);
        memcpy(&writer, lds.writer + offsets[lane], SIZE);
        memcpy(values + SIZE * lane, lds.bytes + offsets[lane], SIZE);
        conflict |= Marks(writer != self) & writer;
        unread |= Marks(reader == 0);
    }
    if (__builtin_reduce_or(conflict)) {
        return false;
    }
    if (__builtin_reduce_or(unread)) {
        for (int lane = 0; lane < LANES; lane++) {
            if (lane == 0 || offsets[lane] != offsets[lane - 1]) {
                note_local_read<SIZE>(lds.reader + offsets[lane], self);
            }
        }
    }
    return true;
}
