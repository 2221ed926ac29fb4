// A wave's products for attend_step, with 16 rows of a KV cache that lie in shared memory.
//
// Queries and weights are each split into two halves, which keeps a float's accuracy. A tile has
// the high halves of STEP_HEADS heads in its first rows, and their low halves in the others.
#pragma once

static_assert(2 * STEP_HEADS == 16);

constexpr int LANE_COLUMNS = Tile::ELEMENTS / Tile::LANE_ROWS;

template <int DIM>
constexpr int QUERY_PITCH = DIM + 8;

// Which element of a Tile is this one of a lane's columns, in this one of its rows.
INLINE constexpr int element_of(int column, int lane_row) {
    return column % 2 + 2 * lane_row + column / 2 * 2 * Tile::LANE_ROWS;
}

// What a head's high and low halves gave together.
INLINE float head_total(const Tile& tile, int column) {
    const float own = tile.at[element_of(column, 0)];
    if (Tile::LANE_ROWS == 1) return own + exchange(own, STEP_HEADS);
    return own + tile.at[element_of(column, Tile::LANE_ROWS - 1)];
}

INLINE float half_in(u32 word, int index) { return half_to_float(Half(word >> 16 * index)); }

INLINE float lost_in_half(float x) { return x - half_to_float(float_to_half(x)); }

template <int N, int ALIGNMENT = 4 * N>
INLINE Words<N> read_shared(const void* address) {
    struct alignas(ALIGNMENT) Aligned : Words<N> {};
    return Aligned(*static_cast<const Aligned*>(address));
}

// A number for each of a lane's keys.
struct LaneKeys {
    float at[LANE_COLUMNS];
};

template <class Cache, int DIM>
struct StepProducts;

// Rows and dimensions that must not count are zeros.
template <int DIM>
struct StepProducts<HalfCache, DIM> {
    static constexpr int PITCH = DIM + 8;
    static constexpr float WEIGHT_SCALE = 1.0f;
    const Half* queries;

    INLINE_METHOD StepProducts(const Half* queries, int) : queries(queries) {}

    INLINE_METHOD static int pitch() { return PITCH; }

    // The key that one of a lane's columns of scores is for.
    INLINE_METHOD static int own_key(int column) { return Tile::column(element_of(column, 0)); }

    // The dimension that a column of a tile of sums is for.
    INLINE_METHOD static int dimension_of(int tile, int column) { return 16 * tile + column; }

    // Where a dimension lies in a row of queries.
    INLINE_METHOD static int query_place(int dimension) { return dimension; }

    INLINE_METHOD Tile score(const Half* rows) const {
        Tile scores = {};
        UNROLL for (int k = 0; k < DIM / 16; k++) {
            const Operand query = Operand::load(queries + 16 * k, QUERY_PITCH<DIM>);
            scores.add_product(query, Operand::load_right(rows + 16 * k, PITCH));
            settle(scores.at);
            if (k % 2) keep_order();
        }
        return scores;
    }

    INLINE_METHOD void add_values(Tile (&sums)[DIM / 16], const LaneKeys& weights,
                                  const Half* rows) const {
        Tile halves;
        UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++) {
            UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
                const float weight = weights.at[c];
                halves.at[element_of(c, r)] =
                    Tile::row(r) < STEP_HEADS ? weight : lost_in_half(weight);
            }
        }
        const Operand left = halves.operand();
        UNROLL for (int k = 0; k < DIM / 16; k++) {
            sums[k].add_product(left, Operand::load_transposed(rows + 16 * k, PITCH));
            settle(sums[k].at);
            keep_order();
        }
    }
};

