// The input of a product, prepared: each row normalized if asked, and cut into chunks of 256.
//
//   | chunk 0 of row 0 | chunk 0 of row 1 | ... | chunk 1 of row 0 | ...
//
// A row is prepared from its own values alone. Its last chunk may be short.
#pragma once

#include <type_traits>

#include "vector.h"

namespace loom {

constexpr int CHUNK = 256, BLOCK = 32, BLOCKS = CHUNK / BLOCK;
// Up to MOST_DIRECT rows, unpacking the weights anew for each tile costs less than storing them.
// Q8_0, which has nothing to unpack, has a limit of its own.
#if defined(LOOM_AMX)
constexpr int MOST_DIRECT = 4, MOST_DIRECT_Q8 = 8, DIRECT_TILE = 4;
#elif defined(LOOM_AVX512VNNI)
constexpr int MOST_DIRECT = 6, MOST_DIRECT_Q8 = MOST_DIRECT, DIRECT_TILE = 2;
#elif defined(LOOM_AVX2)
constexpr int MOST_DIRECT = 4, MOST_DIRECT_Q8 = MOST_DIRECT, DIRECT_TILE = 4;
#else
constexpr int MOST_DIRECT = 4, MOST_DIRECT_Q8 = MOST_DIRECT, DIRECT_TILE = 2;
#endif

enum class Form : int32_t {
    FLOATS,           // For float weights.
    SCALE_PER_BLOCK,  // Bytes, for weights in blocks of 32.
    SCALE_PER_CHUNK,  // Bytes, for weights in blocks of 256, whose sums stay integers for longer.
    FINE_SUMS,        // The same, with sums of shorter runs. Q2_K and IQ2 need them.
};

struct FloatChunk {
    float values[CHUNK];
};

// `dot` takes weights with an offset added. A Sum that starts at one of the words `less_OFFSET`,
// which hold minus the offset times the values, ends without it. A narrow Sum may wrap around on
// the way.
struct BlockSums {
    float scaled[BLOCKS];  // Of the block's values, times its scale.
    uint32_t less_8[BLOCKS], less_16[BLOCKS], less_128[BLOCKS];
    uint32_t less_32[2 * BLOCKS];  // For each half of a block.
};
struct FineSums {
    float scaled[2 * BLOCKS];
    uint32_t less_64[4 * BLOCKS];  // For each quarter of a block if sums are narrow, or each half.
};

// Any larger, and the chunks of a group of rows would outgrow the L2 cache.
struct ByteChunk {
    int8_t values[CHUNK];  // -127 to 127.
    float scales[BLOCKS];
    union {
        BlockSums sums;
        FineSums fine;
    };
};

// The same values for wide.h. There is room for these after all the ByteChunks.
struct WideChunk {
    uint32_t even[CHUNK / 4], odd[CHUNK / 4];
    float scales[BLOCKS];
    uint32_t less_pairs[BLOCKS];  // Minus the sum of a0 a1, since the scale last changed.
};

INLINE int chunk_bytes(Form form) {
    return form == Form::FLOATS ? sizeof(FloatChunk) : sizeof(ByteChunk) + sizeof(WideChunk);
}

struct Prepared {
    void* memory;
    int rows, columns;

    template <class Chunk>
    INLINE Chunk* at(int chunk, int row) const {
        ByteChunk* start = static_cast<ByteChunk*>(memory);
        if (std::is_same_v<Chunk, WideChunk>) start += size_t(rows) * divide_up(columns, CHUNK);
        return reinterpret_cast<Chunk*>(start) + size_t(chunk) * rows + row;
    }
};

// The rows of a prepared input that one call multiplies.
struct Rows {
    Prepared input;
    const int* numbers;
    int count;

    template <class Chunk>
    INLINE const Chunk* at(int chunk, int index) const {
        return input.at<Chunk>(chunk, numbers[index]);
    }
};

struct Norm {
    const float* weight;  // Null for no norm.
    float epsilon;
};

void prepare_row(const float* row, Norm, Form, bool wide, Prepared into, int number);

}  // namespace loom
