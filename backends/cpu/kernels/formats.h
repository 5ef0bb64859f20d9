// ggml's block formats, read from panels.
//
// A panel is PANEL rows of a matrix, 16 in this picture. Their blocks are interleaved one field at
// a time, and the quants one 4-byte word at a time, so that each lane of a vector owns a row.
// Nothing grows or is lost. formats_low.h and formats_grid.h have more formats.
//
//   ggml, Q4_0:  row 0: | d | w0 w1 w2 w3 | d | ...     row 1: | d | w0 w1 w2 w3 | d | ...
//   a panel:     | d of 16 rows | w0 of 16 rows | w1 of 16 rows | w2 ... | w3 ... | next block ...
//
// So what is at offset n in ggml's block is at 16 n here. Rows of zeros pad the last panel.
//
// A format shows a chunk of 256 columns, for the LANES rows of one `part` of the panel, as
//
//   weight = scale(b, half) * factor(b, half) * (byte - OFFSET) + min(b, half)
//
// where b counts blocks of 32 columns, and word(b, j) has the bytes of the block's columns 4j on.
#pragma once

#include <array>

#include "activations.h"
#include "codes.h"

namespace loom {

constexpr int PARTS = PANEL / LANES;
using PanelSums = Floats[PARTS];
constexpr int WORDS = BLOCK / 4;

// An OFFSET that stands for weights of eight bits, which have BYTE_OFFSET added.
constexpr int FULL_BYTE = 128;

// The arithmetic that a format needs. Formats of one Kind share their kernels for many tokens.
template <int OFFSET_, bool SUPER_, bool MINS_, int HALVES_ = OFFSET_ == 32 ? 2 : 1>
struct Kind {
    static constexpr int OFFSET = OFFSET_;
    // One scale serves the chunk, and each block has an integer factor.
    static constexpr bool SUPER = SUPER_;
    static constexpr bool MINS = MINS_;
    // 2 if each half of a block has a factor, or else a scale, and any minimum of its own.
    static constexpr int HALVES = HALVES_;
    static constexpr int SCALES = SUPER ? 1 : HALVES;
    // A block of weights from -8 to 7, or half a block from 0 to 15, has a sum that fits in 16
    // bits.
    static constexpr bool SHORT = SHORT_SUMS && SUPER && OFFSET <= 8;
    // A narrow Sum holds 16 products of up to 16 * 127, 8 of up to 32 * 127, or 4 of up to
    // 64 * 127. So a block is summed in this many runs. 8-bit weights have ways of their own.
    static constexpr int RUNS = OFFSET == 64 && NARROW_SUMS ? 4 : SHORT && !OFFSET ? 2 : HALVES;
    static constexpr Form FORM = !SUPER                                 ? Form::SCALE_PER_BLOCK
                                 : OFFSET == 64 || (MINS && HALVES > 1) ? Form::FINE_SUMS
                                                                        : Form::SCALE_PER_CHUNK;
    static constexpr bool WIDE = OFFSET == FULL_BYTE && NARROW_SUMS;
};

// `count` values of `size` bytes each in a ggml block.
struct Field {
    int size, count;
};

// Reads the fields of a panel's blocks, by their offsets in ggml's block.
template <int COLUMNS_, int SIZE_>
struct Blocks {
    static constexpr int COLUMNS = COLUMNS_, SIZE = SIZE_;
    // Within a block of 256 the shifts differ from block to block. Unrolling makes them constants.
    static constexpr bool UNROLLED = COLUMNS == CHUNK;
    using Chunk = ByteChunk;
    const uint8_t* chunk;
    int ahead = 4096;  // How many bytes before their use the weights are asked for.

    // Whether a block goes through `recode` into a panel, and through `restore` out of it.
    static constexpr bool RECODED = false;
    // How a panel has the word at an offset. Doing this twice gives the word back.
    static INLINE uint32_t reordered(int, uint32_t word) { return word; }