// Rows lie as they do in the cache, and may hold anything where they must not count. Codes are
// multiplied as they are, which is exact, and their scales go to the scores and the weights.
template <int DIM>
struct StepProducts<ByteCache, DIM> {
    static constexpr int PITCH = DIM / 2 + 4;  // at most
    // Times a scale, it keeps weights clear of the subnormal halves, and below the largest.
    static constexpr float WEIGHT_SCALE = 32768 / ByteCache::MAX_SCALE;
    static constexpr int BLOCK = ByteCache::BLOCK_VALUES;
    static constexpr int BLOCKS = DIM / BLOCK;  // each of which fills two operands
    static constexpr int PARTS = 16 / LANE_COLUMNS;
    static constexpr int ROW_GAP = 16 / Tile::LANE_ROWS;  // between a lane's rows
    using Scales = Words<BLOCKS / 2>;
    using Parts = Words<Tile::ELEMENTS / 2>;
    const Half* queries;
    int row_halves;
    // Where a lane's first codes and its scales lie, in bytes from a tile's first row.
    u32 key_starts[Tile::LANE_ROWS], value_starts[LANE_COLUMNS], scale_starts[LANE_COLUMNS];
    Scales real_scales;  // a mask, since a row's padding may be NaN
    u32 low_bytes;

