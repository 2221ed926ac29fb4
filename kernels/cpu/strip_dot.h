// Rows of weights times a few rows of activations, for the formats that are read in strips.
#pragma once
#include "cpu/strip_groups.h"
#include "cpu/strip_nibbles.h"
#include "cpu/strip_readers.h"
#ifdef HAS_WORD_SHUFFLES
#include "cpu/strip_register_entries.h"
#else
#include "cpu/strip_whole_entries.h"
#endif

// Reads the spans from `first` to before `end`, in up to PARTS streams.
template <class F>
struct SpanReader {
    using Block = typename F::Block;

    static constexpr int PARTS = READ_STREAMS;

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

    static constexpr int PARTS = 1;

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

// One token's strips, at every `stride` spans of `inputs`.
template <class F>
OUTLINE void order_inputs(Q8Row x, int spans, StripInputs (*inputs)[SPAN_STRIPS], int stride) {
    _Pragma("nounroll") for (int span = 0; span < spans; span++) {
        UNROLL for (int strip = 0; strip < SPAN_STRIPS; strip++)
            inputs[stride * span][strip] = strip_inputs<F>(x, span, strip);
    }
}

// A row of small blocks may end with less than a span. Half of one or more is read as a whole span
// that overlaps the one before it, and has zeros for the inputs that they share.
INLINE bool ends_with_overlap(int columns) {
    return columns > SPAN_VALUES && columns % SPAN_VALUES >= SPAN_VALUES / 2;
}

template <class F>
OUTLINE void order_overlap(Q8Row x, int columns, StripInputs (*inputs)[SPAN_STRIPS]) {
    const int first = columns - SPAN_VALUES, rest = columns % SPAN_VALUES;
    i8 codes[SPAN_VALUES] = {};
    __builtin_memcpy(codes + SPAN_VALUES - rest, x.codes + columns - rest, rest);
    order_inputs<F>({codes, x.scales + first / 32}, 1, inputs, 1);
}

// Any other rest, which starts at `blocks`, is read a block at a time.
template <class F>
OUTLINE float dot_rest(const typename F::Block* blocks, const Q8Row& x, int columns) {
    const int done = columns / SPAN_VALUES * SPAN_VALUES;
    const Q8Row rest = {x.codes + done, x.scales + done / 32, x.sums + done / 16};
    TaskSums sums;
    dot_row<F, 1>(reinterpret_cast<const u8*>(blocks), &rest, columns - done, &sums, 0, nullptr);
    return sums[0];
}

// One token's sums, with their lanes still apart. A row of few spans would wait for their addition.
using RowPartials = Floats8[MAX_TASK_ROWS];

OUTLINE void sum_partials(RowPartials& partials, int count, TaskSums& out) {
    for (int i = count; i % 8; i++) partials[i] = 0.0f;
    for (int first = 0; first < count; first += 8) write(out + first, sum_each(partials + first));
}

// With a TOKENS of 0, `tokens` counts them, and their sums stay in memory.
template <class F, int TOKENS>
OUTLINE void dot_strips(const u8* matrix, int first, int count, const Q8Row* x, int tokens,
                        int columns, TaskSums* out) {
    using Block = typename F::Block;
    constexpr int SPAN_BLOCKS = SPAN_VALUES / F::BLOCK_VALUES, MOST = TOKENS ? TOKENS : DOT_TOKENS;
    if (TOKENS) tokens = TOKENS;
    __builtin_assume(tokens > 0);
    const bool overlaps = SPAN_BLOCKS > 1 && ends_with_overlap(columns);
    const int whole = columns / SPAN_VALUES, spans = whole + overlaps;
    auto rows = row_streams<F, SpanReader<F>::PARTS>(matrix, first, count, columns);
    StripInputs inputs[MOST * MAX_COLUMNS / SPAN_VALUES][SPAN_STRIPS];  // by span, then token
    _Pragma("nounroll") for (int t = 0; t < tokens; t++) {
        order_inputs<F>(x[t], whole, inputs + t, tokens);
        if (overlaps) order_overlap<F>(x[t], columns, inputs + tokens * whole + t);
    }

    const auto blocks_of = [&](int i) {
        return reinterpret_cast<const Block*>(matrix_row<F>(matrix, columns, first + i));
    };
    const auto for_each_token = [&](const auto& body) INLINE_METHOD {
        _Pragma("unroll(TOKENS ? TOKENS : 1)") for (i64 t = 0; t < tokens; t++) body(t);
    };
    RowPartials partials[MOST];
    Floats sums[MOST] = {};
    SpanReader<F> reader(blocks_of(0), blocks_of(count));
    rows.for_each_row([&](int i) INLINE_METHOD {
        const Block *blocks = blocks_of(i), *last_span = blocks_of(i + 1) - SPAN_BLOCKS;
        for (i64 span = 0; span < spans; span++, blocks += SPAN_BLOCKS) {
            if (SPAN_BLOCKS > 1) blocks = lesser(blocks, last_span);
            rows.template read_ahead<SPAN_BLOCKS * sizeof(Block)>(
                reinterpret_cast<const u8*>(blocks));
            reader.for_each_strip(blocks, [&](int strip, const auto& weights) INLINE_METHOD {
                for_each_token([&](i64 t) INLINE_METHOD {
                    sums[t] = add_strip<F>(sums[t], weights, inputs[tokens * span + t][strip]);
                });
            });
        }
        for_each_token([&](i64 t) INLINE_METHOD {
            partials[t][i] = eight_lanes(sums[t]);
            sums[t] = 0.0f;
        });
        if constexpr (SPAN_BLOCKS > 1) {
            if (spans * SPAN_VALUES >= columns) return;
            for_each_token([&](i64 t) { partials[t][i].x += dot_rest<F>(blocks, x[t], columns); });
        }
    });
    for_each_token([&](i64 t) { sum_partials(partials[t], count, out[t]); });
}

// Takes the place of the one in dot.h.
template <ReadInStrips F, class Row, int TOKENS>
    requires Row::QUANTIZED
INLINE void dot_tokens(const u8* matrix, int first, int count, const Row* x, int columns,
                       TaskSums* out) {
    dot_strips<F, TOKENS>(matrix, first, count, x, TOKENS, columns, out);
}

// A codebook is read once for all tokens. On Zen 3, IQ2_XXS is then 16 to 27% faster at 3, 5 and 8
// tokens than in fours, where formats without one gain as much at some counts as they lose at 4.
template <ReadInStrips F, class Row>
    requires Row::QUANTIZED && StripReader<F>::HAS_CODEBOOK
OUTLINE void dot_rows(const u8* matrix, int first, int count, const Row* x, int tokens, int columns,
                      TaskSums* out) {
    const auto dot = tokens == 1   ? dot_strips<F, 1>
                     : tokens == 2 ? dot_strips<F, 2>
                                   : dot_strips<F, 0>;
    dot(matrix, first, count, x, tokens, columns, out);
}

// Q8_0 has nothing to unpack, and would gain nothing from strips. But it is read a span at a time,
// so that one product makes the scales of eight blocks.
struct Q8_0Span : QuantizedFormat {
    struct Block {
        Q8_0::Block blocks[SPAN_VALUES / Q8_0::BLOCK_VALUES];
    };

