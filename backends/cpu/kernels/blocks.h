// The exact integer products of one block: 32 columns of a panel, times T tokens.
//
// The registers hold a tile of sums, | a panel's rows | x T tokens. Each step loads a word of
// weights for every row, and broadcasts the same four columns of each token to meet it. The weights
// come from a format, or from a copy of its chunk that many tokens share.
#pragma once

#include "formats.h"

namespace loom {

// As a range of weights is used, asks for as many that come later.
//
// A core with AMX reads a third faster from several pages at once than from one. So each line
// stands for one in the next window of pages, and the lines of a window go to its pages in turn.
template <class Format>
INLINE void ask_for_weights(const Format& w, ptrdiff_t offset, int bytes) {
#ifdef LOOM_AMX
    constexpr uintptr_t PAGE_BYTES = 4096, PAGES = 8, WINDOW = PAGES * PAGE_BYTES;
    UNROLL for (int line = 0; line < bytes; line += LINE) {
        uintptr_t at = uintptr_t(w.chunk) + offset + line, n = at % WINDOW / LINE;
        const void* window = reinterpret_cast<const void*>(at - at % WINDOW + WINDOW);
        prefetch_far(window, n % PAGES * PAGE_BYTES + n / PAGES * LINE);
    }
#else
    prefetch(w.chunk, offset + w.ahead, bytes);
#endif
}

// Within a block of 256 the shifts differ from block to block, and unrolling makes them constants.
template <bool UNROLLED, class Body>
INLINE void each_block(int blocks, Body body) {
    if constexpr (UNROLLED) {
        UNROLL for (int b = 0; b < BLOCKS; b++) body(b);
    } else {
        ROLLED for (int b = 0; b < blocks; b++) body(b);
    }
}

template <class K>
struct Unpacked {
    using Chunk = ByteChunk;
    Words words[BLOCKS][WORDS][PARTS];
    Floats scales[BLOCKS][PARTS], mins[BLOCKS][PARTS];
    Ints factors[BLOCKS][K::HALVES][PARTS];

    template <class Format>
    INLINE void fill(Format w, int b, int part) {
        UNROLL for (int j = 0; j < WORDS; j++) words[b][j][part] = w.word(b, j, part);
        if (b == 0 || !K::SUPER) scales[b][part] = w.scale(b, part);
        if constexpr (K::MINS) mins[b][part] = w.min(b, part);
        if constexpr (K::SUPER) {
            UNROLL for (int half = 0; half < K::HALVES; half++) {
                factors[b][half][part] = w.factor(b, half, part);
            }
        }
    }
    INLINE Words word(int b, int j, int part) const { return words[b][j][part]; }
    INLINE Floats scale(int b, int part) const { return scales[b][part]; }
    INLINE Floats min(int b, int part) const { return mins[b][part]; }
    INLINE Ints factor(int b, int half, int part) const { return factors[b][half][part]; }
};

// Before word j of block b, asks for that word's share of the later lines.
template <class Format>
INLINE void look_ahead(const Format& w, int b, int j) {
    constexpr int SHARE = PANEL * Format::SIZE * BLOCK / Format::COLUMNS;
    constexpr int LINES = (SHARE + LINE - 1) / LINE;
    int first = j * LINES / WORDS, end = (j + 1) * LINES / WORDS;
    ask_for_weights(w, b * SHARE + first * LINE, (end - first) * LINE);
}
template <class K>
INLINE void look_ahead(const Unpacked<K>&, int, int) {}

template <class K, class Weights>
INLINE Ints factor_of(const Weights& w, int b, int half, int part) {
    if constexpr (K::SUPER) return w.factor(b, half, part);
    return as_factor(Ints{} + 1);
}

template <class K>
INLINE Sum starting_sum(const ByteChunk& x, int b, int half) {
    if (K::OFFSET == 8) return splat(x.less_8[b]);
    if (K::OFFSET == 16) return splat(x.less_16[b]);
    if (K::OFFSET == 32) return splat(x.less_32[2 * b + half]);
    if (K::OFFSET == FULL_BYTE && BYTE_OFFSET) return splat(x.less_128[b]);
    return Sum{};
}

// Adds the products of block b, times its factors, to `totals`.
template <class K, int T, class Weights>
INLINE void add_block(
    const Weights& w, int b, const ByteChunk* const* x, Ints (&totals)[T][PARTS]
) {
    constexpr int RUN = WORDS / K::HALVES;
    UNROLL for (int half = 0; half < K::HALVES; half++) {
        Sum sums[T][PARTS];
        UNROLL for (int t = 0; t < T; t++) {
            UNROLL for (int p = 0; p < PARTS; p++) sums[t][p] = starting_sum<K>(*x[t], b, half);
        }
        UNROLL for (int j = half * RUN; j < (half + 1) * RUN; j++) {
            look_ahead(w, b, j);
            Words weights[PARTS];
            UNROLL for (int p = 0; p < PARTS; p++) weights[p] = w.word(b, j, p);
            UNROLL for (int t = 0; t < T; t++) {
                Words four = splat(load<uint32_t>(x[t]->values + b * BLOCK + 4 * j));
                UNROLL for (int p = 0; p < PARTS; p++) {
                    sums[t][p] = dot(sums[t][p], weights[p], four);
                    pin(sums[t][p]);
                }
            }
        }
        UNROLL for (int p = 0; p < PARTS; p++) {
            Ints factor = factor_of<K>(w, b, half, p);
            UNROLL for (int t = 0; t < T; t++) {
                totals[t][p] = K::SHORT ? add_short(totals[t][p], sums[t][p], factor)
                                        : totals[t][p] + widen(sums[t][p], factor);
            }
        }
    }
}

}  // namespace loom