    INLINE_METHOD StepProducts(const Half* queries, int head_dim)
        : queries(queries), row_halves(ByteCache::pitch(head_dim)) {
        const int part = u32(thread_index()) / Tile::FIRST_ROW_MASK % PARTS;
        UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++)
            key_starts[r] = settled(2 * (key_of(Tile::row(r)) * pitch() + part * LANE_COLUMNS));
        UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
            value_starts[c] = settled(2 * (own_key(c) * pitch() + Tile::LANE_ROWS * Tile::row(0)));
            scale_starts[c] = settled(2 * own_key(c) * pitch() + head_dim);
        }
        UNROLL for (int i = 0; i < BLOCKS / 2; i++) {
            const int inside = head_dim - 2 * BLOCK * i;
            real_scales.at[i] = settled(inside > BLOCK ? ~0u : inside > 0 ? 0xffffu : 0u);
        }
        // An instruction has room for one constant, so the compiler must not know this one.
        low_bytes = settled(0x00ff00ffu + u32(head_dim) % 8);
    }

    INLINE_METHOD int pitch() const { return row_halves; }

    // Rows that are read together then lie in different banks.
    INLINE_METHOD static int key_of(u32 column) { return column % 4 * 4 + column / 4; }

    INLINE_METHOD static int own_key(int column) {
        return key_of(Tile::column(element_of(column, 0)));
    }

    // So that a lane's codes of a value's block are neighbours.
    INLINE_METHOD static int dimension_of(int tile, u32 column) {
        const int first = 2 * Tile::LANE_ROWS * (column % ROW_GAP);
        return tile / 2 * BLOCK + first + 2 * (column / ROW_GAP) + tile % 2;
    }

    // And so that those of a key's block are. Its even dimensions fill one operand.
    INLINE_METHOD static int query_place(u32 dimension) {
        const int operand = dimension / BLOCK * 2 + dimension % 2;
        return 16 * operand + 2 * Operand::place_of_word(dimension % BLOCK / 4) + dimension / 2 % 2;
    }

    // With two rows to a lane both loads give one order, but only `load` suits a left side.
    INLINE_METHOD Operand query(int k) const {
        if (Tile::LANE_ROWS == 2) return Operand::load(queries + 16 * k, QUERY_PITCH<DIM>);
        return Operand::load_parts(queries + 16 * k, QUERY_PITCH<DIM>);
    }

    INLINE_METHOD Scales own_scales(const Half* rows, int column) const {
        return read_shared<BLOCKS / 2>(shifted(rows, scale_starts[column]));
    }

    // Of the even bytes or the odd ones, each of which goes into the mantissa of 2^10.
    INLINE_METHOD Operand alternate_codes(const Parts& codes, int odd) const {
        constexpr u32 ZEROS = 0x64806480u, SIGNS = 0x80008000u, ONES = 0x3c003c00u;
        Parts halves;
        UNROLL for (int i = 0; i < Tile::ELEMENTS / 2; i++) {
            const u32 raised = (codes.at[i] >> 8 * odd & low_bytes) ^ ZEROS;
            halves.at[i] = fma_halves(raised, ONES, ZEROS | SIGNS);
        }
        return Operand::of_parts(halves);
    }

    INLINE_METHOD Parts key_codes(const Half* block) const {
        Parts codes;
        UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++) {
            const auto words = read_shared<LANE_COLUMNS / 2, 8>(shifted(block, key_starts[r]));
            UNROLL for (int i = 0; i < LANE_COLUMNS / 2; i++)
                codes.at[i * Tile::LANE_ROWS + r] = words.at[i];
        }
        return codes;
    }

    INLINE_METHOD Tile score(const Half* rows) const {
        Scales scales[LANE_COLUMNS];
        UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
            scales[c] = own_scales(rows, c);
            UNROLL for (int i = 0; i < BLOCKS / 2; i++)
                scales[c].at[i] &= real_scales.at[i];
        }
        Tile scores = {};
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            Tile unscaled = {};
            const Parts codes = key_codes(rows + block * BLOCK / 2);
            UNROLL for (int odd = 0; odd < 2; odd++)
                unscaled.add_product(query(2 * block + odd), alternate_codes(codes, odd));
            UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
                const float scale = half_in(scales[c].at[block / 2], block % 2);
                UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++) {
                    const int i = element_of(c, r);
                    scores.at[i] = fma_f(scale, unscaled.at[i], scores.at[i]);
                }
            }
            settle(scores.at);
            keep_order();
        }
        return scores;
    }

    INLINE_METHOD static Operand split(const LaneKeys& weights) {
        Parts parts;
        UNROLL for (int i = 0; i < Tile::ELEMENTS / 2; i++) {
            const float* pair = weights.at + i / Tile::LANE_ROWS * 2;
            const u32 high = pack_halves(pair[0], pair[1]);
            const u32 low = pack_halves(pair[0] - half_in(high, 0), pair[1] - half_in(high, 1));
            parts.at[i] = Tile::row(i % Tile::LANE_ROWS) < STEP_HEADS ? high : low;
        }
        return Operand::of_parts(parts);
    }

    // A word has two neighbouring codes of one key, and then those of the lane's next key.
    INLINE_METHOD Parts value_codes(const Half* block) const {
        Parts codes;
        UNROLL for (int c = 0; c < LANE_COLUMNS; c += 2) {
            const Half* first = shifted(block, value_starts[c]);
            const Half* second = shifted(block, value_starts[c + 1]);
            if (Tile::LANE_ROWS == 1) {
                codes.at[c / 2] = *first | u32(*second) << 16;
                continue;
            }
            const Words<2> both = {read_shared<1>(first).at[0], read_shared<1>(second).at[0]};
            const Words<2> mixed = pick_octet(both, 0x76325410);
            UNROLL for (int r = 0; r < Tile::LANE_ROWS; r++)
                codes.at[c / 2 * Tile::LANE_ROWS + r] = mixed.at[r];
        }
        return codes;
    }

    INLINE_METHOD void add_values(Tile (&sums)[DIM / 16], const LaneKeys& weights,
                                  const Half* rows) const {
        Scales scales[LANE_COLUMNS];
        UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
            scales[c] = own_scales(rows, c);
            UNROLL for (u32& pair : scales[c].at)
                pair = weights.at[c] == 0.0f ? 0 : pair;  // a key that does not count may have NaN
        }
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            LaneKeys scaled;
            UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
                const float scale = half_in(scales[c].at[block / 2], block % 2);
                scaled.at[c] = WEIGHT_SCALE * weights.at[c] * scale;
            }
            const Operand left = split(scaled);
            const Parts codes = value_codes(rows + block * BLOCK / 2);
            UNROLL for (int odd = 0; odd < 2; odd++) {
                sums[2 * block + odd].add_product(left, alternate_codes(codes, odd));
                settle(sums[2 * block + odd].at);
            }
            keep_order();
        }
    }
};
