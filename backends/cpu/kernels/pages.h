// A layer's KV memory, and the step's page table.
//
//   pool:  | page 0: | head 0: keys, values | head 1 ... | page 1 ... |      a page is 16 slots
//   tile:  | scales of block 0, for 16 slots | block 1 ... | run 0 | run 1 ... |
//
// A head's keys in a page are a tile, and so are its values. A value is an integer level, times the
// F16 scale of its slot and block. Q8_0 and Q4_0 have ggml's blocks of 32 dimensions, taken after
// `spread`. With F16 the levels have 16 bits, and a head is one block: see tiles.cpp.
//
// A run is 16 dimensions of the 16 slots, as eight steps of 16 words. A word has two levels that
// `dot_pairs` adds up, and each lane of a vector owns a result:
//
//   keys, step j:    | dimensions j and j + 8 of slot 0 | of slot 1 | ...
//   values, step j:  | slots j and j + 8 of dimension 0 | of dimension 1 | ...
//
// Levels of 8 or 4 bits share each half of a word with those of the next steps, lowest bits first.
// A latent layer has no tiles of values. They are the first dimensions of its keys.
//
// Where single tokens are read, a tile is stored by slot: after the scales come all the words of
// slot 0, then those of slot 1. Values then have the words of keys. See selection.h.
#pragma once

#include <type_traits>

#include "node.h"

namespace loom {

constexpr int PAGE = 16, PAGE_PARTS = PAGE / LANES;
constexpr int LARGEST_HEAD = 576;
constexpr int STEPS = PAGE / 2, STEP_BYTES = 4 * PAGE;
constexpr int run_bytes(int bits) { return PAGE * PAGE * bits / 8; }

// Sums of products have 32 bits. So a score is summed a span of dimensions at a time, in which a
// key's levels have at most this L2 norm, and a query's half of it.
constexpr int SPAN = 128;
constexpr float KEY_NORM = 65500;
// The 16-bit levels of a key and of a value are less than these.
constexpr int KEY_PEAK = 1 << 15, VALUE_PEAK = 1 << 13;

constexpr int32_t CHUNKED = 2;

// attention.py mirrors this.
struct Attention {
    Team* team;
    int32_t tokens, heads, kv_heads, head_size, value_size;
    int32_t key_type, value_type;
    int32_t rotated, interleaved;  // How many of a head's values rotate, and in what pairs.
    float scale, soft_cap;
    int32_t causal, window;  // If `causal` is CHUNKED, the window is the size of a chunk.
    int32_t segments;  // If not 0, threads share each row's segments, and this many have room.
    bool latent;       // If so, value_type is key_type, and value_size is at most head_size.
    bool by_slot;      // For sparse attention, and an indexer with one key for each block.
    // Only those, and other indexers, have the rest. See nn/sparse.py.
    int32_t block, recent, kept, local;
    bool by_head;  // Whether it is a BlockIndexer.
};

// The table is a Token for each token, then each sequence's pages.
struct Token {
    int32_t position, length;  // How many positions it sees, unless the layer is causal.
    int32_t pages;             // Where in the table that sequence's pages start.
};

struct TileLayout {
    TileLayout(int type, int size)
        : size(size),
          bits(
              type == GGML_TYPE_F16    ? 16
              : type == GGML_TYPE_Q8_0 ? 8
                                       : 4
          ),
          blocks(bits == 16 ? 1 : size / 32) {}

    int scales_at(int block) const { return block * PAGE * sizeof(Half); }
    int run_at(int run) const { return scales_at(blocks) + run * run_bytes(bits); }
    int bytes() const { return run_at(size / PAGE); }
    int slot_bytes() const { return size * bits / 8; }

    int size, bits, blocks;
};

INLINE float largest_span_norm(const float* head, int size) {
    float squares = sum_of_squares(head, std::min(SPAN, size));
    for (int d = SPAN; d < size; d += SPAN) {
        float next = sum_of_squares(head + d, std::min(SPAN, size - d));
        if (next > squares || next != next) squares = next;
    }
    return __builtin_sqrtf(squares);
}

// Calls `body` with the bits of a level as a constant.
template <class Body>
INLINE void with_bits(int bits, Body body) {
    if (bits == 16) return body(std::integral_constant<int, 16>{});
    if (bits == 8) return body(std::integral_constant<int, 8>{});
    body(std::integral_constant<int, 4>{});
}

struct Pool {
    Pool(const Attention& a, uint8_t* start, const int32_t* table)
        : start(start),
          table(table),
          kv_heads(a.kv_heads),
          key_bytes(TileLayout(a.key_type, a.head_size).bytes()),
          value_bytes(a.latent ? 0 : TileLayout(a.value_type, a.value_size).bytes()) {}

    Token token(int row) const { return reinterpret_cast<const Token*>(table)[row]; }

    // `page` counts within the token's sequence.
    uint8_t* keys(Token token, int page, int head) const {
        return keys(table[token.pages + page], head);
    }
    // The values are `key_bytes` further on.
    uint8_t* keys(int physical_page, int head) const {
        return start + (size_t(physical_page) * kv_heads + head) * (key_bytes + value_bytes);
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

// Rounds a head's key and value, and writes them to a slot of its tiles. It overwrites both.
void write_slot(const Attention&, float* key, float* value, int slot, uint8_t* keys);

// The levels of a step, from the halves that hold them.
template <int BITS, class Vector>
INLINE Vector levels_of(Vector halves, int step) {
    typedef uint16_t Unsigned __attribute__((vector_size(sizeof(Vector))));
    constexpr int FIELDS = 16 / BITS;
    return as<Vector>(as<Unsigned>(halves) << BITS * (FIELDS - 1 - step % FIELDS)) >> (16 - BITS);
}

}  // namespace loom
