// A row of activations in 8 bits, as a GPU keeps it.
#pragma once

// A dot product scales each run of 16 values by itself, so a scale for each run costs nothing, and
// rounds an eighth less than one for every 32.
struct RunTerms {
    float scale;
    float sum;  // of the decoded values, with which a weight format's offset costs one product
};

// The codes, and then the terms of every run.
struct Q8Row {
    static constexpr bool QUANTIZED = true;
    i8* codes;
    RunTerms* terms;

    INLINE_METHOD static Q8Row at(const void* rows, int columns, int index) {
        i8* codes =
            static_cast<i8*>(const_cast<void*>(rows)) + i64(index) * (columns + columns / 2);
        return {codes, reinterpret_cast<RunTerms*>(codes + columns)};
    }

    // Where a column's code lies. Eight lanes read every other run of two lines, in one of several
    // patterns. With the runs of each second line in reverse, no two of them share a bank.
    INLINE_METHOD static u32 place_of(u32 column, u32 columns) {
        const bool reversed = CACHE_HAS_BANKS && (column & 128) && columns % 256 == 0;
        return reversed ? column ^ 0x70 : column;
    }

    INLINE_METHOD i8* code_at(int column) const {
        return codes + place_of(column, reinterpret_cast<i8*>(terms) - codes);
    }

    INLINE_METHOD const void* start() const { return codes; }
};
