// Reading ahead of the weights, which come from memory.
#pragma once

constexpr int CACHE_LINE = 64;

// To the L2 cache.
INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }

template <int BYTES>
INLINE void prefetch_bytes(const u8* start) {
    UNROLL for (int line = 0; line < BYTES; line += CACHE_LINE)
        __builtin_prefetch(start + line);
}

// Rows are read in order and once, but the hardware stops reading ahead at the end of each page.
template <int BYTES>
INLINE void prefetch_past(const u8* start, i64 pieces) {
    constexpr int DISTANCE = 2048;
    prefetch_bytes<BYTES>(start + pieces * BYTES + DISTANCE);
}

// On Zen 3, one token of Q4_K is 15% faster from two places than from one, and of Q6_K 30%. Four
// are no faster for one token, and 5 to 10% slower for more. On a Xeon, four are faster than two,
// and eight no faster than four.
constexpr int READ_STREAMS = LANES == 16 ? 4 : 2;

// Rows that are read in so many parts, which take turns a row at a time.
//
// Each turn prefetches the next, and spreads that over the parts piece by piece. A Xeon then
// decodes a tenth faster than when each row prefetches only its own part. Small pieces are not
// spread.
template <int PARTS = READ_STREAMS>
class RowStreams {
public:
    // It prefetches the first turn.
    INLINE_METHOD RowStreams(const u8* first_row, const u8* second_row, int count)
        : start(first_row),
          row_bytes(second_row - first_row),
          count(count),
          turns(ceil_div(count, PARTS)),
          part_bytes(turns * row_bytes) {
        const i64 first_bytes = lesser(row_bytes + LEAD, part_bytes);
        _Pragma("nounroll") for (i64 line = 0; line < first_bytes; line += CACHE_LINE) {
            UNROLL for (int part = 0; part < PARTS; part++)
                __builtin_prefetch(start + part * part_bytes + line);
        }
    }

    // Calls body(i), which is to call `read_ahead` for each piece of row i.
    INLINE_METHOD void for_each_row(const auto& body) {
        _Pragma("nounroll") for (int turn = 0; turn < turns; turn++) {
            ahead = start + (turn + 1) * row_bytes + LEAD;
            pieces = 0;
            _Pragma("nounroll") for (int i = turn; i < count; i += turns) body(i);
        }
    }

    template <int BYTES>
    INLINE_METHOD void read_ahead(const u8* piece) {
        if (BYTES < LEAST_SPREAD_BYTES) return prefetch_past<BYTES>(piece, 0);
        prefetch_bytes<BYTES>(ahead + pieces % PARTS * part_bytes + pieces / PARTS * BYTES);
        pieces++;
    }

private:
    // Spreading costs a few instructions a piece. On Zen 3, Q8_0's pieces of 272 bytes gain 5% by
    // it, most smaller ones lose about 4%, and int8's of 32 bytes lose 10%.
    static constexpr int LEAST_SPREAD_BYTES = PARTS > 2 ? CACHE_LINE : 4 * CACHE_LINE;
    static constexpr int LEAD = 1024;  // bytes, beyond the next row

    const u8* start;
    i64 row_bytes;
    int count, turns;
    i64 part_bytes;
    const u8* ahead = start;
    u64 pieces = 0;  // that this turn has prefetched
};
