#include "activations.h"

#include <functional>

namespace loom {
namespace {

float inverse_rms(const float* row, int columns, float epsilon) {
    Floats squares[4] = {};
    for (int start = 0; start < columns; start += 4 * LANES) {
        UNROLL for (int i = 0; i < 4; i++) {
            int column = std::min(start + i * LANES, columns);
            Floats v = load_up_to(row + column, columns - column);
            squares[i] = fma(v, v, squares[i]);
        }
    }
    float sum = sum_of((squares[0] + squares[1]) + (squares[2] + squares[3]));
    return 1 / __builtin_sqrtf(sum / columns + epsilon);
}

// Rounds COUNT values to bytes, and returns their scale. A NaN or infinity makes that non-finite.
template <int COUNT>
INLINE float round_to_bytes(const float* values, int8_t* bytes) {
    Ints peaks = {};  // As integers, magnitudes keep their order, and NaN is the largest.
    UNROLL for (int i = 0; i < COUNT; i += LANES) {
        peaks = larger(peaks, load<Ints>(values + i) & 0x7fffffff);
    }
    float peak = as<float>(max_of(peaks));
    Floats inverse = splat(peak > 1e-30f ? 127 / peak : 0);
    UNROLL for (int i = 0; i < COUNT; i += LANES) {
        Floats rounded = fma(load<Floats>(values + i), inverse, splat(ROUNDER));
        store_low_bytes(bytes + i, as<Words>(rounded));
    }
    return peak * (1.0f / 127);
}

// The sums of the values that meet in the two halves of a narrow Sum.
struct Sums {
    int low, high;

    INLINE uint32_t less(int offset) const {
        if (!NARROW_SUMS) return uint32_t(-offset * (low + high));
        return uint16_t(-offset * low) | uint32_t(-offset * high) << 16;
    }
};

INLINE Sums sums_of_16(const int8_t* bytes) {
    constexpr uint64_t EVEN = 0x00ff00ff00ff00ff, SIGNS = 0x8080808080808080;
    uint64_t a = load<uint64_t>(bytes) ^ SIGNS, b = load<uint64_t>(bytes + 8) ^ SIGNS;
    uint64_t pairs = (a & EVEN) + (a >> 8 & EVEN) + (b & EVEN) + (b >> 8 & EVEN);
    uint32_t both = uint32_t(pairs + (pairs >> 32));
    return {int(both & 0xffff) - 8 * 128, int(both >> 16) - 8 * 128};
}

void quantize(const float* values, int blocks, Form form, ByteChunk& chunk) {
    if (form == Form::SCALE_PER_CHUNK) {
        std::fill_n(chunk.scales, BLOCKS, round_to_bytes<CHUNK>(values, chunk.values));
    } else {
        for (int b = 0; b < blocks; b++) {
            chunk.scales[b] = round_to_bytes<BLOCK>(values + b * BLOCK, chunk.values + b * BLOCK);
        }
    }
    for (int b = 0; b < blocks; b++) {
        Sums first = sums_of_16(chunk.values + b * BLOCK);
        Sums second = sums_of_16(chunk.values + b * BLOCK + 16);
        Sums whole = {first.low + second.low, first.high + second.high};
        chunk.sums[b] = chunk.scales[b] * float(whole.low + whole.high);
        chunk.less_8[b] = whole.less(8);
        chunk.less_16[b] = whole.less(16);
        if (!NARROW_SUMS) chunk.less_128[b] = whole.less(128);
        chunk.less_32[2 * b] = first.less(32);
        chunk.less_32[2 * b + 1] = second.less(32);
    }
}

void widen_chunk(const ByteChunk& from, int blocks, WideChunk& to) {
    for (int b = 0; b < blocks; b++) {
#ifdef LOOM_NARROW
        Words bytes = {};  // A vector may be wider than a block.
        __builtin_memcpy(&bytes, from.values + b * BLOCK, BLOCK);
        Split words = split_bytes(bytes);
        __builtin_memcpy(to.even + b * BLOCK / 4, &words.even, BLOCK);
        __builtin_memcpy(to.odd + b * BLOCK / 4, &words.odd, BLOCK);
        to.less_pairs[b] = -fold<uint32_t>(multiply_pairs(words.even, words.odd), std::plus<>());
#endif
        to.scales[b] = from.scales[b];
    }
}

}  // namespace

void prepare_row(const float* row, Norm norm, Form form, bool wide, Prepared into, int number) {
    int columns = into.columns;
    float factor = norm.weight ? inverse_rms(row, columns, norm.epsilon) : 1;
    for (int start = 0; start < columns; start += CHUNK) {
        int count = std::min(CHUNK, columns - start);
        const float* values = row + start;
        alignas(LINE) float normalized[CHUNK];
        if (norm.weight) {
            for (int i = 0; i < count; i++) {
                normalized[i] = values[i] * factor * norm.weight[start + i];
            }
            values = normalized;
        }
        if (form == Form::FLOATS) {
            std::copy_n(values, count, into.at<FloatChunk>(start / CHUNK, number)->values);
            continue;
        }
        ByteChunk& bytes = *into.at<ByteChunk>(start / CHUNK, number);
        quantize(values, count / BLOCK, form, bytes);
        if (wide) widen_chunk(bytes, count / BLOCK, *into.at<WideChunk>(start / CHUNK, number));
    }
}

}  // namespace loom
