// NVIDIA's matrix tile, from compute capability 8.0. AMD's tiles define the same names.
#pragma once

#define HAS_MATRIX_TILES 1

// 16 x 16 halves, spread over a warp.
struct Operand {
    Words<4> words;

    // Four matrices of 8 x 8, of which each lane names one row. FOR_RIGHT puts them in the pairs of
    // registers that a product's right side needs, which saves moves.
    template <bool TRANSPOSED, bool FOR_RIGHT>
    INLINE_METHOD static Operand load_rows(const Half* own_row) {
        const u32 address = __cvta_generic_to_shared(own_row);
        u32 w[4];
        if constexpr (TRANSPOSED) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                         : "r"(address)
                         : "memory");
        } else {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                         : "r"(address)
                         : "memory");
        }
        return {{w[0], w[FOR_RIGHT ? 2 : 1], w[FOR_RIGHT ? 1 : 2], w[3]}};
    }

    // From shared memory, where element (row, k) is at row * pitch + k.
    INLINE_METHOD static Operand load(const Half* shared, int pitch) {
        const int lane = thread_index() & 31;
        return load_rows<false, false>(shared + (lane & 15) * pitch + (lane >> 4 << 3));
    }

    // The same, for a product's right side.
    INLINE_METHOD static Operand load_right(const Half* shared, int pitch) {
        const int lane = thread_index() & 31;
        return load_rows<false, true>(shared + ((lane & 7) + (lane >> 4 << 3)) * pitch +
                                      (lane & 8));
    }

    // The same, where it is at k * pitch + row.
    INLINE_METHOD static Operand load_transposed(const Half* shared, int pitch) {
        const int lane = thread_index() & 31;
        return load_rows<true, true>(shared + (lane & 15) * pitch + (lane >> 4 << 3));
    }

    static constexpr bool TRANSPOSES_QUICKLY = true;  // whether that costs no more than `load`

    // From what each lane has of its rows, which are those of a Tile: a word of each row in turn.
    // The lanes of a row are its *parts*. Its partner must come from `load_parts`.
    INLINE_METHOD static Operand of_parts(const Words<4>& words) { return {words}; }

    // From shared memory, where a row has its parts' words as `place_of_word` says.
    INLINE_METHOD static Operand load_parts(const Half* shared, int pitch) {
        return load_right(shared, pitch);
    }

    // `word` counts through the first part, then the second, and so on.
    INLINE_METHOD static constexpr int place_of_word(int word) { return word / 2 + word % 2 * 4; }
};

// 16 x 16 floats, spread over a wave of LANES lanes. Each holds ELEMENTS, from LANE_ROWS rows.
struct Tile {
    static constexpr int LANES = 32;
    static constexpr int ELEMENTS = 8;
    static constexpr int LANE_ROWS = 2;
    float at[ELEMENTS];

    INLINE_METHOD static int lane_row_of(int element) { return element >> 1 & 1; }

    INLINE_METHOD static int row(int lane_row) { return (thread_index() >> 2 & 7) + 8 * lane_row; }

    // The whole wave must call it: rocWMMA may exchange values to find it.
    INLINE_METHOD static int column(int element) {
        return 2 * (thread_index() & 3) + (element & 1) + 2 * (element & 4);
    }

    // The lanes that share a row differ in these bits.
    static constexpr int FIRST_ROW_MASK = 1;
    static constexpr int LAST_ROW_MASK = 2;

    // this[m][n] += the sum over k of left[m][k] * right[n][k]
    INLINE_METHOD void add_product(const Operand& left, const Operand& right) {
        const u32* a = left.words.at;
        UNROLL for (int half = 0; half < 2; half++) {
            float* c = at + 4 * half;
            asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(right.words.at[half]),
                  "r"(right.words.at[half + 2]));
        }
    }

    // Rounded to halves, with its columns as k. Its partner must come from `load_transposed`.
    INLINE_METHOD Operand operand() const {
        Operand tile;
        UNROLL for (int i = 0; i < 4; i++)
            tile.words.at[i] = pack_halves(at[2 * i], at[2 * i + 1]);
        return tile;
    }
};
