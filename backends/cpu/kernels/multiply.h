// One panel of weights times some rows of activations.
//
// A few tokens read the panel directly. More tokens share a copy of each chunk that is unpacked.
// The integers are exact either way, and one template scales and adds them. So a token's result has
// the same bits in any company.
#pragma once

#include <type_traits>

#include "blocks.h"
#include "types.h"
#ifdef LOOM_NARROW
#include "wide.h"
#endif

namespace loom {

// For narrow sums alone: see wide.h.
template <class K>
struct Widened;
template <class K>
void add_wide_block();

template <class K>
using Copy = std::conditional_t<K::WIDE, Widened<K>, Unpacked<K>>;

// Unrolled, IQ4_XS's long blocks would outgrow the CPU's cache of decoded instructions.
template <class K, int S, class Body>
INLINE void each_stream(Body body) {
    if constexpr (K::SUPER && K::WIDE && S > 1) {
        ROLLED for (int s = 0; s < S; s++) body(s);
    } else {
        UNROLL for (int s = 0; s < S; s++) body(s);
    }
}

// T tokens times S panels, which take turns block by block. It calls `between` before each block.
template <class K, int T, int S = 1, class Weights, class Between>
INLINE void multiply_tile(
    const Weights* w, int chunk, int blocks, const Rows& rows, int first,
    PanelSums* __restrict sums, Between between
) {
    const typename Weights::Chunk* x[T];
    UNROLL for (int t = 0; t < T; t++) x[t] = rows.at<typename Weights::Chunk>(chunk, first + t);

    Ints totals[S][T][PARTS] = {};
    if constexpr (K::SUPER && std::is_same_v<Weights, Widened<K>>) {
        UNROLL for (int t = 0; t < T; t++) {
            UNROLL for (int p = 0; p < PARTS; p++) {
                totals[0][t][p] = as<Ints>(less_pairs(*w, BLOCKS - 1, *x[t], p));
            }
        }
    }
    auto add_scaled = [&](int s, int b, int half) INLINED {
        UNROLL for (int p = 0; p < PARTS; p++) {
            Floats scale = w[s].scale(b, half, p);
            UNROLL for (int t = 0; t < T; t++) {
                Floats& sum = sums[s * T + t][p];
                sum = fma(to_floats(totals[s][t][p]), scale * x[t]->scales[b], sum);
                totals[s][t][p] = Ints{};
            }
        }
    };
    each_block<Weights::UNROLLED>(K::SUPER ? BLOCKS : blocks, [&](int b) INLINED {
        between();
        each_stream<K, S>([&](int s) INLINED {
            if constexpr (K::WIDE) {
                add_wide_block<K>(w[s], b, x, totals[s]);
                if (!K::SUPER) add_scaled(s, b, 0);
            } else {
                add_block<K>(w[s], b, x, totals[s], [&](int half) INLINED {
                    if (!K::SUPER) add_scaled(s, b, half);
                });
            }
            // Or the compiler would keep what this block loaded for a later one, on the stack.
            if (K::SUPER) asm volatile("" ::: "memory");
        });
    });
    each_stream<K, S>([&](int s) INLINED {
        if (K::SUPER) add_scaled(s, 0, 0);
        if constexpr (K::MINS) {
            each_block<K::SUPER>(blocks, [&](int b) INLINED {
                UNROLL for (int half = 0; half < K::HALVES; half++) {
                    UNROLL for (int p = 0; p < PARTS; p++) {
                        Floats min = w[s].min(b, half, p);
                        UNROLL for (int t = 0; t < T; t++) {
                            Floats& sum = sums[s * T + t][p];
                            sum = fma(min, sum_for_min<K>(*x[t], b, half), sum);
                        }
                    }
                }
            });
        }
    });
}

// Covers `count` tokens with tiles of SIZE, 6, 3, 2 and 1.
template <int SIZE, class Tile>
INLINE void each_tile(int count, Tile tile) {
    int t = 0;
    if constexpr (SIZE > 2) {
        for (; t + SIZE <= count; t += SIZE) tile(t, std::integral_constant<int, SIZE>{});
    }
    if constexpr (SIZE > 6) {
        if (t + 6 <= count) tile(t, std::integral_constant<int, 6>{}), t += 6;
    }
    if constexpr (SIZE > 3) {
        if (t + 3 <= count && (count - t) % 2) tile(t, std::integral_constant<int, 3>{}), t += 3;
    }
    for (; t + 2 <= count; t += 2) tile(t, std::integral_constant<int, 2>{});
    if (t < count) tile(t, std::integral_constant<int, 1>{});
}

// `later` is `bytes` of weights to ask for, a share with each block of each tile. In larger bursts
// the core would wait for them, and reading would not overlap with multiplying.
template <class K>
__attribute__((noinline)) void multiply_unpacked(
    const Copy<K>& w, int chunk, int blocks, const Rows& rows, PanelSums* sums, uintptr_t later,
    int bytes
) {
    int share = divide_up(bytes, rows.count * blocks), asked = 0, due = 0;
    each_tile<TILE>(rows.count, [&](int first, auto size) INLINED {
        multiply_tile<K, size>(&w, chunk, blocks, rows, first, sums + first, [&]() INLINED {
            for (due += share * size; asked < due; asked += LINE) {
                __builtin_prefetch(reinterpret_cast<const void*>(later + asked));
            }
        });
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

// These add to `sums`.

template <class Format, class K = typename Format::K>
void multiply_quantized(const uint8_t* panel, int columns, const Rows& rows, PanelSums* sums) {
    if (rows.count <= (std::is_same_v<Format, Q8_0> ? MOST_DIRECT_Q8 : MOST_DIRECT)) {
        return each_chunk<Format>(panel, columns, [&](Format w, int chunk, int count) INLINED {
            each_tile<DIRECT_TILE>(rows.count, [&](int first, auto size) INLINED {
                multiply_tile<K, size>(&w, chunk, count / BLOCK, rows, first, sums + first, [] {});
            });
        });
    }
    each_chunk<Format>(panel, columns, [&](Format w, int chunk, int count) INLINED {
        Copy<K> unpacked;
        each_block<Format::UNROLLED>(count / BLOCK, [&](int b) INLINED {
            ROLLED for (int part = 0; part < PARTS; part++) unpacked.fill(w, b, part);
        });
        uintptr_t later = uintptr_t(w.chunk) + 2 * CHUNK_BYTES<Format>;
        int bytes = CHUNK_BYTES<Format> * count / CHUNK;
        multiply_unpacked<K>(unpacked, chunk, count / BLOCK, rows, sums, later, bytes);
    });
}

template <int T, int S = 1, class Format>
INLINE void multiply_float_tile(
    const Format* w, int count, const FloatChunk* const* x, PanelSums* sums, bool first
) {
    Floats tile[S * T][PARTS] = {};
    for (int c = 0; c < count; c++) {
        UNROLL for (int s = 0; s < S; s++) {
            if (first) ask_for_weights(w[s], c * PANEL * Format::SIZE, 1);
            Floats weights[PARTS];
            UNROLL for (int p = 0; p < PARTS; p++) weights[p] = w[s].column(c, p);
            UNROLL for (int t = 0; t < T; t++) {
                Floats value = splat(x[t]->values[c]);
                UNROLL for (int p = 0; p < PARTS; p++) {
                    tile[s * T + t][p] = fma(weights[p], value, tile[s * T + t][p]);
                }
            }
        }
    }
    UNROLL for (int t = 0; t < S * T; t++) {
        UNROLL for (int p = 0; p < PARTS; p++) sums[t][p] += tile[t][p];
    }
}

template <class Format>
void multiply_floats(const uint8_t* panel, int columns, const Rows& rows, PanelSums* sums) {
    each_chunk<Format>(panel, columns, [&](Format w, int chunk, int count) INLINED {
        each_tile<FLOAT_TILE>(rows.count, [&](int first, auto size) INLINED {
            const FloatChunk* x[size];
            for (int t = 0; t < size; t++) x[t] = rows.at<FloatChunk>(chunk, first + t);
            multiply_float_tile<size>(&w, count, x, sums + first, first == 0);
        });
    });
}

// One row times STREAMS panels, which are `stride` bytes apart.
template <class Format>
void multiply_streams(
    const uint8_t* panel, size_t stride, int columns, const Rows& row, PanelSums* sums
) {
    each_chunk<Format>(panel, columns, [&](Format first, int chunk, int count) INLINED {
        Format w[STREAMS];
        UNROLL for (int s = 0; s < STREAMS; s++) {
            w[s].chunk = first.chunk + s * stride;
            w[s].ahead = Format::COLUMNS < CHUNK ? 512 : 1024;
        }
        if constexpr (Format::COLUMNS == 1) {
            const FloatChunk* x = row.at<FloatChunk>(chunk, 0);
            multiply_float_tile<1, STREAMS>(w, count, &x, sums, true);
        } else {
            using K = typename Format::K;
            multiply_tile<K, 1, STREAMS>(w, chunk, count / BLOCK, row, 0, sums, [] {});
        }
    });
}

}  // namespace loom