    INLINE const uint8_t* at(int b, int offset, int size, int part) const {
        int block = COLUMNS > 1 && COLUMNS < CHUNK ? unsigned(b) * BLOCK / COLUMNS : 0;
        return chunk + PANEL * (block * SIZE + offset) + part * LANES * size;
    }
    INLINE Floats half_at(int b, int offset, int part) const {
        return load_halves(at(b, offset, 2, part));
    }
    INLINE Words word_at(int b, int offset, int part) const {
        return load<Words>(at(b, offset, 4, part));
    }
    // Word j of 16 bytes whose low nibbles are columns 0 to 15, and whose high ones are the rest.
    INLINE Words nibbles(int b, int offset, int j, int part) const {
        return word_at(b, offset + 4 * (j % 4), part) >> 4 * (j / 4) & 15 * BYTES;
    }
};

// A block of 256 whose weights are as in codes.h.
template <class Format, class Base, int BITS_, int CODES_>
struct Recoded : Base {
    static constexpr bool RECODED = true;
    static constexpr int BITS = BITS_, CODES = CODES_;
    // `to` starts as a copy of `from`.
    static INLINE void recode(const uint8_t* from, uint8_t* to) { pack_codes<Format>(from, to); }
    static INLINE void restore(const uint8_t* from, uint8_t* to) { unpack_codes<Format>(from, to); }
    INLINE Words word(int b, int j, int part) const {
        auto read = [&](int i)
                        INLINED { return this->word_at(0, CODES + 4 * (BITS * b + i), part); };
        return Codes<BITS>::value(read, j);
    }
};

// Moves bit `from` of each byte to bit `to`, and `width` - 1 bits above it. Clears the rest.
INLINE Words move_bits(Words bytes, int from, int to, int width = 1) {
    return (from < to ? bytes << (to - from) : bytes >> (from - to)) &
           (((1 << width) - 1) << to) * BYTES;
}

// Swaps the bits that `mask` marks with those `distance` above them.
template <class Word>
INLINE Word swap_bits(Word word, uint32_t mask, int distance) {
    Word differ = (word ^ word >> distance) & mask;
    return word ^ differ ^ differ << distance;
}

// ggml has one bit of column c at bit c of a word. This moves that of column 4j + i to byte i, at
// `bit_of_word(j)`, or back. Each swap exchanges two binary digits of a bit's number.
template <class Word>
INLINE Word transposed(Word bits) {
    return swap_bits(swap_bits(bits, 0x00aa00aa, 7), 0x0000cccc, 14);
}
constexpr int bit_of_word(int j) { return j / 2 + 4 * (j % 2); }

struct Q4_0 : Blocks<32, 18> {
    using K = Kind<8, false, false>;
    static constexpr Field FIELDS[] = {{2, 1}, {4, 4}};
    INLINE Floats scale(int b, int, int part) const { return half_at(b, 0, part); }
    INLINE Words word(int b, int j, int part) const { return nibbles(b, 2, j, part); }
};

struct Q4_1 : Blocks<32, 20> {
    using K = Kind<0, false, true>;
    static constexpr Field FIELDS[] = {{2, 2}, {4, 4}};
    INLINE Floats scale(int b, int, int part) const { return half_at(b, 0, part); }
    INLINE Floats min(int b, int, int part) const { return half_at(b, 2, part); }
    INLINE Words word(int b, int j, int part) const { return nibbles(b, 4, j, part); }
};

struct Q5_0 : Blocks<32, 22> {
    using K = Kind<16, false, false>;
    static constexpr Field FIELDS[] = {{2, 1}, {4, 5}};
    static constexpr int FIFTH_BITS = 2;
    static INLINE uint32_t reordered(int offset, uint32_t word) {
        return offset == FIFTH_BITS ? transposed(word) : word;
    }
    INLINE Floats scale(int b, int, int part) const { return half_at(b, 0, part); }
    INLINE Words word(int b, int j, int part) const {
        return nibbles(b, 6, j, part) | move_bits(word_at(b, FIFTH_BITS, part), bit_of_word(j), 4);
    }
};

struct Q5_1 : Blocks<32, 24> {
    using K = Kind<16, false, true>;
    static constexpr Field FIELDS[] = {{2, 2}, {4, 5}};
    static constexpr int FIFTH_BITS = 4;
    static INLINE uint32_t reordered(int offset, uint32_t word) {
        return offset == FIFTH_BITS ? transposed(word) : word;
    }
    INLINE Floats scale(int b, int, int part) const { return half_at(b, 0, part); }
    INLINE Floats min(int b, int, int part) const {
        return fma(scale(b, 0, part), splat(16.0f), half_at(b, 2, part));
    }
    INLINE Words word(int b, int j, int part) const {
        return nibbles(b, 8, j, part) | move_bits(word_at(b, FIFTH_BITS, part), bit_of_word(j), 4);
    }
};

struct Q8_0 : Blocks<32, 34> {
    using K = Kind<FULL_BYTE, false, false>;
    static constexpr Field FIELDS[] = {{2, 1}, {4, 8}};
    INLINE Floats scale(int b, int, int part) const { return half_at(b, 0, part); }
    INLINE Words word(int b, int j, int part) const {
        return word_at(b, 2 + 4 * j, part) ^ BYTE_OFFSET * BYTES;
    }
};

struct MXFP4 : Blocks<32, 17> {
    using K = Kind<16, false, false>;
    static constexpr Field FIELDS[] = {{1, 1}, {4, 4}};
    // 16 plus twice the E2M1 values. The scale is halved to match.
    static constexpr uint8_t LEVELS[] = {16, 17, 18, 19, 20, 22, 24, 28,
                                         16, 15, 14, 13, 12, 10, 8,  4};
    INLINE Floats scale(int b, int, int part) const {
        Words exponent = as<Words>(load_bytes(at(b, 0, 1, part))) & 255;
        return as<Floats>(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    }
    INLINE Words word(int b, int j, int part) const {
        return look_up(LEVELS, nibbles(b, 1, j, part));
    }
};

constexpr std::array<uint8_t, 16> NONLINEAR = [] {
    int values[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    std::array<uint8_t, 16> levels = {};
    for (int i = 0; i < 16; i++) levels[i] = uint8_t(values[i] + BYTE_OFFSET);
    return levels;
}();

struct IQ4_NL : Blocks<32, 18> {
    using K = Kind<FULL_BYTE, false, false>;
    static constexpr Field FIELDS[] = {{2, 1}, {4, 4}};
    INLINE Floats scale(int b, int, int part) const { return half_at(b, 0, part); }
    INLINE Words word(int b, int j, int part) const {
        return look_up(&NONLINEAR, nibbles(b, 2, j, part));
    }
};

struct IQ4_XS : Blocks<256, 136> {
    using K = Kind<FULL_BYTE, true, false>;
    static constexpr Field FIELDS[] = {{2, 2}, {4, 33}};
    INLINE Floats scale(int, int, int part) const { return half_at(0, 0, part); }
    INLINE Ints factor(int b, int, int part) const {
        Words low = word_at(0, 4, part) >> 4 * b & 15;
        Words high = load_shorts(at(0, 2, 2, part)) >> 2 * b & 3;
        return as_factor(as<Ints>(low | high << 4) - 32);
    }
    INLINE Words word(int b, int j, int part) const {
        return look_up(&NONLINEAR, nibbles(0, 8 + 16 * b, j, part));
    }
};

// What Q4_K and Q5_K start with: two halves, then 6-bit factors and minimums in three words.
template <int SIZE, int OFFSET>
struct SixBitHead : Blocks<256, SIZE> {
    using K = Kind<OFFSET, true, true>;
    static constexpr Field FIELDS[] = {{2, 2}, {4, SIZE / 4 - 1}};
    INLINE Ints six_bits(int b, int of_mins, int part) const {
        Words bytes = this->word_at(0, 4 + 4 * of_mins, part);
        if (b >= 4) {
            Words low = move_bits(this->word_at(0, 12, part), 4 * of_mins, 0, 4);
            bytes = low | move_bits(bytes, 6, 4, 2);
        }
        return as<Ints>(bytes >> 8 * (b % 4) & 63);
    }
    INLINE Floats scale(int, int, int part) const { return this->half_at(0, 0, part); }
    INLINE Ints factor(int b, int, int part) const { return as_factor(six_bits(b, 0, part)); }
    INLINE Floats min(int b, int, int part) const {
        Floats stored = -this->half_at(0, 2, part) * to_floats(six_bits(b, 1, part));
        if (!OFFSET) return stored;
        return fma(scale(b, 0, part) * float(OFFSET), to_floats(six_bits(b, 0, part)), stored);
    }
    // Two blocks share 32 bytes, as their low and their high nibbles.
    static INLINE Part low(int b, int j) {
        return {SIZE - 128 + 32 * (b / 2) + 4 * j, 4 * (b % 2), 4};
    }
};

struct Q4_K : SixBitHead<144, 0> {
    INLINE Words word(int b, int j, int part) const {
        return move_bits(word_at(0, low(b, j).offset, part), low(b, j).shift, 0, 4);
    }
};

struct Q5_K : Recoded<Q5_K, SixBitHead<176, 16>, 5, 16> {
    static INLINE Part high(int b, int j) { return {16 + 4 * j, b, 1}; }
};

// The factors and the scale move from the end of ggml's block to the start, as they are read first.
struct Q6_K : Recoded<Q6_K, Blocks<256, 210>, 6, 18> {
    using K = Kind<32, true, false>;
    static constexpr bool UNROLLED = false;
    static constexpr Field FIELDS[] = {{1, 16}, {2, 1}, {4, 48}};
    static INLINE void recode(const uint8_t* from, uint8_t* to) {
        std::copy_n(from + SIZE - CODES, CODES, to);
        Recoded::recode(from, to);
    }
    static INLINE void restore(const uint8_t* from, uint8_t* to) {
        std::copy_n(from, CODES, to + SIZE - CODES);
        Recoded::restore(from, to);
    }
    INLINE Floats scale(int, int, int part) const { return half_at(0, 16, part); }
    INLINE Ints factor(int b, int half, int part) const {
        return as_factor(load_bytes(at(0, 2 * b + half, 1, part)));
    }
    static INLINE Part low(int b, int j) {
        return {64 * (b / 4) + 32 * (b % 2) + 4 * j, 4 * (b / 2 % 2), 4};
    }
    static INLINE Part high(int b, int j) { return {128 + 32 * (b / 4) + 4 * j, 2 * (b % 4), 2}; }
};

// The float types have blocks of one value, so a panel is | column 0 of 16 rows | column 1 | ...

struct F32 : Blocks<1, 4> {
    static constexpr Field FIELDS[] = {{4, 1}};
    INLINE Floats column(int c, int part) const { return load<Floats>(at(0, 4 * c, 4, part)); }
};

struct F16 : Blocks<1, 2> {
    static constexpr Field FIELDS[] = {{2, 1}};
    INLINE Floats column(int c, int part) const { return half_at(0, 2 * c, part); }
};

struct BF16 : Blocks<1, 2> {
    static constexpr Field FIELDS[] = {{2, 1}};
    INLINE Floats column(int c, int part) const {
        return as<Floats>(load_shorts(at(0, 2 * c, 2, part)) << 16);
    }
};

}  // namespace loom
