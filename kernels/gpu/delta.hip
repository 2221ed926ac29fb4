// The gated delta rule in floats. Each row of a head's state evolves by itself, so the rows run in
// parallel: a few lanes keep one in registers, and take it through the tokens in order.
#pragma once

constexpr int STATE_LANES = 8;                     // that share a row
constexpr int STATE_ROWS = THREADS / STATE_LANES;  // that a block takes at once
static_assert(MAX_DELTA_DIM == 4 * WARP && STATE_ROWS == WARP && STATE_ROWS == DELTA_BLOCK_ROWS);

using StateShare = RowShare<STATE_LANES, MAX_DELTA_DIM / (4 * STATE_LANES)>;

// A head that a warp holds has a quad in each lane, and zeros past its end.
INLINE Quad head_quad(const float* head, int head_dim) {
    return 4 * lane_index() < head_dim ? Quad::load_from(head + 4 * lane_index()) : Quad{};
}

INLINE float head_squares(const Quad& quad) {
    float squares = 0.0f;
    UNROLL for (int i = 0; i < 4; i++)
        squares += quad.at[i] * quad.at[i];
    return reduce_lanes<Sum>(squares);
}

// One head of the channels for a span's tokens, after the convolution and its norm. Tokens past
// the span's end are zeros. No load is under a branch, so that all are in flight together.
template <int TOKENS>
struct MixedHeads {
    Quad tokens[TOKENS];

    INLINE_METHOD static MixedHeads of(const DeltaArgs& a, int first_token, int any_head) {
        constexpr int EARLIER = CONVOLUTION_TAPS - 1;
        static_assert(CONVOLUTION_TAPS == 4, "a channel's taps are a quad");
        const bool inside = 4 * lane_index() < a.head_dim;
        const int channel = any_head * a.head_dim + (inside ? 4 * lane_index() : 0);
        const int position = a.places->position;
        Quad taps[4], inputs[EARLIER + TOKENS];
        UNROLL for (int i = 0; i < 4; i++)
            taps[i] = Quad::load_from(a.taps + CONVOLUTION_TAPS * (channel + i));
        UNROLL for (int t = 0; t < EARLIER + TOKENS; t++) {
            const int token = lesser(first_token + t - EARLIER, a.tokens - 1);
            const int row = token < 0 ? u32(position + token) % CONVOLUTION_TAPS : token;
            const float* rows = token < 0 ? a.ring : a.inputs;
            inputs[t] = Quad::load_from(rows + i64(row) * delta_channels(a) + channel);
        }
        UNROLL for (int t = 0; t < EARLIER; t++) {
            if (position + first_token + t < EARLIER) inputs[t] = {};
        }

        MixedHeads mixed;
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const bool present = inside && first_token + t < a.tokens;
            Quad& quad = mixed.tokens[t];
            UNROLL for (int i = 0; i < 4; i++) {
                float sum = 0.0f;
                UNROLL for (int tap = 0; tap < CONVOLUTION_TAPS; tap++)
                    sum += taps[i].at[tap] * inputs[t + tap].at[i];
                quad.at[i] = present ? sum * sigmoid(sum) : 0.0f;
            }
        }
        if (any_head >= 2 * a.key_heads) return mixed;
        UNROLL for (Quad& quad : mixed.tokens) {
            const float scale = mixed_scale(a, any_head, head_squares(quad));
            UNROLL for (int i = 0; i < 4; i++)
                quad.at[i] *= scale;
        }
        return mixed;
    }
};

// What multiplies a head's result after its norm.
struct HeadGate {
    Quad gate, gain;

    INLINE_METHOD static HeadGate fetch(const DeltaArgs& a, int token, int head) {
        const float* gates = a.gates + (i64(token) * a.heads + head) * a.head_dim;
        return {head_quad(gates, a.head_dim), head_quad(a.gain, a.head_dim)};
    }

    INLINE_METHOD float at(const DeltaArgs& a, int i) const {
        return gain.at[i] * ((a.sigmoid_gates ? 1.0f : gate.at[i]) * sigmoid(gate.at[i]));
    }
};

