// One panel of weights times some rows of activations.
//
// The registers hold a tile of sums, | 16 weight rows | x TILE tokens. Each step loads a word of
// weights for every row, and broadcasts the same four columns of each token to meet it.
//
// A few tokens read the panel directly. More tokens share a copy of each chunk that is unpacked to
// bytes. Both run the same template, so a token's sum has the same order in any company.
#pragma once

#include <type_traits>

#include "formats.h"

namespace loom {

// How far ahead of their use the weights are asked for.
constexpr int LOOKAHEAD = 4096;
// Up to this many tokens, unpacking the weights anew for each pair costs less than storing them.
constexpr int MOST_DIRECT = 4;

template <class K>
struct Unpacked {
    Words words[BLOCKS][WORDS][PARTS][K::PLANES];
    Floats scales[BLOCKS][PARTS], mins[BLOCKS][PARTS];
    Ints factors[BLOCKS][K::HALVES][PARTS];

    INLINE Words word(int b, int j, int part, int plane) const { return words[b][j][part][plane]; }
    INLINE Floats scale(int b, int part) const { return scales[b][part]; }
    INLINE Floats min(int b, int part) const { return mins[b][part]; }
    INLINE Ints factor(int b, int half, int part) const { return factors[b][half][part]; }
};

// Within a block of 256 the shifts differ from block to block, and unrolling makes them constants.
template <bool UNROLLED, class Body>
INLINE void each_block(int blocks, Body body) {
    if constexpr (UNROLLED) {
        UNROLL for (int b = 0; b < BLOCKS; b++) body(b);
    } else {
        _Pragma("GCC unroll 1") for (int b = 0; b < blocks; b++) body(b);
    }
}

template <class Format, class K = typename Format::K>
INLINE void unpack(Format w, int blocks, Unpacked<K>& __restrict to) {
    each_block<K::SUPER>(blocks, [&](int b) INLINED {
        _Pragma("GCC unroll 1") for (int part = 0; part < PARTS; part++) {
            UNROLL for (int j = 0; j < WORDS; j++) {
                UNROLL for (int plane = 0; plane < K::PLANES; plane++) {
                    to.words[b][j][part][plane] = w.word(b, j, part, plane);
                }
            }
            if (b == 0 || !K::SUPER) to.scales[b][part] = w.scale(b, part);
            if constexpr (K::MINS) to.mins[b][part] = w.min(b, part);
            if constexpr (K::SUPER) {
                UNROLL for (int half = 0; half < K::HALVES; half++) {
                    to.factors[b][half][part] = w.factor(b, half, part);
                }
            }
        }
    });
}

template <class K>
INLINE Sum starting_sum(const ByteChunk& x, int b, int half, int plane) {
    if (K::PLANES == 2) return plane ? splat(x.less_8[b]) : Sum{};
    if (K::OFFSET == 8) return splat(x.less_8[b]);
    if (K::OFFSET == 16) return splat(x.less_16[b]);
    if (K::OFFSET == 32) return splat(x.less_32[2 * b + half]);
    if (K::OFFSET == FULL_BYTE && BYTE_OFFSET) return splat(x.less_128[b]);
    return Sum{};
}

// Before word j of block b, asks for that word's share of the lines that lie LOOKAHEAD further on.
template <class Format>
INLINE void look_ahead(const Format& w, int b, int j) {
    constexpr int BYTES = PANEL * Format::SIZE * BLOCK / Format::COLUMNS;
    constexpr int LINES = (BYTES + LINE - 1) / LINE;
    int first = j * LINES / WORDS, end = (j + 1) * LINES / WORDS;
    prefetch(w.chunk, LOOKAHEAD + b * BYTES + first * LINE, (end - first) * LINE);
}
template <class K>
INLINE void look_ahead(const Unpacked<K>&, int, int) {}

// Adds the exact integer products of block b, times its factors, to `totals`.
template <class K, int T, class Weights>
INLINE void add_block(const Weights& w, int b, const ByteChunk* const* x, Ints (&totals)[T][PARTS]) {
    constexpr int TOGETHER = PARTS / K::PLANES, RUN = WORDS / K::HALVES;
    UNROLL for (int first = 0; first < PARTS; first += TOGETHER) {
        UNROLL for (int half = 0; half < K::HALVES; half++) {
            // A stream is a part or, where weights have two planes, a plane.
            auto part = [&](int stream) { return first + stream / K::PLANES; };
            Sum sums[T][PARTS];
            UNROLL for (int t = 0; t < T; t++) {
                UNROLL for (int s = 0; s < PARTS; s++) {
                    sums[t][s] = starting_sum<K>(*x[t], b, half, s % K::PLANES);
                }
            }
            UNROLL for (int j = half * RUN; j < (half + 1) * RUN; j++) {
                if (first == 0) look_ahead(w, b, j);
                Words weights[PARTS];
                UNROLL for (int s = 0; s < PARTS; s++) {
                    weights[s] = w.word(b, j, part(s), s % K::PLANES);
                }
                UNROLL for (int t = 0; t < T; t++) {
                    Words four = splat(load<uint32_t>(x[t]->values + b * BLOCK + 4 * j));
                    UNROLL for (int s = 0; s < PARTS; s++) {
                        sums[t][s] = dot(sums[t][s], weights[s], four);
                        pin(sums[t][s]);
                    }
                }
            }
            UNROLL for (int s = 0; s < PARTS; s += K::PLANES) {
                Ints factor = as_factor(Ints{} + 1);
                if constexpr (K::SUPER) factor = w.factor(b, half, part(s));
                UNROLL for (int t = 0; t < T; t++) {
                    Ints products = widen(sums[t][s], factor);
                    if constexpr (K::PLANES == 2) {
                        Ints sixteenfold = as<Ints>(as<Words>(factor) << 4 & 0xfff0fff0);
                        products += widen(sums[t][s + 1], sixteenfold);
                    }
                    totals[t][part(s)] += products;
                }
            }
            // Or the compiler would keep what this round loaded for a later one, on the stack.
            asm volatile("" ::: "memory");
        }
    }
}

template <class K, int T, class Weights>
INLINE void multiply_chunk(
    const Weights& w, int blocks, const ByteChunk* const* x, PanelSums* __restrict sums
) {
    constexpr bool DIRECT = !std::is_same_v<Weights, Unpacked<K>>;
    Ints totals[T][PARTS] = {};
    auto add_scaled = [&](int b) INLINED {
        UNROLL for (int part = 0; part < PARTS; part++) {
            Floats scale = w.scale(b, part);
            UNROLL for (int t = 0; t < T; t++) {
                sums[t][part] = fma(to_floats(totals[t][part]), scale * x[t]->scales[b], sums[t][part]);
                totals[t][part] = Ints{};
            }
        }
    };
    each_block<DIRECT && K::SUPER>(K::SUPER ? BLOCKS : blocks, [&](int b) INLINED {
        add_block<K, T>(w, b, x, totals);
        if (!K::SUPER) add_scaled(b);
    });
    if (K::SUPER) add_scaled(0);
    if constexpr (K::MINS) {
        each_block<K::SUPER>(blocks, [&](int b) INLINED {
            UNROLL for (int part = 0; part < PARTS; part++) {
                Floats min = w.min(b, part);
                UNROLL for (int t = 0; t < T; t++) {
                    sums[t][part] = fma(min, splat(x[t]->sums[b]), sums[t][part]);
                }
            }
        });
    }
}

// Covers `count` tokens with tiles of SIZE, 2 and 1.
template <int SIZE, class Tile>
INLINE void each_tile(int count, Tile tile) {
    int t = 0;
    if constexpr (SIZE > 2) {
        for (; t + SIZE <= count; t += SIZE) tile(t, std::integral_constant<int, SIZE>{});
    }
    for (; t + 2 <= count; t += 2) tile(t, std::integral_constant<int, 2>{});
    if (t < count) tile(t, std::integral_constant<int, 1>{});
}

template <class K, int T, class Weights>
INLINE void multiply_tile(
    const Weights& w, int chunk, int blocks, const Rows& rows, int first, PanelSums* sums
) {
    const ByteChunk* x[T];
    UNROLL for (int t = 0; t < T; t++) x[t] = rows.at<ByteChunk>(chunk, first + t);
    multiply_chunk<K, T>(w, blocks, x, sums + first);
}

// `later` is `bytes` of weights to ask for, a share with each tile.
template <class K>
__attribute__((noinline)) void multiply_unpacked(
    const Unpacked<K>& w, int chunk, int blocks, const Rows& rows, PanelSums* sums,
    uintptr_t later, int bytes
) {
    int share = divide_up(bytes, rows.count), asked = 0;
    each_tile<TILE>(rows.count, [&](int first, auto size) INLINED {
        for (; asked < share * (first + size); asked += LINE) {
            __builtin_prefetch(reinterpret_cast<const void*>(later + asked));
        }
        multiply_tile<K, size>(w, chunk, blocks, rows, first, sums);
    });
}

template <class Format>
constexpr int CHUNK_BYTES = PANEL * CHUNK / Format::COLUMNS * Format::SIZE;

// Calls `body(weights, number, columns)` for each chunk of a panel.
template <class Format, class Body>
INLINE void each_chunk(const uint8_t* panel, int columns, Body body) {
    for (int chunk = 0; chunk * CHUNK < columns; chunk++) {
        Format w = {};
        w.chunk = panel + size_t(chunk) * CHUNK_BYTES<Format>;
        body(w, chunk, Format::COLUMNS == CHUNK ? CHUNK : std::min(CHUNK, columns - chunk * CHUNK));
    }
}

// Both add to `sums`.

template <class Format, class K = typename Format::K>
void multiply_quantized(const uint8_t* panel, int columns, const Rows& rows, PanelSums* sums) {
    if (rows.count <= MOST_DIRECT) {
        return each_chunk<Format>(panel, columns, [&](Format w, int chunk, int count) INLINED {
            each_tile<2>(rows.count, [&](int first, auto size) INLINED {
                multiply_tile<K, size>(w, chunk, count / BLOCK, rows, first, sums);
            });
        });
    }
    each_chunk<Format>(panel, columns, [&](Format w, int chunk, int count) INLINED {
        Unpacked<K> unpacked;
        unpack(w, count / BLOCK, unpacked);
        uintptr_t later = uintptr_t(w.chunk) + 2 * CHUNK_BYTES<Format>;
        int bytes = CHUNK_BYTES<Format> * count / CHUNK;
        multiply_unpacked(unpacked, chunk, count / BLOCK, rows, sums, later, bytes);
    });
}

template <int T, class Format>
INLINE void multiply_float_tile(Format w, int count, const FloatChunk* const* x, PanelSums* sums) {
    Floats tile[T][PARTS] = {};
    for (int c = 0; c < count; c++) {
        prefetch(w.chunk, LOOKAHEAD + c * PANEL * Format::SIZE, 1);
        Floats weights[PARTS];
        UNROLL for (int part = 0; part < PARTS; part++) weights[part] = w.column(c, part);
        UNROLL for (int t = 0; t < T; t++) {
            Floats value = splat(x[t]->values[c]);
            UNROLL for (int part = 0; part < PARTS; part++) {
                tile[t][part] = fma(weights[part], value, tile[t][part]);
            }
        }
    }
    UNROLL for (int t = 0; t < T; t++) {
        UNROLL for (int part = 0; part < PARTS; part++) sums[t][part] += tile[t][part];
    }
}

template <class Format>
void multiply_floats(const uint8_t* panel, int columns, const Rows& rows, PanelSums* sums) {
    each_chunk<Format>(panel, columns, [&](Format w, int chunk, int count) INLINED {
        each_tile<std::max(TILE, 6)>(rows.count, [&](int first, auto size) INLINED {
            const FloatChunk* x[size];
            for (int t = 0; t < size; t++) x[t] = rows.at<FloatChunk>(chunk, first + t);
            multiply_float_tile<size>(w, count, x, sums + first);
        });
    });
}

}  // namespace loom
