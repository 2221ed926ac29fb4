// Rows of weights times rows of activations, by dot instructions.
//
// A *team* of 8, 16 or 32 neighbouring lanes shares a row of weights. In `matvec` it may also be
// several warps. The size of the team alone fixes the order of a sum, and every multiply-add is
// written out, so a result has the same bits whichever kernel computes it, beside whichever others.
#pragma once

struct Team {
    int lanes;

    INLINE_METHOD int lane() const { return thread_index() & (lanes - 1); }
    INLINE_METHOD int index() const { return thread_index() >> count_bits(lanes - 1); }
    INLINE_METHOD int per_block() const { return THREADS >> count_bits(lanes - 1); }

    // Sums over the team's lanes in this warp. Lane l ends with token l % TOKENS in sums[0].
    // Partners keep one token each and swap the others, so eight tokens take 9 exchanges, not 40.
    template <int TOKENS, int WEIGHTS>
    INLINE_METHOD void sum(float (&sums)[TOKENS][WEIGHTS], int tokens) const {
        static_assert(TOKENS <= 8);
        UNROLL for (int mask = 1; mask < TOKENS; mask *= 2) {
            const bool second = thread_index() & mask;
            UNROLL for (int t = 0; t < TOKENS; t += 2 * mask) {
                if (t >= tokens) continue;
                UNROLL for (int w = 0; w < WEIGHTS; w++) {
                    const float low = sums[t][w], high = sums[t + mask][w];
                    sums[t][w] = (second ? high : low) + exchange(second ? low : high, mask);
                }
            }
        }
        UNROLL for (int mask = TOKENS; mask < WARP; mask *= 2) {
            if (mask >= 8 && mask >= lanes) continue;
            UNROLL for (int w = 0; w < WEIGHTS; w++)
                sums[0][w] += exchange(sums[0][w], mask);
        }
    }

    // Of what `sum` gave each of its warps. The whole block must call it, and only once.
    template <int TOKENS, int WEIGHTS>
    INLINE_METHOD void sum_warps(float (&sums)[TOKENS][WEIGHTS]) const {
        SHARED float of_warp[WARPS][TOKENS][WEIGHTS];
        UNROLL for (int w = 0; w < WEIGHTS; w++) {
            if (lane_index() < TOKENS) of_warp[warp_index()][lane_index()][w] = sums[0][w];
            sums[0][w] = 0.0f;
        }
        barrier();
        const int warps = lanes / WARP;
        for (int warp = index() * warps; warp < (index() + 1) * warps; warp++) {
            UNROLL for (int w = 0; w < WEIGHTS; w++)
                sums[0][w] += of_warp[warp][lane_index() % TOKENS][w];
        }
    }
};

// `quantize_quad`, for a pair's result. Several of those may make up a row.
template <class Args>
INLINE void quantize_result(const Args& a, const Quad& quad, u32 pair, int column, bool inside) {
    const u32 row = a.joined == 1 ? pair : pair / a.joined;
    const Q8Row codes = Q8Row::at(a.quantized, a.joined * a.rows, row);
    quantize_quad(quad, codes, (pair - row * a.joined) * a.rows + column, inside);
}

// Where every token has the codes of a slice's runs and the terms of its first, in bytes from its
// start. Settled, they are worked out once and not for each token, which saves a tenth of the
// instructions.
struct SlicePlace {
    u32 codes[2], terms;

    template <class F, int TOKENS>
    INLINE_METHOD static SlicePlace of(int slice, int columns) {
        const auto kept = [](u32 place) { return TOKENS == 1 ? place : settled(place); };
        const u32 start = F::run_start(slice, 0), first = kept(Q8Row::place_of(start, columns));
        const u32 second = CACHE_HAS_BANKS ? kept(first ^ F::run_start(0, 1)) : first;
        return {{first, second}, kept(columns + start / 16 * sizeof(RunTerms))};
    }
};

// sums[w] += runs[w] . the same run of `x`
template <class F, int WEIGHTS>
INLINE void add_runs(float (&sums)[WEIGHTS], const Run (&runs)[WEIGHTS], Q8Row x, SlicePlace place,
                     int run) {
    const int offset = F::run_start(0, run);
    const Words<4> codes = load_changing(x.codes + place.codes[run] + !CACHE_HAS_BANKS * offset);
    const auto* first_terms = reinterpret_cast<const RunTerms*>(x.codes + place.terms);
    const auto terms = __builtin_bit_cast(RunTerms, load_changing<2>(first_terms + offset / 16));
    UNROLL for (int w = 0; w < WEIGHTS; w++) {
        int dot = 0;
        UNROLL for (int i = 0; i < 4; i++)
            dot = dot4(runs[w].codes.at[i], codes.at[i], dot);
        sums[w] = fma_f(runs[w].scale * terms.scale, float(dot), sums[w]);
        if (F::ZERO || F::HAS_MINIMUM) sums[w] = fma_f(-run_offset<F>(runs[w]), terms.sum, sums[w]);
    }
}

template <int N>
INLINE float dot_floats(const float (&weights)[N], const Words<N>& values) {
    float dot = 0.0f;
    UNROLL for (int i = 0; i < N; i++)
        dot = fma_f(weights[i], bits_float(values.at[i]), dot);
    return dot;
}