INLINE void finish_head(const DeltaArgs& a, int token, int head, Quad quad, const HeadGate& gate) {
    const int columns = a.heads * a.head_dim;
    const i64 start = i64(token) * columns + head * a.head_dim;
    const float inverse = 1.0f / sqrt_f(head_squares(quad) / a.head_dim + a.epsilon);
    UNROLL for (int i = 0; i < 4; i++)
        quad.at[i] *= inverse * gate.at(a, i);
    const int dimension = 4 * lane_index();
    const bool inside = dimension < a.head_dim;
    if (inside) quad.store_to(a.out + start + dimension);
    if (!a.quantized) return;
    const int column = head * a.head_dim + dimension;
    quantize_quad(quad, Q8Row::at(a.quantized, columns, token), column, inside);
}

// One row of a head's state. Rows past the head's end are zeros, and are not stored.
struct StateRow {
    StateShare share;

    INLINE_METHOD static float* address(const DeltaArgs& a, int head, int row) {
        return a.state + (i64(head) * a.head_dim + row) * a.head_dim;
    }

    INLINE_METHOD static StateRow load_from(const DeltaArgs& a, int head, int row) {
        return {StateShare::load_from(address(a, head, row), row < a.head_dim ? a.head_dim : 0)};
    }

    INLINE_METHOD void store_to(const DeltaArgs& a, int head, int row) const {
        UNROLL for (int q = 0; q < MAX_DELTA_DIM / (4 * STATE_LANES); q++) {
            const int column = StateShare::column(q);
            if (row >= a.head_dim || column >= a.head_dim) continue;
            share.quads[q].store_to(address(a, head, row) + column);
        }
    }

    INLINE_METHOD void fade(const Quad* decays) {
        UNROLL for (int q = 0; q < MAX_DELTA_DIM / (4 * STATE_LANES); q++) {
            const Quad quad = decays[StateShare::column(q) / 4];
            UNROLL for (int i = 0; i < 4; i++)
                share.quads[q].at[i] *= quad.at[i];
        }
    }

    // Writes one token, and returns what its query then finds. Both are in shared memory.
    INLINE_METHOD float advance(const Quad* query_quads, const Quad* key_quads, float value,
                                DeltaRates rates) {
        StateShare query, key;
        UNROLL for (int q = 0; q < MAX_DELTA_DIM / (4 * STATE_LANES); q++) {
            query.quads[q] = query_quads[StateShare::column(q) / 4];
            key.quads[q] = key_quads[StateShare::column(q) / 4];
        }
        const float change = rates.strength * (value - rates.decay * share.dot(key));
        UNROLL for (int i = 0; i < MAX_DELTA_DIM / STATE_LANES; i++)
            share[i] = rates.decay * share[i] + change * key[i];
        return share.dot(query);
    }
};

// A head's decays for each channel, as a warp holds them.
INLINE Quad decay_quad(const DeltaArgs& a, int token, int head) {
    if (token >= a.tokens || 4 * lane_index() >= a.head_dim) return {};
    Quad quad = head_quad(a.alphas + (i64(token) * a.heads + head) * a.head_dim, a.head_dim);
    UNROLL for (int i = 0; i < 4; i++)
        quad.at[i] = channel_decay(a, head, 4 * lane_index() + i, quad.at[i]);
    return quad;
}

template <bool CHANNELS>
INLINE DeltaRates token_rates(const DeltaArgs& a, int head, float alpha, float beta) {
    return CHANNELS ? DeltaRates{1.0f, sigmoid(beta)} : DeltaRates::of(a, head, alpha, beta);
}

// Grid: tokens x 3.
INLINE void join_channels(const JoinChannelsArgs& a) {
    const float* part = block_y() == 0 ? a.queries : block_y() == 1 ? a.keys : a.values;
    const float* from = part + i64(block_x()) * a.columns;
    float* to = a.out + (3 * i64(block_x()) + block_y()) * a.columns;
    for (int column = 4 * thread_index(); column < a.columns; column += 4 * THREADS) {
        Quad::load_from(from + column).store_to(to + column);
    }
}

