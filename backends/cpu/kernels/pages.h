// A layer's KV memory, and the step's page table.
//
//   pool:  | page 0: | head 0: keys, values | head 1 ... | page 1 ... |      a page is 16 slots
//
// Keys are transposed, so that each lane of a vector owns a slot. Values are not.
//
//   F16 keys:    | dimension 0 of 16 slots | dimension 1 | ...
//   F16 values:  | slot 0 | slot 1 | ...
//
// A quantized tile holds the same sequence of values, and one scale for each 32 dimensions of a
// slot, as in ggml's blocks. Scales are in the order of their first values. The values are
// stored after `spread`.
//
//   Q8_0:  | scales | a byte for each value |
//   Q4_0:  | scales | 16 bytes for each 32 values: the first 16 in the low nibbles |
//
// A latent layer has no tiles of values. They are the first dimensions of its keys.
#pragma once

#include "node.h"

namespace loom {

constexpr int PAGE = 16, PAGE_PARTS = PAGE / LANES;
constexpr int LARGEST_HEAD = 576;

// attention.py mirrors this.
struct Attention {
    Team* team;
    int32_t tokens, heads, kv_heads, head_size, value_size;
    int32_t key_type, value_type;
    int32_t rotated, interleaved;  // How many of a head's values rotate, and in what pairs.
    float scale, soft_cap;
    int32_t causal, window;
    int32_t segments;  // If not 0, threads share each row's segments, and this many have room.
    int32_t latent;    // If so, value_type is key_type, and value_size is less than head_size.
};

// The table is a Token for each token, then each sequence's pages.
struct Token {
    int32_t position, length;  // How many positions it sees, unless the layer is causal.
    int32_t pages;             // Where in the table that sequence's pages start.
};

INLINE int tile_bytes(int type, int head_size) {
    return PAGE * head_size / 32 * (type == GGML_TYPE_F16 ? 64 : type == GGML_TYPE_Q8_0 ? 34 : 18);
}

struct Pool {
    Pool(const Attention& a, uint8_t* start, const int32_t* table)
        : start(start),
          table(table),
          kv_heads(a.kv_heads),
          key_bytes(tile_bytes(a.key_type, a.head_size)),
          value_bytes(a.latent ? 0 : tile_bytes(a.value_type, a.value_size)) {}

    Token token(int row) const { return reinterpret_cast<const Token*>(table)[row]; }

    // `page` counts within the token's sequence.
    uint8_t* keys(Token token, int page, int head) const {
        return start +
               (size_t(table[token.pages + page]) * kv_heads + head) * (key_bytes + value_bytes);
    }
    uint8_t* values(Token token, int page, int head) const {
        return keys(token, page, head) + key_bytes;
    }

    uint8_t* start;
    const int32_t* table;
    int kv_heads, key_bytes, value_bytes;
};

// Copies a head. With `rotations`, which has | cosines | sines | for each token, it rotates it.
void rotate(const Attention&, const float* rotations, int token, const float* head, float* to);

// If the type is quantized, applies the Walsh-Hadamard transform, in runs of the largest power of
// two that divides `size`. That spreads an outlier, which would otherwise set its block's scale. It
// keeps dot products, and undoes itself. A latent layer's runs divide both of its sizes.
void spread(const Attention&, float* head, int type, int size);

// A quantized tile in the F16 layout.
void expand_tile(const uint8_t* tile, int type, int head_size, bool transposed, Half* to);

// The first `size` dimensions of a tile of F16 keys, as a tile of F16 values.
void values_of_keys(const Half* keys, int size, Half* to);

}  // namespace loom