// sums[t][w] += weights[w] . the N values of input(t) from `column`
template <int TOKENS, int WEIGHTS, int N, class Input>
INLINE void add_floats(float (&sums)[TOKENS][WEIGHTS], const float (&weights)[WEIGHTS][N],
                       Input input, int tokens, int column) {
    UNROLL for (int t = 0; t < TOKENS; t++) {
        if (t >= tokens) continue;
        const Words<N> values = load_changing<N>(input(t).values + column);
        UNROLL for (int w = 0; w < WEIGHTS; w++)
            sums[t][w] += dot_floats(weights[w], values);
    }
}

// One slice or octet of each row of weights, decoded once, times the same columns of each token.
template <class F, class Row, int TOKENS, int WEIGHTS, class Input>
INLINE void add_piece(float (&sums)[TOKENS][WEIGHTS], const typename F::Packed (&packed)[WEIGHTS],
                      int piece, Input input, int tokens, int columns) {
    if constexpr (Row::QUANTIZED) {
        Run runs[2][WEIGHTS];
        UNROLL for (int i = 0; i < 2 * WEIGHTS; i++)
            runs[i % 2][i / 2] = F::decode(packed[i / 2], piece, i % 2);
        const SlicePlace place = SlicePlace::of<F, TOKENS>(piece, columns);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            if (t >= tokens) continue;
            UNROLL for (int r = 0; r < 2; r++)
                add_runs<F>(sums[t], runs[r], input(t), place, r);
        }
    } else if constexpr (F::QUANTIZED) {
        UNROLL for (int r = 0; r < 2; r++) {
            float weights[WEIGHTS][16];
            UNROLL for (int w = 0; w < WEIGHTS; w++) {
                const Run run = F::decode(packed[w], piece, r);
                UNROLL for (int i = 0; i < 16; i++)
                    weights[w][i] = run_value<F>(run, i);
            }
            add_floats(sums, weights, input, tokens, F::run_start(piece, r));
        }
    } else {
        float weights[WEIGHTS][8];
        UNROLL for (int i = 0; i < 8 * WEIGHTS; i++)
            weights[i / 8][i % 8] = F::decode(packed[i / 8], i % 8);
        add_floats(sums, weights, input, tokens, 8 * piece);
    }
}

// With no branch.
template <int TOKENS, int WEIGHTS, class Change>
INLINE void change_if(bool condition, float (&sums)[TOKENS][WEIGHTS], Change change) {
    float changed[TOKENS][WEIGHTS];
    UNROLL for (int i = 0; i < TOKENS * WEIGHTS; i++)
        changed[i / WEIGHTS][i % WEIGHTS] = sums[i / WEIGHTS][i % WEIGHTS];
    change(changed);
    UNROLL for (int t = 0; t < TOKENS; t++) {
        UNROLL for (int w = 0; w < WEIGHTS; w++)
            sums[t][w] = condition ? changed[t][w] : sums[t][w];
    }
}

struct Nothing {
    INLINE_METHOD void operator()() const {}
};

// Leaves weights[w] . input(l % TOKENS) in sums[0][w] of the team's lane l, for the first `tokens`
// inputs. The whole warp must call it. A lane that has any piece calls `ready` once, when it has
// asked for its first weights and for no input.
template <class F, class Row, int MOST_AHEAD = 2, int TOKENS, int WEIGHTS, class Input,
          class Ready = Nothing>
INLINE void dot_rows(Team team, const WeightRow<F> (&weights)[WEIGHTS], Input input, int tokens,
                     int columns, float (&sums)[TOKENS][WEIGHTS], Ready ready = {}) {
    // Decode is bound by the latency of memory, so a lane asks for two pieces before it waits, if
    // they fit in the registers that four blocks leave it. On an H200, more blocks beat more
    // pieces.
    constexpr bool FIT = WEIGHTS * sizeof(typename F::Packed) <= 64 && TOKENS <= 2;
    constexpr int AHEAD = FIT && F::QUANTIZED == Row::QUANTIZED ? MOST_AHEAD : 1;
    const int pieces = columns / (F::QUANTIZED ? 32 : 8);
    _Pragma("unroll 1") for (int first = team.lane(); first < pieces; first += AHEAD * team.lanes) {
        typename F::Packed packed[AHEAD][WEIGHTS];
        UNROLL for (int i = 0; i < AHEAD; i++) {
            // Not under a branch, at whose end an unaligned load would wait to shift its words.
            const int piece = lesser(first + i * team.lanes, pieces - 1);
            UNROLL for (int w = 0; w < WEIGHTS; w++)
                packed[i][w] = F::fetch(weights[w], piece);
        }
        if (first < team.lanes) ready();
        UNROLL for (int i = 0; i < AHEAD; i++) {
            const int piece = first + i * team.lanes;
            // The compiler sinks a piece's loads into any branch around its use. So the first
            // has none, and a piece that is quick to multiply is multiplied even past the end.
            const auto add = [&](float (&to)[TOKENS][WEIGHTS], int which) {
                add_piece<F, Row>(to, packed[i], which, input, tokens, columns);
            };
            if (i > 0 && !F::QUANTIZED) {
                change_if(piece < pieces, sums,
                          [&](auto& to) { add(to, lesser(piece, pieces - 1)); });
            } else if (i == 0 || piece < pieces) {
                add(sums, piece);
            }
        }
    }
    team.sum(sums, tokens);
}
