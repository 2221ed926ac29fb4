// Rows of weights times one row of activations, for the formats that are read in strips.
#pragma once
#include "cpu/strip_readers.h"
#ifdef HAS_WORD_SHUFFLES
#include "cpu/strip_register_entries.h"
#else
#include "cpu/strip_whole_entries.h"
#endif

// Reads the spans from `first` to before `end`, which must be asked for in order.
template <class F>
struct SpanReader {
    using Block = typename F::Block;

    INLINE_METHOD SpanReader(const Block* first, const Block* end) {}

    // Calls use(strip, its weights).
    INLINE_METHOD void for_each_strip(const Block* span, const auto& use) {
        UNROLL for (int strip = 0; strip < SPAN_STRIPS; strip++)
            use(strip, StripReader<F>::decode(span, strip));
    }
};

// A load has to wait long for a vector's store, so indices are stored two spans ahead.
template <class F>
    requires requires { StripReader<F>::indices; }
struct SpanReader<F> {
    using Block = typename F::Block;

    const Block* last;
    decltype(StripReader<F>::indices(*last)) indices[2];
    u32 turn = 0;

    INLINE_METHOD SpanReader(const Block* first, const Block* end) : last(end - 1) {
        indices[0] = StripReader<F>::indices(*first);
        indices[1] = StripReader<F>::indices(first == last ? *first : first[1]);
    }

    INLINE_METHOD void for_each_strip(const Block* span, const auto& use) {
        const u16* own = reinterpret_cast<const u16*>(indices + turn);
        UNROLL for (int strip = 0; strip < SPAN_STRIPS; strip++)
            use(strip, StripReader<F>::decode(span, strip, own));
        indices[turn] = StripReader<F>::indices(last - span < 2 ? *last : span[2]);
        turn ^= 1;
    }
};

// Takes the place of the one in dot.h.
template <class F, class Row>
    requires ReadInStrips<F> && Row::QUANTIZED
OUTLINE void dot_rows(const u8* matrix, int first, int count, Row x, int columns, float* out) {
    using Block = typename F::Block;
    constexpr int SPAN_BLOCKS = SPAN_VALUES / F::BLOCK_VALUES;
    const int spans = columns / SPAN_VALUES;
    StripInputs inputs[MAX_COLUMNS / SPAN_VALUES][SPAN_STRIPS];
    _Pragma("nounroll") for (int span = 0; span < spans; span++) {
        UNROLL for (int strip = 0; strip < SPAN_STRIPS; strip++)
            inputs[span][strip] = strip_inputs<F>(x, span, strip);
    }

    const auto blocks_of = [&](int i) {
        return reinterpret_cast<const Block*>(matrix_row<F>(matrix, columns, first + i));
    };
    SpanReader<F> reader(blocks_of(0), blocks_of(count));
    for (int i = 0; i < count; i++) {
        const Block* blocks = blocks_of(i);
        Floats sums = 0.0f;
        for (int span = 0; span < spans; span++, blocks += SPAN_BLOCKS) {
            prefetch_past<SPAN_BLOCKS * sizeof(Block)>(reinterpret_cast<const u8*>(blocks), 0);
            reader.for_each_strip(blocks, [&](int strip, const auto& weights) INLINE_METHOD {
                sums = add_strip<F>(sums, weights, inputs[span][strip]);
            });
        }
        out[i] = sum_lanes(sums);
        // A row of small blocks may end with less than a span.
        if constexpr (SPAN_BLOCKS > 1) {
            const int done = spans * SPAN_VALUES;
            if (done == columns) continue;
            const Q8Row rest = {x.codes + done, x.scales + done / 32, x.sums + done / 16};
            out[i] += dot_row<F>(reinterpret_cast<const u8*>(blocks), rest, columns - done);
        }
    }
}
