// Arithmetic on vectors that is the same for every instruction set.
//
// The library is compiled without contraction or reassociation of floats. So the source fixes
// every rounding, and two loops that spell the same operations give the same bits. No sum of floats
// may depend on LANES: see FloatSum.
#pragma once

#include <algorithm>

#include "isa.h"

namespace loom {

constexpr int LINE = 64;  // The bytes of a cache line.

// The rows of floats, two vectors wide, whose sums the registers hold.
constexpr int FLOAT_TILE = LANES == 16 ? 12 : 6;

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat(uint32_t value) { return value + Words{}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE int divide_up(int64_t a, int64_t b) { return int((a + b - 1) / b); }

// Both give their second argument if either is NaN.
template <class T>
INLINE T larger(T a, T b) {
    return a > b ? a : b;
}
template <class T>
INLINE T smaller(T a, T b) {
    return a < b ? a : b;
}

INLINE Floats lane_numbers() {
    Floats numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = float(lane);
    return numbers;
}

// The first `count` values, or all LANES if there are more. The other lanes are 0.
INLINE Floats load_up_to(const float* from, int count) {
    if (count >= LANES) return load<Floats>(from);
    float padded[LANES] = {};
    for (int i = 0; i < count; i++) padded[i] = from[i];
    return load<Floats>(padded);
}

INLINE void store_up_to(float* to, Floats v, int count) {
    if (count >= LANES) return store(to, v);
    for (int i = 0; i < count; i++) to[i] = v[i];
}

// Combines the lanes, by halves.
template <class Value, class Vector, class Combine>
INLINE Value fold(Vector v, Combine combine) {
    if constexpr (sizeof v == 2 * sizeof(Value)) {
        return combine(Value(v[0]), Value(v[1]));
    } else {
        typedef Value Narrower __attribute__((vector_size(sizeof v / 2)));
        const char* bytes = reinterpret_cast<const char*>(&v);
        Narrower both = combine(load<Narrower>(bytes), load<Narrower>(bytes + sizeof v / 2));
        return fold<Value>(both, combine);
    }
}

// A sum of floats in N running totals, where value i goes to total i % N on every instruction set.
template <int N>
struct FloatSum {
    static constexpr int PARTS = N / LANES;
    Floats parts[PARTS] = {};

    INLINE float total() {
        UNROLL for (int half = PARTS / 2; half; half /= 2) {
            UNROLL for (int p = 0; p < half; p++) parts[p] += parts[p + half];
        }
        return fold<float>(parts[0], [](auto a, auto b) { return a + b; });
    }
};

INLINE float sum_of_squares(const float* values, int count) {
    constexpr int N = 32;
    FloatSum<N> sum;
    for (int start = 0; start < count; start += N) {
        UNROLL for (int p = 0; p < sum.PARTS; p++) {
            int first = std::min(start + p * LANES, count);
            Floats v = load_up_to(values + first, count - first);
            sum.parts[p] = fma(v, v, sum.parts[p]);
        }
    }
    return sum.total();
}

INLINE Floats magnitude(Floats v) { return as<Floats>(as<Ints>(v) & INT32_MAX); }

INLINE float max_of(Floats v) {
    return fold<float>(v, [](auto a, auto b) { return larger(a, b); });
}
INLINE int32_t max_of(Ints v) {
    return fold<int32_t>(v, [](auto a, auto b) { return larger(a, b); });
}

// Adding this to a small float rounds it, and leaves the integer in the low bits.
constexpr float ROUNDER = 12582912.0f;

// Within 3e-7 of the truth, relatively, and exactly 1 at 0. It is 0 below -60, so that no product
// with it is subnormal.
INLINE Floats exp(Floats x) {
    Floats bounded = larger(splat(-61.0f), smaller(splat(88.0f), x));
    Floats rounded = fma(bounded, splat(1.44269504f), splat(ROUNDER));
    Floats n = rounded - ROUNDER;
    Floats r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), bounded));
    Floats series = splat(1.0f / 720);
    for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = fma(series, r, splat(term));
    }
    Floats power = as<Floats>((as<Words>(rounded) + 127) << 23);
    return x < -60.0f ? Floats{} : series * power;
}

// For x <= 0. Within 3e-6 of the truth, relatively, and exactly 1 at 0. It is 0 below -60.
INLINE Floats exp2(Floats x) {
    Floats rounded = x + (ROUNDER + 127), r = x - (rounded - (ROUNDER + 127));
    Floats series = splat(9.582853e-3f);
    for (float term : {5.5906425e-2f, 0.24024099f, 0.69312419f, 1.0f}) {
        series = fma(series, r, splat(term));
    }
    return x < -60.0f ? Floats{} : series * as<Floats>(as<Words>(rounded) << 23);
}

INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }

// x times the normal distribution function, whose tail is Abramowitz and Stegun's 7.1.26. The error
// is under 3e-7 |x|.
INLINE Floats gelu(Floats x) {
    Floats t = 1.0f / fma(larger(-x, x), splat(0.231641888f), splat(1.0f));
    Floats series = splat(1.061405429f);
    for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = fma(series, t, splat(term));
    }
    Floats tail = 0.5f * t * series * exp(-0.5f * x * x);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

// The absolute error is under 1e-6, which is all that a soft cap needs.
INLINE Floats tanh(Floats x) { return 1.0f - 2.0f / (1.0f + exp(x + x)); }

INLINE float half_to_float(Half half) {
    Half halves[LANES] = {half};
    return load_halves(halves)[0];
}

INLINE Half float_to_half(float value) {
    Half halves[LANES];
    store_halves(halves, splat(value));
    return halves[0];
}

// Asks for the lines of a range, which need not exist. Spread the requests among the arithmetic:
// a CPU drops those that come in a burst.
INLINE void prefetch(const void* start, ptrdiff_t offset, int bytes) {
    UNROLL for (int line = 0; line < bytes; line += LINE) {
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(start) + offset + line));
        asm volatile("");  // Keeps the compiler from gathering them.
    }
}

// The same for one line, which then waits in the L2 cache.
INLINE void prefetch_far(const void* start, ptrdiff_t offset) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(start) + offset), 0, 2);
    asm volatile("");
}

}  // namespace loom