// Grid: tokens x groups of WARPS heads of the channels.
INLINE void delta_mix(const DeltaMixArgs& args) {
    const DeltaArgs a = span_alone(args, 0);
    const int any_head = block_y() * WARPS + warp_index();
    if (any_head >= channel_heads(a)) return;
    const Quad quad = MixedHeads<1>::of(a, block_x(), any_head).tokens[0];
    float* out = a.mixed + (i64(block_x()) * channel_heads(a) + any_head) * a.head_dim;
    if (4 * lane_index() < a.head_dim) quad.store_to(out + 4 * lane_index());
}

// What a warp fetches of one token for its block, a value in each lane.
struct StagedToken {
    Quad query, key;
    float value, alpha, beta;

    INLINE_METHOD static StagedToken fetch(const DeltaArgs& a, int token, int head, int first_row) {
        if (token >= a.tokens) return {};
        const DeltaSources sources = DeltaSources::of(a, head);
        const float* channels = a.mixed + i64(token) * delta_channels(a);
        const int row = first_row + lane_index();
        return {head_quad(channels + sources.query * a.head_dim, a.head_dim),
                head_quad(channels + sources.key * a.head_dim, a.head_dim),
                row < a.head_dim ? channels[sources.value * a.head_dim + row] : 0.0f,
                a.alphas[i64(token) * a.heads + head], a.betas[i64(token) * a.heads + head]};
    }
};

// Grid: heads x groups of STATE_ROWS rows. Tokens pass through shared memory WARPS at a time.
template <bool CHANNELS = false>
INLINE void delta_scan(const DeltaScanArgs& args) {
    const DeltaArgs a = span_alone(args, 0);
    SHARED Quad queries[WARPS][WARP];
    SHARED Quad keys[WARPS][WARP];
    SHARED Quad decays[WARPS][WARP];
    SHARED float values[WARPS][STATE_ROWS];
    SHARED DeltaRates rates[WARPS];
    const int head = block_x(), first_row = block_y() * STATE_ROWS;
    const int own = thread_index() / STATE_LANES, row = first_row + own;
    StateRow state = a.places->position == 0 ? StateRow{} : StateRow::load_from(a, head, row);
    StagedToken staged = StagedToken::fetch(a, warp_index(), head, first_row);
    for (int first = 0; first < a.tokens; first += WARPS) {
        queries[warp_index()][lane_index()] = staged.query;
        keys[warp_index()][lane_index()] = staged.key;
        values[warp_index()][lane_index()] = staged.value;
        if constexpr (CHANNELS) {
            decays[warp_index()][lane_index()] = decay_quad(a, first + warp_index(), head);
        }
        if (lane_index() == 0) {
            rates[warp_index()] = token_rates<CHANNELS>(a, head, staged.alpha, staged.beta);
        }
        barrier();
        staged = StagedToken::fetch(a, first + WARPS + warp_index(), head, first_row);
        const int count = lesser(WARPS, a.tokens - first);
        for (int t = 0; t < count; t++) {
            if constexpr (CHANNELS) state.fade(decays[t]);
            const float found = state.advance(queries[t], keys[t], values[t][own], rates[t]);
            if (thread_index() % STATE_LANES == 0 && row < a.head_dim) {
                a.out[(i64(first + t) * a.heads + head) * a.head_dim + row] = found;
            }
        }
        barrier();
    }
    state.store_to(a, head, row);
}

// Grid: tokens x groups of WARPS heads.
INLINE void delta_finish(const DeltaFinishArgs& a) {
    const int head = block_y() * WARPS + warp_index();
    if (head >= a.heads) return;
    const float* found = a.out + (i64(block_x()) * a.heads + head) * a.head_dim;
    const HeadGate gate = HeadGate::fetch(a, block_x(), head);
    finish_head(a, block_x(), head, head_quad(found, a.head_dim), gate);
}

// A pass of one token keeps its own inputs, in a row of the ring that no convolution of it reads.
INLINE void keep_inputs(const DeltaArgs& a, int any_head) {
    if (4 * lane_index() >= a.head_dim) return;
    const int channel = any_head * a.head_dim + 4 * lane_index();
    float* latest = a.ring + a.places->position % CONVOLUTION_TAPS * delta_channels(a);
    Quad::load_from(a.inputs + channel).store_to(latest + channel);
}

