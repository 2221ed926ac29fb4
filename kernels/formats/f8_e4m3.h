#pragma once
#include "formats/e4m3.h"

struct F8_E4M3 : FloatFormat {
    using Block = u8;
    using Packed = Words<2>;

    INLINE_METHOD static Packed fetch(const u8* row, int octet) {
        return load<2, 8>(row + 8 * octet);
    }

    INLINE_METHOD static float decode(const Packed& packed, int index) {
        return e4m3_times(1.0f, packed, index);
    }
};
