// Searches for the scales that bring small integers closest to some weights.
//
// Each lane has a problem of its own, so that its sums are taken one term after another. The
// trials, and the order of every rounding, are those that give ggml's results.
#pragma once

#include "vector.h"

namespace loom {

constexpr float NEGLIGIBLE = 1e-15f;

INLINE Floats root(Floats v) {
    for (int lane = 0; lane < LANES; lane++) v[lane] = __builtin_sqrtf(v[lane]);
    return v;
}

// Beyond 2^22 it wraps around.
INLINE Ints nearest(Floats v) { return (as<Ints>(v + ROUNDER) & 0x7fffff) - 0x400000; }
INLINE Ints at_most(Ints v, int most) { return smaller(v, most + Ints{}); }
INLINE Ints nearest(Floats v, int least, int most) {
    return larger(at_most(nearest(v), most), least + Ints{});
}

// The value of the greatest magnitude, with its sign.
template <int COUNT>
INLINE Floats extreme(const Floats* x) {
    Floats found = {};
    for (int i = 0; i < COUNT; i++) found = magnitude(x[i]) > magnitude(found) ? x[i] : found;
    return found;
}

// x is about scale * level + base, where the level is the nearest to (x - origin) * stretch.
struct Line {
    Floats scale, base, origin, stretch;
};

// A search spreads the values over `first + step * trial` more levels than there are.
struct Trials {
    float first, step;
    int count;
};

// For levels from 0 to `top`, and a base that is not positive. `w` weighs each squared error.
template <int COUNT>
Line fit_line(const Floats* x, const Floats* w, int top, Trials trials) {
    Floats low = x[0], high = x[0], sum_w = {}, sum_x = {}, levels[COUNT];
    for (int i = 0; i < COUNT; i++) {
        low = smaller(x[i], low), high = larger(x[i], high);
        sum_w += w[i], sum_x += w[i] * x[i];
    }
    low = smaller(Floats{}, low);
    auto error = [&](const Line& line) INLINED {
        Floats total = {};
        for (int i = 0; i < COUNT; i++) {
            Floats miss = line.scale * levels[i] + line.base - x[i];
            total += w[i] * (miss * miss);
        }
        return total;
    };
    Ints flat = high == low;
    Floats stretch = flat ? Floats{} : float(top) / (high - low);
    Line best = {flat ? Floats{} : 1.0f / stretch, low, low, stretch};
    for (int i = 0; i < COUNT; i++) levels[i] = to_floats(nearest(stretch * (x[i] - low), 0, top));
    Floats least = error(best);

    for (int trial = 0; trial < trials.count; trial++) {
        Line line;
        line.origin = best.base;
        line.stretch = (trials.first + trials.step * trial + top) / (high - line.origin);
        Floats sum_l = {}, sum_ll = {}, sum_lx = {};
        for (int i = 0; i < COUNT; i++) {
            levels[i] = to_floats(nearest(line.stretch * (x[i] - line.origin), 0, top));
            Floats weighed = w[i] * levels[i];
            sum_l += weighed, sum_ll += weighed * levels[i], sum_lx += weighed * x[i];
        }
        // Least squares, and through zero where the base would be positive.
        Floats determinant = sum_w * sum_ll - sum_l * sum_l;
        Floats base = (sum_ll * sum_x - sum_l * sum_lx) / determinant;
        line.scale = base > 0.0f ? sum_lx / sum_ll : (sum_w * sum_lx - sum_x * sum_l) / determinant;
        line.base = smaller(Floats{}, base);
        Floats total = error(line);
        Ints better = ~flat & (determinant > 0.0f) & (total < least);
        least = better ? total : least;
        for (auto part : {&Line::scale, &Line::base, &Line::origin, &Line::stretch}) {
            best.*part = better ? line.*part : best.*part;
        }
    }
    return best;
}

// For levels from -half to half - 1, and no base. Negligible values get no scale and no stretch.
template <int COUNT>
Line fit_signed(const Floats* x, const Floats* w, int half) {
    Floats peak = extreme<COUNT>(x), gain = {};
    Line best = {};
    auto attempt = [&](int tenths) INLINED {
        Floats stretch = -(half + 0.1f * tenths) / peak, sum_lx = {}, sum_ll = {};
        for (int i = 0; i < COUNT; i++) {
            Floats level = to_floats(nearest(stretch * x[i], -half, half - 1));
            sum_lx += w[i] * x[i] * level, sum_ll += w[i] * level * level;
        }
        Ints better = tenths ? (sum_ll > 0.0f) & (sum_lx * sum_lx > gain * sum_ll) : ~Ints{};
        better &= magnitude(peak) >= NEGLIGIBLE;
        Floats scale = sum_ll != 0.0f ? sum_lx / sum_ll : Floats{};
        gain = better ? scale * sum_lx : gain;
        best.scale = better ? scale : best.scale, best.stretch = better ? stretch : best.stretch;
    };
    attempt(0);
    for (int tenths = -9; tenths <= 9; tenths++) {
        if (tenths) attempt(tenths);
    }
    return best;
}

// For a few values that are not negative. It returns their scale, and leaves a byte for each.
template <int COUNT>
Floats fit_unsigned(const Floats* x, const Floats* w, int top, Ints* levels) {
    Floats peak = {}, least = {}, stretch = {}, sum_lx = {}, sum_ll = {};
    for (int i = 0; i < COUNT; i++) peak = larger(peak, x[i]);
    for (int tenths : {0, -4, -3, -2, -1, 1, 2, 3, 4}) {
        Floats tried = (0.1f * tenths + top) / peak, total = {};
        for (int i = 0; i < COUNT; i++) {
            Ints level = nearest(tried * x[i]);
            Floats miss =
                x[i] - 1.0f / tried * to_floats(tenths ? at_most(level, top) : level & 255);
            total += w[i] * miss * miss;
        }
        Ints better = tenths ? total < least : ~Ints{};
        least = better ? total : least, stretch = better ? tried : stretch;
    }
    for (int i = 0; i < COUNT; i++) {
        Floats level = to_floats(levels[i] = at_most(nearest(stretch * x[i]), top));
        sum_lx += w[i] * x[i] * level, sum_ll += w[i] * level * level;
        levels[i] &= 255;
    }
    // Each level in turn moves to where the scale of the others would put it, if that helps.
    for (int round = 0; round < 5; round++) {
        for (int i = 0; i < COUNT; i++) {
            Floats old = to_floats(levels[i]);
            Floats lx = sum_lx - w[i] * x[i] * old, ll = sum_ll - w[i] * old * old;
            Ints moved = at_most(nearest(x[i] * ll / lx), top);
            Ints better = (lx > 0.0f) & (ll > 0.0f) & (moved != levels[i]);
            lx += w[i] * x[i] * to_floats(moved), ll += w[i] * to_floats(moved) * to_floats(moved);
            better &= lx * lx * sum_ll > sum_lx * sum_lx * ll;
            levels[i] = better ? moved & 255 : levels[i];
            sum_lx = better ? lx : sum_lx, sum_ll = better ? ll : sum_ll;
        }
    }
    Ints counts = peak >= NEGLIGIBLE;
    for (int i = 0; i < COUNT; i++) levels[i] &= counts;
    return counts & (sum_ll > 0.0f) ? sum_lx / sum_ll : Floats{};
}

}  // namespace loom
