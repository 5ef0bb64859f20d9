#include "activations.h"

#include <functional>

namespace loom {
namespace {

float inverse_rms(const float* row, int columns, float epsilon) {
    return 1 / __builtin_sqrtf(sum_of_squares(row, columns) / columns + epsilon);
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

// For each run of COLUMNS in a chunk, the sums of the values that meet in the two halves of a
// narrow Sum. They are the halves of a word, and have 128 added for each value.
template <int COLUMNS>
struct Sums {
    static constexpr int COUNT = CHUNK / COLUMNS;
    uint32_t words[COUNT];

    INLINE int low(int i) const { return int(words[i] & 0xffff) - 64 * COLUMNS; }
    INLINE int high(int i) const { return int(words[i] >> 16) - 64 * COLUMNS; }

    INLINE Sums<2 * COLUMNS> of_pairs() const {
        Sums<2 * COLUMNS> longer;
        ROLLED for (int i = 0; i < COUNT / 2; i++) longer.words[i] =
            words[2 * i] + words[2 * i + 1];
        return longer;
    }
    INLINE void store_less(int offset, uint32_t* to) const {
        ROLLED for (int i = 0; i < COUNT; i++) {
            uint32_t narrow = uint16_t(-offset * low(i)) | uint32_t(-offset * high(i)) << 16;
            to[i] = NARROW_SUMS ? narrow : uint32_t(-offset * (low(i) + high(i)));
        }
    }
};

void quantize(const float* values, int blocks, Form form, ByteChunk& chunk) {
    if (form != Form::SCALE_PER_BLOCK) {
        std::fill_n(chunk.scales, BLOCKS, round_to_bytes<CHUNK>(values, chunk.values));
    } else {
        for (int b = 0; b < blocks; b++) {
            chunk.scales[b] = round_to_bytes<BLOCK>(values + b * BLOCK, chunk.values + b * BLOCK);
        }
        std::fill(chunk.values + blocks * BLOCK, chunk.values + CHUNK, 0);
        std::fill(chunk.scales + blocks, chunk.scales + BLOCKS, 0);
    }
    Sums<4> words;
    for (int i = 0; i < words.COUNT; i += LANES) {
        Words bytes = load<Words>(chunk.values + 4 * i) ^ 0x80808080;
        store(words.words + i, (bytes & 0x00ff00ff) + (bytes >> 8 & 0x00ff00ff));
    }
    auto quarters = words.of_pairs();
    auto halves = quarters.of_pairs();
    if (form == Form::FINE_SUMS) {
        if (NARROW_SUMS) quarters.store_less(64, chunk.fine.less_64);
        if (!NARROW_SUMS) halves.store_less(64, chunk.fine.less_64);
        ROLLED for (int i = 0; i < 2 * BLOCKS; i++) {
            chunk.fine.scaled[i] = chunk.scales[0] * float(halves.low(i) + halves.high(i));
        }
        return;
    }
    auto wholes = halves.of_pairs();
    wholes.store_less(8, chunk.sums.less_8), wholes.store_less(16, chunk.sums.less_16);
    halves.store_less(32, chunk.sums.less_32);
    if (!NARROW_SUMS) wholes.store_less(128, chunk.sums.less_128);
    ROLLED for (int b = 0; b < BLOCKS; b++) {
        chunk.sums.scaled[b] = chunk.scales[b] * float(wholes.low(b) + wholes.high(b));
    }
}

void widen_chunk(const ByteChunk& from, int blocks, Form form, WideChunk& to) {
    for (int b = 0; b < blocks; b++) {
#ifdef LOOM_NARROW
        Words bytes = {};  // A vector may be wider than a block.
        __builtin_memcpy(&bytes, from.values + b * BLOCK, BLOCK);
        Split words = split_bytes(bytes);
        __builtin_memcpy(to.even + b * BLOCK / 4, &words.even, BLOCK);
        __builtin_memcpy(to.odd + b * BLOCK / 4, &words.odd, BLOCK);
        to.less_pairs[b] = -fold<uint32_t>(multiply_pairs(words.even, words.odd), std::plus<>());
        if (b && form != Form::SCALE_PER_BLOCK) to.less_pairs[b] += to.less_pairs[b - 1];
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
        if (wide)
            widen_chunk(bytes, count / BLOCK, form, *into.at<WideChunk>(start / CHUNK, number));
    }
}

}  // namespace loom
