// Writes the K types, a block of 256 weights in each lane.
//
//   Q4_K   | scale: F16 | scale of the bases: F16 | 8 factors and 8 bases of 6 bits | nibbles |
//   Q5_K   the same, with 32 bytes of fifth bits before the nibbles
//   Q6_K   | nibbles | 64 bytes of the upper two bits | 16 signed factors | scale: F16 |
#include "fitting.h"
#include "node.h"

namespace loom {
namespace {

constexpr int WEIGHTS = 256;

// Leaves the two bytes of an F16, and returns the value that they hold.
Floats put_half(Floats value, Ints* bytes) {
    Half halves[LANES];
    store_halves(halves, value);
    bytes[0] = as<Ints>(load_shorts(halves)), bytes[1] = bytes[0] >> 8;
    return load_halves(halves);
}

Floats sum_of_squares(const Floats* x, int count) {
    Floats total = {};
    for (int i = 0; i < count; i++) total += x[i] * x[i];
    return total;
}

// The largest gets the last level.
Floats spread(const Floats* x, Ints* levels) {
    Floats peak = {};
    for (int g = 0; g < 8; g++) peak = larger(x[g], peak);
    Floats stretch = peak > 0.0f ? 63.0f / peak : Floats{};
    for (int g = 0; g < 8; g++) levels[g] = at_most(nearest(stretch * x[g]) & 255, 63);
    return peak / 63.0f;
}

// Four factors and four bases have a byte each. The other eight have a nibble, and its spare bits.
// Afterwards the arguments hold what a reader will find.
void put_factors(Ints* factors, Ints* bases, Ints* bytes) {
    for (int g = 0; g < 4; g++) {
        bytes[g] = (factors[g] | factors[g + 4] >> 4 << 6) & 255;
        bytes[g + 4] = (bases[g] | bases[g + 4] >> 4 << 6) & 255;
        bytes[g + 8] = (factors[g + 4] & 15) | (bases[g + 4] & 15) << 4;
        factors[g] = bytes[g] & 63, factors[g + 4] = (factors[g + 4] & 15) | bytes[g] >> 6 << 4;
        bases[g] = bytes[g + 4] & 63, bases[g + 4] = (bases[g + 4] & 15) | bytes[g + 4] >> 6 << 4;
    }
}

// Runs of `run` levels take the low and the high nibbles in turn.
void put_nibbles(const Ints* levels, int run, Ints* bytes) {
    for (int i = 0; i < WEIGHTS / 2; i++) {
        const Ints* low = levels + i + i / run * run;
        bytes[i] = (low[0] & 15) | low[run] << 4;
    }
}

template <int BITS>
struct WithBases {
    static constexpr int SIZE = 16 + 32 * BITS, GROUP = 32, TOP = (1 << BITS) - 1;

    static void encode(const Floats* x, const Floats* importance, Ints* bytes) {
        Trials trials = BITS == 4 ? Trials{-1.0f, 0.1f, 21} : Trials{-0.5f, 0.1f, 16};
        if (importance) trials = {-0.9f, 0.05f, 37};
        Floats variance = importance ? 2.0f * sum_of_squares(x, WEIGHTS) / WEIGHTS : Floats{};
        Floats scales[8], depths[8], totals[8] = {};
        Line lines[8];
        for (int g = 0; g < 8; g++) {
            const Floats* own = x + g * GROUP;
            Floats w[GROUP], typical = root(sum_of_squares(own, GROUP) / GROUP);
            for (int i = 0; i < GROUP; i++) {
                w[i] = importance ? importance[g * GROUP + i] * root(variance + own[i] * own[i])
                                  : typical + magnitude(own[i]);
                totals[g] += w[i];
            }
            lines[g] = fit_line<GROUP>(own, w, TOP, trials);
            scales[g] = lines[g].scale, depths[g] = -lines[g].base;
        }
        auto share = [&](const Floats* values, Ints* levels) {
            if (!importance) return spread(values, levels);
            Floats scale = fit_unsigned<8>(values, totals, 63, levels);
            for (int g = 0; BITS == 5 && g < 8; g++) levels[g] = at_most(levels[g], 63);
            return scale;
        };
        Ints factors[8], bases[8], levels[WEIGHTS];
        Floats scale = put_half(share(scales, factors), bytes);
        Floats depth = put_half(share(depths, bases), bytes + 2);
        put_factors(factors, bases, bytes + 4);
        for (int g = 0; g < 8; g++) {
            Floats step = scale * to_floats(factors[g]), lift = depth * to_floats(bases[g]);
            for (int i = g * GROUP; i < (g + 1) * GROUP; i++) {
                Floats searched = lines[g].stretch * (x[i] - lines[g].origin);
                levels[i] = nearest(step != 0.0f ? (x[i] + lift) / step : searched, 0, TOP);
            }
        }
        for (int i = 0; BITS == 5 && i < GROUP; i++) {
            bytes[16 + i] = Ints{};
            for (int g = 0; g < 8; g++) bytes[16 + i] |= levels[g * GROUP + i] >> 4 << g;
        }
        put_nibbles(levels, GROUP, bytes + SIZE - WEIGHTS / 2);
    }
};

struct SixBits {
    static constexpr int SIZE = 210, GROUP = 16;

