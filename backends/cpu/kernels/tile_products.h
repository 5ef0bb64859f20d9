// The integer products of attention: some rows' queries times keys, and their weights times values.
//
// Both are the same loop. The registers hold sums for | N times 16 lanes | x R rows. Each step of a
// run loads 16 words of levels, and broadcasts a word of each row to meet them.
#pragma once

#include "softmax.h"

namespace loom {

// Each broadcast must meet two vectors, or the loads set the pace.
constexpr int RUNS = PAGE_PARTS == 1 ? 2 : 1;
constexpr int ROW_TILE = FLOAT_TILE * sizeof(Words) / sizeof(PairSum);

using QueryWords = uint32_t[LARGEST_HEAD / 2];
using WeightWords = uint32_t[SEGMENT / 2];
using Scores = float[SEGMENT];

// Rotates a token's query and rounds it to words. Returns what a level is worth.
INLINE float prepare_query(
    const Attention& a, const float* rotations, int token, const float* unrotated, uint32_t* words
) {
    alignas(LINE) float query[LARGEST_HEAD];
    rotate(a, rotations, token, unrotated, query);
    spread(a, query, a.key_type, a.head_size);
    float unit = largest_span_norm(query, a.head_size) * (2 / KEY_NORM);
    float factor = unit > 1e-20f ? 1 / unit : 0;
    for (int d = 0; d < a.head_size; d += PAGE) round_to_steps(query + d, factor, words + d / 2);
    return unit;
}

// Covers a range with tiles of SIZE, and then smaller ones.
template <int SIZE, class Tile>
INLINE void each_tile(int first, int end, Tile tile) {
    for (; first + SIZE <= end; first += SIZE) tile(first, std::integral_constant<int, SIZE>{});
    if constexpr (SIZE > 1) each_tile<std::min(SIZE - 1, 6)>(first, end, tile);
}

// The tiles of a segment, which are asked for while those of another are read. Memory is quickest
// if they take turns, so each step of a run asks for a line of another tile.
struct Lookahead {
    const uint8_t* tiles[SEGMENT_PAGES];
};

// `done` is how many runs of the segment have been read before these.
template <int BITS, int R, int N, class Row>
INLINE void add_runs(
    PairSum (&sums)[R][N * PAGE_PARTS], const uint8_t* const (&runs)[N], const Row* rows,
    int first_word, const Lookahead& later, int done
) {
    constexpr int PARTS = N * PAGE_PARTS, FIELDS = 16 / BITS;
    UNROLL for (int step = 0; step < STEPS; step++) {
        int offset = step / FIELDS * STEP_BYTES;
        constexpr int SHARE = run_bytes(BITS) / SEGMENT_PAGES;
        prefetch(later.tiles[step], done * SHARE, N * SHARE);
        Shorts levels[PARTS];
        UNROLL for (int p = 0; p < PARTS; p++) {
            int n = p / PAGE_PARTS, part = p % PAGE_PARTS;
            Shorts own = levels_of<BITS>(load<Shorts>(runs[n] + offset + part * 4 * LANES), step);
            pin(own), levels[p] = own;
        }
        UNROLL for (int r = 0; r < R; r++) {
            Shorts pair = as<Shorts>(splat(rows[r][first_word + step]));
            UNROLL for (int p = 0; p < PARTS; p++) {
                sums[r][p] = dot_pairs(sums[r][p], levels[p], pair);
            }
        }
    }
}

// Scores N pages of a segment, from `page` on.
template <int BITS, int R, int N>
INLINE void score(
    TileLayout layout, const uint8_t* const* keys, const Lookahead& later,
    const QueryWords* queries, const float* units, Scores* scores, int page
) {
    constexpr int PARTS = N * PAGE_PARTS;
    constexpr int AT_A_TIME = BITS == 16 ? SPAN / PAGE : 2;
    int runs = layout.size / PAGE;
    ROLLED for (int first = 0; first < runs; first += AT_A_TIME) {
        PairSum sums[R][PARTS] = {};
        int end = std::min(first + AT_A_TIME, runs);
        asm("" : "+r"(end));  // Or GCC would spend a vector register on the minimum.
        ROLLED for (int run = first; run < end; run++) {
            const uint8_t* now[N];
            int at = layout.run_at(0) + run * run_bytes(BITS);
            UNROLL for (int n = 0; n < N; n++) now[n] = keys[n] + at;
            add_runs<BITS, R, N>(sums, now, queries, run * STEPS, later, page * runs + run * N);
        }
        UNROLL for (int p = 0; p < PARTS; p++) {
            const uint8_t* scales =
                keys[p / PAGE_PARTS] + layout.scales_at(BITS == 16 ? 0 : first / 2);
            Floats scale = load_halves(scales + p % PAGE_PARTS * LANES * sizeof(Half));
            UNROLL for (int r = 0; r < R; r++) {
                float* to = scores[r] + page * PAGE + p * LANES;
                Floats sum = to_floats(total_of(sums[r][p])), factor = scale * units[r];
                store(to, first ? fma(sum, factor, load<Floats>(to)) : sum * factor);
            }
        }
    }
}

// Where a segment's values are: N runs that follow one another, in each of some pages.
struct ValueRuns {
    Range pages;
    const uint8_t* now[SEGMENT_PAGES];
};

// Blends the rows' weighted values into their sums, from `run` on.
template <int BITS, int R, int N>
INLINE void mix(
    const ValueRuns& values, const WeightWords* weights, const float* units, const Blend* blends,
    float* const* mixed, int run, const Lookahead& later
) {
    constexpr int PARTS = N * PAGE_PARTS;
    PairSum sums[R][PARTS] = {};
    ROLLED for (int page = values.pages.first; page < values.pages.end; page++) {
        const uint8_t* now[N];
        UNROLL for (int n = 0; n < N; n++) now[n] = values.now[page] + n * run_bytes(BITS);
        int done = run * SEGMENT_PAGES + page * N;
        add_runs<BITS, R, N>(sums, now, weights, page * STEPS, later, done);
    }
    UNROLL for (int r = 0; r < R; r++) {
        Blend blend = blends[r];
        float unit = units[r], *to = mixed[r] + run * PAGE;
        UNROLL for (int p = 0; p < PARTS; p++) {
            Floats sum = to_floats(total_of(sums[r][p])) * unit;
            store(to + p * LANES, blend(load<Floats>(to + p * LANES), sum));
        }
    }
}

// A run of keys as a run of 16-bit values.
template <int BITS>
void values_of_keys(const uint8_t* keys, uint8_t* values) {
    typedef int16_t Eight __attribute__((vector_size(16)));
    typedef uint32_t Four __attribute__((vector_size(16)));
    auto low = [](Four a, Four b) INLINED { return Four{a[0], b[0], a[1], b[1]}; };
    auto high = [](Four a, Four b) INLINED { return Four{a[2], b[2], a[3], b[3]}; };
    UNROLL for (int j = 0; j < STEPS; j += 4) {
        UNROLL for (int slot = 0; slot < STEPS; slot += 4) {
            // A word of pairs[h][i] has slots s and s + 8, of dimension j + i or j + i + 8.
            Four pairs[2][4];
            UNROLL for (int i = 0; i < 4; i++) {
                const uint8_t* step = keys + (j + i) * BITS / 16 * STEP_BYTES + 4 * slot;
                Eight a = levels_of<BITS>(load<Eight>(step), j + i);
                Eight b = levels_of<BITS>(load<Eight>(step + 4 * STEPS), j + i);
                pin(a), pin(b);  // Or GCC would load them value by value.
                pairs[0][i] = as<Four>(Eight{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]});
                pairs[1][i] = as<Four>(Eight{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]});
            }
            UNROLL for (int h = 0; h < 2; h++) {
                // Two rounds of interleaving transpose 4 by 4.
                Four a = low(pairs[h][0], pairs[h][2]), b = high(pairs[h][0], pairs[h][2]);
                Four c = low(pairs[h][1], pairs[h][3]), d = high(pairs[h][1], pairs[h][3]);
                uint8_t* to = values + (slot + 2 * h) * STEP_BYTES + 4 * j;
                store(to, low(a, c)), store(to + 4 * STEPS, high(a, c));
                store(to + STEP_BYTES, low(b, d)), store(to + STEP_BYTES + 4 * STEPS, high(b, d));
            }
        }
    }
}

}  // namespace loom