// What a block of delta_step works out for WARPS tokens side by side, before the state takes them.
template <bool CHANNELS>
struct StepTokens {
    Quad mixed[WARPS][3][WARP];  // the query, the key and the value
    Quad decays[CHANNELS ? WARPS : 1][WARP];
    DeltaRates rates[WARPS];

    // A warp takes one of the three, or the rates. `is_lone` says that the pass has one token.
    INLINE_METHOD void prepare(const DeltaArgs& a, int head, int first, int count, bool is_lone) {
        const DeltaSources sources = DeltaSources::of(a, head);
        const int part = warp_index() % 4;
        _Pragma("unroll 1") for (int t = warp_index() / 4; t < count; t += WARPS / 4) {
            if (part == 3) {
                const int index = (first + t) * a.heads + head;
                if (lane_index() == 0)
                    rates[t] = token_rates<CHANNELS>(a, head, a.alphas[index], a.betas[index]);
                if constexpr (CHANNELS) decays[t][lane_index()] = decay_quad(a, first + t, head);
                continue;
            }
            const int source = part == 0 ? sources.query : part == 1 ? sources.key : sources.value;
            mixed[t][part][lane_index()] = MixedHeads<1>::of(a, first + t, source).tokens[0];
            const bool first_user = part == 2 || head == sharing_head(a, sources.query, 0);
            if (is_lone && first_user) keep_inputs(a, source);
        }
    }

    INLINE_METHOD float advance(StateRow& state, int t, int row) const {
        if constexpr (CHANNELS) state.fade(decays[t]);
        return state.advance(mixed[t][0], mixed[t][1], mixed[t][2][row / 4].at[row % 4], rates[t]);
    }
};

// Grid: heads x tokens. The block of a span's first token takes the state through all of the span.
template <bool CHANNELS = false>
INLINE void delta_step(const DeltaStepArgs& args) {
    constexpr int PASSES = MAX_DELTA_DIM / STATE_ROWS;
    SHARED StepTokens<CHANNELS> tokens;
    SHARED Quad found[WARPS][WARP];
    if (args.places[block_y()].before > 0) return;
    const DeltaArgs a = span_alone(args, block_y());
    const int head = block_x(), own = thread_index() / STATE_LANES;
    StateRow rows[PASSES] = {};
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        if (a.places->position == 0) continue;
        rows[pass] = StateRow::load_from(a, head, pass * STATE_ROWS + own);
    }

    _Pragma("unroll 1") for (int first = 0; first < a.tokens; first += WARPS) {
        const int count = lesser(WARPS, a.tokens - first);
        const HeadGate gate = HeadGate::fetch(a, first + lesser(warp_index(), count - 1), head);
        tokens.prepare(a, head, first, count, args.tokens == 1);
        barrier();
        _Pragma("unroll 1") for (int t = 0; t < count; t++) {
            float results[PASSES];
            UNROLL for (int pass = 0; pass < PASSES; pass++)
                results[pass] = tokens.advance(rows[pass], t, pass * STATE_ROWS + own);
            UNROLL for (int pass = 0; pass < PASSES; pass++) {
                const int row = pass * STATE_ROWS + own;
                if (thread_index() % STATE_LANES == 0)
                    found[t][row / 4].at[row % 4] = results[pass];
            }
        }
        barrier();
        if (args.out && warp_index() < count)
            finish_head(a, first + warp_index(), head, found[warp_index()][lane_index()], gate);
    }
    if (a.leaves_state) return;
    UNROLL for (int pass = 0; pass < PASSES; pass++)
        rows[pass].store_to(a, head, pass * STATE_ROWS + own);
}

// A step's state and taps. Only the kernels of prompts have scratch.
INLINE void prefetch_weights(const DeltaArgs& a) {
    if (a.mixed || a.split_heads || a.places[block_y()].before > 0) return;
    const u32 values = a.head_dim * a.head_dim, taps = CONVOLUTION_TAPS * a.head_dim;
    const float* state = shifted(a.state, a.places[block_y()].state);
    prefetch(state + i64(block_x()) * values, values * sizeof(float));
    const DeltaSources sources = DeltaSources::of(a, block_x());
    const int heads[] = {sources.query, sources.key, sources.value};
    UNROLL for (const int head : heads)
        prefetch(a.taps + head * taps, taps * sizeof(float));
}