    static void encode(const Floats* x, const Floats* importance, Ints* bytes) {
        Floats scales[16], stretches[16];
        for (int g = 0; g < 16; g++) {
            const Floats* own = x + g * GROUP;
            Floats w[GROUP];
            for (int i = 0; i < GROUP; i++) {
                w[i] = importance ? importance[g * GROUP + i] : own[i] * own[i];
            }
            Line line = fit_signed<GROUP>(own, w, 32);
            scales[g] = line.scale, stretches[g] = line.stretch;
        }
        Floats peak = extreme<16>(scales), stretch = -128.0f / peak;
        Floats scale = put_half(1.0f / stretch, bytes + 208);
        Ints levels[WEIGHTS];
        for (int g = 0; g < 16; g++) {
            bytes[192 + g] = at_most(nearest(stretch * scales[g]), 127);
            Floats step = scale * to_floats(bytes[192 + g]);
            for (int i = g * GROUP; i < (g + 1) * GROUP; i++) {
                Floats searched = stretches[g] != 0.0f ? stretches[g] * x[i] : splat(-32.0f);
                levels[i] = 32 + nearest(step != 0.0f ? x[i] / step : searched, -32, 31);
            }
        }
        put_nibbles(levels, 64, bytes);
        for (int i = 0; i < 64; i++) {
            const Ints* first = levels + i / 32 * 128 + i % 32;
            bytes[128 + i] = Ints{};
            for (int run = 0; run < 4; run++) bytes[128 + i] |= first[32 * run] >> 4 << 2 * run;
        }
        for (int i = 0; i < SIZE; i++) bytes[i] &= magnitude(peak) >= NEGLIGIBLE;
    }
};

// Lane n gets block `first + n` of `blocks`, which start again after their last.
void gather(const float* from, int64_t first, int64_t blocks, Floats* to) {
    float turned[WEIGHTS][LANES];
    for (int lane = 0; lane < LANES; lane++) {
        const float* block = from + (first + lane) % blocks * WEIGHTS;
        for (int i = 0; i < WEIGHTS; i++) turned[i][lane] = block[i];
    }
    __builtin_memcpy(to, turned, sizeof turned);
}

template <class Type>
bool encode(const float* from, const float* importance, uint8_t* to, int64_t blocks, int across) {
    for (int64_t first = 0; first < blocks; first += LANES) {
        Floats x[WEIGHTS], w[WEIGHTS];
        Ints bytes[Type::SIZE];
        uint8_t turned[Type::SIZE][LANES];
        gather(from, first, blocks, x);
        if (importance) gather(importance, first, across, w);
        Type::encode(x, importance ? w : nullptr, bytes);
        for (int i = 0; i < Type::SIZE; i++) store_low_bytes(turned[i], as<Words>(bytes[i]));
        for (int lane = 0; lane < std::min<int64_t>(LANES, blocks - first); lane++) {
            for (int i = 0; i < Type::SIZE; i++) *to++ = turned[i][lane];
        }
    }
    return true;
}

}  // namespace

// `importance` is null, or weighs each of a row's `columns`. The result says whether there is a
// kernel for the type.
EXPORT int loom_quantize(
    const float* from, int type, uint8_t* to, int64_t count, const float* importance, int columns
) {
    int64_t blocks = count / WEIGHTS;
    switch (type) {
        case GGML_TYPE_Q4_K:
            return encode<WithBases<4>>(from, importance, to, blocks, columns / WEIGHTS);
        case GGML_TYPE_Q5_K:
            return encode<WithBases<5>>(from, importance, to, blocks, columns / WEIGHTS);
        case GGML_TYPE_Q6_K:
            return encode<SixBits>(from, importance, to, blocks, columns / WEIGHTS);
        default:
            return false;
    }
}

}  // namespace loom
