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

template <bool UNROLLED, class Body>
INLINE void each_block(int blocks, Body body) {
    if constexpr (UNROLLED) {
        UNROLL for (int b = 0; b < BLOCKS; b++) body(b);
    } else {
        ROLLED for (unsigned b = 0; b < unsigned(blocks); b++) body(b);
    }
}

template <class K>
struct Unpacked {
    using Chunk = ByteChunk;
    static constexpr bool UNROLLED = false;
    Words words[BLOCKS][WORDS][PARTS];
    Floats scales[BLOCKS][K::SCALES][PARTS], mins[BLOCKS][K::HALVES][PARTS];
    Ints factors[BLOCKS][K::HALVES][PARTS];

    template <class Format>
    INLINE void fill(Format w, int b, int part) {
        UNROLL for (int j = 0; j < WORDS; j++) words[b][j][part] = w.word(b, j, part);
        if (b == 0 && K::SUPER) scales[0][0][part] = w.scale(0, 0, part);
        UNROLL for (int half = 0; half < K::HALVES; half++) {
            if constexpr (K::MINS) mins[b][half][part] = w.min(b, half, part);
            if constexpr (K::SUPER) {
                factors[b][half][part] = w.factor(b, half, part);
            } else {
                scales[b][half][part] = w.scale(b, half, part);
            }
        }
    }
    INLINE Words word(int b, int j, int part) const { return words[b][j][part]; }
    INLINE Floats scale(int b, int half, int part) const { return scales[b][half][part]; }
    INLINE Floats min(int b, int half, int part) const { return mins[b][half][part]; }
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
    return Ints{} + UNIT_FACTOR;
}

template <class K>
INLINE Sum starting_sum(const ByteChunk& x, int b, int run) {
    if (K::OFFSET == 8) return splat(x.sums.less_8[b]);
    if (K::OFFSET == 16) return splat(x.sums.less_16[b]);
    if (K::OFFSET == 32) return splat(x.sums.less_32[2 * b + run]);
    if (K::OFFSET == 64) {
        const uint32_t* less = x.fine.less_64;
        return splat(K::RUNS == 1 ? less[2 * b] + less[2 * b + 1] : less[K::RUNS * b + run]);
    }
    if (K::OFFSET == FULL_BYTE && BYTE_OFFSET) return splat(x.sums.less_128[b]);
    return Sum{};
}

template <class K>
INLINE Floats sum_for_min(const ByteChunk& x, int b, int half) {
    return splat(K::HALVES == 1 ? x.sums.scaled[b] : x.fine.scaled[2 * b + half]);
}

// Adds the products of block b, times its factors, to `totals`. Calls `after(run)` after each run.
template <class K, int T, class Weights, class After>
INLINE void add_block(
    const Weights& w, int b, const ByteChunk* const* x, Ints (&totals)[T][PARTS], After after
) {
    constexpr int RUN = WORDS / K::RUNS;
    UNROLL for (int run = 0; run < K::RUNS; run++) {
        Sum sums[T][PARTS];
        UNROLL for (int t = 0; t < T; t++) {
            UNROLL for (int p = 0; p < PARTS; p++) sums[t][p] = starting_sum<K>(*x[t], b, run);
        }
        UNROLL for (int j = run * RUN; j < (run + 1) * RUN; j++) {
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
            Ints factor = factor_of<K>(w, b, run * K::HALVES / K::RUNS, p);
            UNROLL for (int t = 0; t < T; t++) {
                totals[t][p] = K::SHORT ? add_short(totals[t][p], sums[t][p], factor)
                                        : totals[t][p] + widen(sums[t][p], factor);
            }
        }
        after(run);
    }
}

}  // namespace loom