    static constexpr int BLOCK_VALUES = SPAN_VALUES;
    static constexpr bool SIGNED = true;
};

INLINE void read_block(const Q8_0Span::Block& span, auto use) {
    Vector<u16, 8> scales;
    UNROLL for (int i = 0; i < 8; i++)
        scales[i] = span.blocks[i].scale;
    use(read_halves<8>(&scales), 0.0f,
        [&](int group) { return read<Ints8>(span.blocks[group].codes); });
}

template <class F, class Row, int TOKENS>
    requires(__is_same(F, Q8_0) && Row::QUANTIZED)
OUTLINE void dot_tokens(const u8* matrix, int first, int count, const Row* x, int columns,
                        TaskSums* out) {
    Row own[TOKENS];  // which no store can alias
    __builtin_memcpy(own, x, sizeof own);
    auto rows = row_streams<F>(matrix, first, count, columns);
    rows.for_each_row([&](int i) INLINE_METHOD {
        const u8* row = matrix_row<F>(matrix, columns, first + i);
        dot_row<Q8_0Span, TOKENS>(row, own, columns, out, i, &rows);
        if (columns % SPAN_VALUES == 0) return;
        const auto* rest = reinterpret_cast<const Q8_0Span::Block*>(row) + columns / SPAN_VALUES;
        for (int t = 0; t < TOKENS; t++) out[t][i] += dot_rest<F>(rest->blocks, x[t], columns);
    });
}
