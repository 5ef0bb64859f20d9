// A row's softmax over one segment of positions, and how segments are put together.
//
// Scores are in units of ln 2, so a weight is exp2(score - peak). Weights are not divided by their
// total until the last segment.
#pragma once

#include "pages.h"

namespace loom {

constexpr int SEGMENT_PAGES = 8, SEGMENT = SEGMENT_PAGES * PAGE;
constexpr float LOG2_E = 1.44269504f;

struct Range {
    int first, end;
};

// A row's sum of values becomes `keep` times itself, plus `add` times a segment's.
struct Blend {
    float keep, add;
    INLINE Floats operator()(Floats before, Floats values) const {
        return fma(before, splat(keep), values * add);
    }
};

struct Softmax {
    // The peak is finite, so that a row that sees nothing of a segment gets weights of 0.
    float peak = -__FLT_MAX__, total = 0;

    INLINE Blend merge(Softmax later) {
        float both = larger(peak, later.peak);
        Floats factors = exp2(Floats{peak - both, later.peak - both});
        *this = {both, total * factors[0] + later.total * factors[1]};
        return {factors[0], factors[1]};
    }
};

// Turns a row's scores for some pages of a segment into weights. It sees the positions `seen`.
INLINE Softmax weigh(float* scores, Range pages, Range seen, float soft_cap) {
    int first = pages.first * PAGE, end = pages.end * PAGE;
    if (soft_cap != 0) {
        float cap = soft_cap * LOG2_E;
        for (int i = first; i < end; i += LANES) {
            store(scores + i, tanh(load<Floats>(scores + i) / cap) * cap);
        }
    }
    if (seen.first > first || seen.end < end) {
        for (int i = first; i < end; i += LANES) {
            Floats at = lane_numbers() + float(i), unseen = splat(-__builtin_inff());
            Ints is_seen = (at >= float(seen.first)) & (at < float(seen.end));
            store(scores + i, is_seen ? load<Floats>(scores + i) : unseen);
        }
    }
    Floats peaks = splat(Softmax().peak);
    for (int i = first; i < end; i += LANES) peaks = larger(load<Floats>(scores + i), peaks);
    float peak = max_of(peaks);
    FloatSum<PAGE> sum;
    for (int i = first; i < end; i += PAGE) {
        UNROLL for (int p = 0; p < PAGE_PARTS; p++) {
            Floats weights = exp2(load<Floats>(scores + i + p * LANES) - peak);
            store(scores + i + p * LANES, weights);
            sum.parts[p] += weights;
        }
    }
    return {peak, sum.total()};
}

// Rounds 16 values times a factor to a word for each step: | 0 8 | 1 9 | ...
INLINE void round_to_steps(const float* values, float factor, uint32_t* words) {
    uint32_t rounded[PAGE];
    UNROLL for (int i = 0; i < PAGE; i += LANES) {
        store(rounded + i, fma(load<Floats>(values + i), splat(factor), splat(ROUNDER)));
    }
    constexpr int WIDTH = std::min(LANES, STEPS);
    typedef uint32_t Some __attribute__((vector_size(4 * WIDTH)));
    UNROLL for (int j = 0; j < STEPS; j += WIDTH) {
        store(
            words + j, (load<Some>(rounded + j) & 0xffff) | load<Some>(rounded + STEPS + j) << 16
        );
    }
}

// Rounds a row's weights, times the values' scales, to 16 bits. Returns what a level is worth.
// Their sum with values' levels of less than `value_peak` fits in 32 bits.
INLINE float round_weights(
    const float* weights, const float* scales, Range pages, int value_peak, uint32_t* words
) {
    alignas(LINE) float scaled[SEGMENT];
    Floats peaks = {};
    FloatSum<PAGE> sum;
    for (int page = pages.first; page < pages.end; page++) {
        UNROLL for (int p = 0; p < PAGE_PARTS; p++) {
            int i = page * PAGE + p * LANES;
            Floats v = load<Floats>(weights + i) * load<Floats>(scales + i);
            store(scaled + i, v);
            peaks = larger(peaks, magnitude(v)), sum.parts[p] += magnitude(v);
        }
    }
    // The largest gets a whole level, so it is exact, and so are any that equal it.
    float peak = max_of(peaks), max_sum = 0x1p31f / value_peak - SEGMENT;
    float level = int(smaller(max_sum * peak / sum.total(), float(INT16_MAX)));
    float factor = peak > 0 ? level / peak : 0;
    for (int page = pages.first; page < pages.end; page++) {
        round_to_steps(scaled + page * PAGE, factor, words + page * STEPS);
    }
    return peak / level;
}

}  // namespace loom
