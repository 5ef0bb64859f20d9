// The formats whose weights are entries of a grid: IQ1, IQ2 and IQ3. And TQ1_0, in base 3.
//
// A grid's values are few, so a chunk can be expanded, with no loss, to plain codes of two to four
// bits. Only those are multiplied. A model is expanded at load if memory is ample, and otherwise a
// few chunks at a time as it is used.
//
//   a block of expanded weights:  | scale | a word of factors for each half | the codes |
//
// The scale is F32. Nibble b of a word of factors is s, for block b's factor 2s + 1.
//
// A `group` is eight columns. Its codes make a word of nibbles: | 0 4 | 1 5 | 2 6 | 3 7 |.
#pragma once

#include "formats_low.h"

namespace loom {

constexpr int GROUPS = BLOCK / 8;
constexpr uint32_t NIBBLES = 0x11111111;

// Each entry of ggml's grids as a word of nibbles. IQ3's have four values, so each is there twice:
// in the low nibbles, and in the second half of the table in the high ones.
struct Grids {
    uint32_t iq1[2048], iq2_xxs[256], iq2_xs[512], iq2_s[1024], iq3_xxs[2 * 256], iq3_s[2 * 512];
    Grids();
};
extern const Grids GRIDS;

template <class K_, int CODE_BYTES>
struct Expanded : Blocks<256, 4 + 4 * K_::HALVES + CODE_BYTES> {
    using K = K_;
    static constexpr bool UNROLLED = false;
    static constexpr int SCALE = 0, FACTORS = 4, CODES = 4 + 4 * K::HALVES;
    INLINE Floats scale(int, int, int part) const {
        return as<Floats>(this->word_at(0, SCALE, part));
    }
    INLINE Ints factor(int b, int half, int part) const {
        Words nibble = this->word_at(0, FACTORS + 4 * half, part) >> 4 * b & 15;
        return as_factor(as<Ints>(nibble + nibble + 1));
    }
};

// A word for each group. A code's top bit is its sign.
template <int OFFSET, const uint8_t* LEVELS>
struct FourBitCodes : Expanded<Kind<OFFSET, true, false>, 128> {
    INLINE Words word(int b, int j, int part) const {
        Words group = this->word_at(0, this->CODES + 16 * b + 4 * (j / 2), part);
        return look_up(LEVELS, move_bits(group, 4 * (j % 2), 0, 4));
    }
};

// A word of magnitudes for each two groups, then a word of transposed signs for each block.
template <int HALVES>
struct ThreeBitCodes : Expanded<Kind<64, true, false, HALVES>, 96> {
    static constexpr uint8_t LEVELS[16] = {64 + 8, 64 + 25, 64 + 43, 0, 64 - 8, 64 - 25, 64 - 43};
    static constexpr int SIGNS = ThreeBitCodes::CODES + 64;
    INLINE Words word(int b, int j, int part) const {
        int k = j / 2, codes = this->CODES + 8 * b;
        Words sizes = this->word_at(0, codes + 4 * (k / 2), part) >> 2 * (k % 2) & 3 * NIBBLES;
        Words signs = this->word_at(0, SIGNS + 4 * b, part);
        Words group = sizes | ((k < 2 ? signs << (2 - k) : signs >> (k - 2)) & 4 * NIBBLES);
        return look_up(LEVELS, move_bits(group, 4 * (j % 2), 0, 4));
    }
};

// A word for each two groups, whose codes are a trit plus 1. Then a word whose bit 4b + k says that
// group k of block b is shifted down by an eighth, and not up. With one half, group 0 says for all.
template <int HALVES>
struct TwoBitCodes : Expanded<Kind<16 * HALVES, true, false>, 68> {
    static constexpr int SHIFTS = TwoBitCodes::CODES + 64;
    INLINE Words word(int b, int j, int part) const {
        int k = j / 2;
        Words groups = this->word_at(0, this->CODES + 8 * b + 4 * (k / 2), part);
        Words shifts = this->word_at(0, SHIFTS, part) >> 4 * b;
        Words down = as<Words>(as<Ints>(shifts << (HALVES > 1 ? 31 - k : 31)) >> 31);
        Words lowest = (16 * HALVES - 7) * BYTES + (down & -2 * BYTES);
        return move_bits(groups, 2 * (k % 2) + 4 * (j % 2), 3, 2) + lowest;
    }
};

// Writes one part of an expanded chunk.
struct Expansion {
    uint8_t* chunk;
    int part;
    INLINE uint8_t* at(int offset) const { return chunk + PANEL * offset + part * sizeof(Words); }
    template <class Vector>
    INLINE void put(int offset, Vector value) const {
        store(at(offset), value);
    }
};

// From four runs of seven signs, the transposed signs of a block. Each eighth sign makes its
// group's count of negative weights even.
INLINE Words signs_with_parity(Words runs) {
    Words signs = runs & 0x0fffffff;
    for (uint32_t later : {0x0fffff80, 0x1fff8000, 0x3f800000}) signs += signs & later;
    signs = transposed(signs);
    Words parity = signs ^ signs << 16;
    parity ^= parity << 8;
    return signs | ((parity ^ parity << 4) & 0xf0000000);
}

// Of a word of bytes, the low nibbles or the high ones, side by side.
INLINE Words gathered_nibbles(Words bytes, int high) {
    Words nibbles = bytes >> 4 * high & 15 * BYTES;
    nibbles = (nibbles | nibbles >> 4) & 0x00ff00ff;
    return (nibbles | nibbles >> 8) & 0xffff;
}

// Of four bytes, the first two or the last two, as a pair of indices.
INLINE Words index_pair(Words bytes, int second) {
    Words two = second ? bytes >> 16 : bytes & 0xffff;
    return (two | two << 8) & 0x00ff00ff;
}

// The fields of WIDTH bits at `first` and at `second`, as the high bytes of a pair of indices.
template <int WIDTH>
INLINE Words high_pair(Words bits, int first, int second) {
    constexpr uint32_t MASK = (1 << WIDTH) - 1;
    return (bits >> first & MASK) << 8 | (bits << (24 - second) & MASK << 24);
}

// `expand` writes all of one part of the expanded chunk but its codes. In their place it leaves
// pairs of indices into GRID.
template <int SIZE>
struct Gridded : Blocks<256, SIZE> {
    static constexpr Field FIELDS[] = {{2, 1}, {4, (SIZE - 2) / 4}};
    // Where GRID goes on with the entries in high nibbles, if its entries are half a group.
    static constexpr int HIGH_NIBBLES = 0;

    // Byte n from `offset` on, as an index.
    INLINE Words byte_at(int offset, int n, int part) const {
        return this->word_at(0, offset + n / 4 * 4, part) >> 8 * (n % 4) & 255;
    }
    // Calls `body(b)` for each block, and asks for the weights that follow.
    template <class Body>
    INLINE void each(Expansion to, Body body) const {
        constexpr int SHARE = PANEL * SIZE / BLOCKS / PARTS;
        ROLLED for (unsigned b = 0; b < BLOCKS; b++) {
            prefetch(this->chunk, this->ahead + (to.part * BLOCKS + b) * SHARE, SHARE);
            body(b);
        }
    }
    // Writes block b's PAIRS of indices. Their low bytes are at `offset`, and `high(n)` has the
    // rest.
    template <class To, int PAIRS, class High>
    INLINE void put_indices(Expansion to, int b, int offset, High high) const {
        UNROLL for (int n = 0; n < PAIRS; n++) {
            Words low = index_pair(this->word_at(0, offset + n / 2 * 4, to.part), n % 2);
            to.put(To::CODES + 4 * (PAIRS * b + n), low | high(n));
        }
    }
    // From a byte for each block, with a nibble for each half.
    template <class To>
    INLINE void put_half_factors(Expansion to, int offset) const {
        for (int half = 0; half < 2; half++) {
            Words first = gathered_nibbles(this->word_at(0, offset, to.part), half);
            Words second = gathered_nibbles(this->word_at(0, offset + 4, to.part), half);
            to.put(To::FACTORS + 4 * half, first | second << 16);
        }
    }
};

// | d | for each block: 4 indices, 28 signs and a factor |
struct IQ2_XXS : Gridded<66> {
    using To = ThreeBitCodes<1>;
    static constexpr const uint32_t* GRID = GRIDS.iq2_xxs;
    INLINE void expand(Expansion to) const {
        Words factors = {};
        each(to, [&](int b) INLINED {
            put_indices<To, 2>(to, b, 2 + 8 * b, [](int) { return Words{}; });
            Words tail = word_at(0, 6 + 8 * b, to.part);
            to.put(To::SIGNS + 4 * b, signs_with_parity(tail));
            factors = factors >> 4 | (tail & 0xf0000000);
        });
        to.put(To::SCALE, half_at(0, 0, to.part) / 8), to.put(To::FACTORS, factors);
    }
};

// | d | for each group: 9 bits of index, 7 signs | factors |
struct IQ2_XS : Gridded<74> {
    using To = ThreeBitCodes<2>;
    static constexpr const uint32_t* GRID = GRIDS.iq2_xs;
    INLINE void expand(Expansion to) const {
        each(to, [&](int b) INLINED {
            Words pairs[] = {word_at(0, 2 + 8 * b, to.part), word_at(0, 6 + 8 * b, to.part)};
            to.put(To::CODES + 8 * b, pairs[0] & 0x01ff01ff);
            to.put(To::CODES + 8 * b + 4, pairs[1] & 0x01ff01ff);
            auto runs = [](Words pair) { return (pair >> 9 & 0x7f) | (pair >> 18 & 0x3f80); };
            Words signs = signs_with_parity(runs(pairs[0]) | runs(pairs[1]) << 14);
            to.put(To::SIGNS + 4 * b, signs);
        });
        to.put(To::SCALE, half_at(0, 0, to.part) / 8), put_half_factors<To>(to, 66);
    }
};

// | d | 32 indices | 256 signs | two more bits of each index | factors |
struct IQ2_S : Gridded<82> {
    using To = ThreeBitCodes<2>;
    static constexpr const uint32_t* GRID = GRIDS.iq2_s;
    INLINE void expand(Expansion to) const {
        each(to, [&](int b) INLINED {
            Words high = byte_at(66, b, to.part);
            put_indices<To, 2>(to, b, 2 + 4 * b, [&](int n) INLINED {
                return high_pair<2>(high, 4 * n, 4 * n + 2);
            });
            to.put(To::SIGNS + 4 * b, transposed(word_at(0, 34 + 4 * b, to.part)));
        });
        to.put(To::SCALE, half_at(0, 0, to.part) / 8), put_half_factors<To>(to, 74);
    }
};

// | d | 64 indices | for each block: 28 signs and a factor |
struct IQ3_XXS : Gridded<98> {
    // 32 plus half of the grid's values.
    static constexpr uint8_t LEVELS[] = {34, 38, 42, 46, 50, 54, 58, 63,
                                         30, 26, 22, 18, 14, 10, 6,  1};
    using To = FourBitCodes<32, LEVELS>;
    static constexpr const uint32_t* GRID = GRIDS.iq3_xxs;
    static constexpr int HIGH_NIBBLES = 256;
    INLINE Words signs(int b, int part) const {
        return signs_with_parity(word_at(0, 66 + 4 * b, part));
    }
    INLINE void expand(Expansion to) const {
        Words factors = {};
        each(to, [&](int b) INLINED {
            put_indices<To, 4>(to, b, 2 + 8 * b, [](int) { return Words{}; });
            factors = factors >> 4 | (word_at(0, 66 + 4 * b, to.part) & 0xf0000000);
        });
        to.put(To::SCALE, half_at(0, 0, to.part) / 2);
        to.put(To::FACTORS, factors), to.put(To::FACTORS + 4, factors);
    }
};

// | d | 64 indices | one more bit of each | 256 signs | factors |
struct IQ3_S : Gridded<110> {
    static constexpr uint8_t LEVELS[] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};
    using To = FourBitCodes<16, LEVELS>;
    static constexpr const uint32_t* GRID = GRIDS.iq3_s;
    static constexpr int HIGH_NIBBLES = 512;
    INLINE Words signs(int b, int part) const { return transposed(word_at(0, 74 + 4 * b, part)); }
    INLINE void expand(Expansion to) const {
        each(to, [&](int b) INLINED {
            Words high = byte_at(66, b, to.part), twice = high | high >> 1 << 16;
            put_indices<To, 4>(to, b, 2 + 8 * b, [&](int n) INLINED {
                return twice << (8 - 2 * n) & 0x01000100;
            });
        });
        to.put(To::SCALE, half_at(0, 0, to.part)), to.put(To::FACTORS, word_at(0, 106, to.part));
    }
};

// | d | 32 indices | for each block: three more bits of each index, a factor and the shift |
struct IQ1_S : Gridded<50> {
    using To = TwoBitCodes<1>;
    static constexpr const uint32_t* GRID = GRIDS.iq1;
    INLINE void expand(Expansion to) const {
        Words heads = {};
        each(to, [&](int b) INLINED {
            Words high = word_at(0, 34 + 4 * (b / 2), to.part) >> 16 * (b % 2);
            put_indices<To, 2>(to, b, 2 + 4 * b, [&](int n) INLINED {
                return high_pair<3>(high, 6 * n, 6 * n + 3);
            });
            heads = heads >> 4 | (high << 16 & 0xf0000000);
        });
        to.put(To::SCALE, half_at(0, 0, to.part) / 8);
        to.put(To::FACTORS, heads & 7 * NIBBLES), to.put(To::SHIFTS, heads >> 3);
    }
};

// | 32 indices | for each group: three more bits, and the shift | 4 times: 4 factors, a nibble of d
// |
struct IQ1_M : Gridded<56> {
    static constexpr Field FIELDS[] = {{4, 14}};
    using To = TwoBitCodes<2>;
    static constexpr const uint32_t* GRID = GRIDS.iq1;
    INLINE void expand(Expansion to) const {
        Words factors[2] = {}, shifts = {}, d = {};
        each(to, [&](int b) INLINED {
            Words high = word_at(0, 32 + 4 * (b / 2), to.part) >> 16 * (b % 2);
            put_indices<To, 2>(to, b, 4 * b, [&](int n) INLINED {
                return high_pair<3>(high, 8 * n, 8 * n + 4);
            });
            shifts >>= 4;
            UNROLL for (int k = 0; k < GROUPS; k++) shifts |= high << (25 - 3 * k) & 1u << (28 + k);
            Words head = word_at(0, 48 + 4 * (b / 4), to.part) >> 16 * (b / 2 % 2);
            UNROLL for (int half = 0; half < 2; half++) {
                factors[half] = factors[half] >> 4 | (head >> (6 * (b % 2) + 3 * half) & 7) << 28;
            }
            if (b % 2) d = d >> 4 | (head & 0xf000);
        });
        Half halves[LANES];
        for (int lane = 0; lane < LANES; lane++) halves[lane] = Half(d[lane]);
        to.put(To::SCALE, load_halves(halves) / 8), to.put(To::SHIFTS, shifts);
        to.put(To::FACTORS, factors[0]), to.put(To::FACTORS + 4, factors[1]);
    }
};

// | 32 bytes of five trits | 16 of five | 4 of four | d |. A byte is a fraction in base 3, and its
// digits are a run of bytes apart.
struct TQ1_0 : Gridded<54> {
    static constexpr Field FIELDS[] = {{4, 13}, {2, 1}};
    using To = TQ2_0;
    INLINE void expand(Expansion to) const {
        typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
        prefetch(chunk, ahead + to.part * LANES * SIZE, LANES * SIZE);
        // Takes the next digit off each byte.
        auto trit = [](Bytes& rest) INLINED {
            Bytes digit = -as<Bytes>(rest > 85) - as<Bytes>(rest > 170);
            return rest += rest + rest, as<Words>(digit);
        };
        Bytes last = as<Bytes>(word_at(0, 48, to.part));
        ROLLED for (int j = 0; j < 4; j++) {  // Words j and j + 4 of each block.
            Bytes late = as<Bytes>(word_at(0, 32 + 4 * j, to.part));
            Words second[2] = {};
            UNROLL for (int n = 0; n < 5; n++) second[n % 2] |= trit(late) << (2 + n / 2 * 2);
            second[1] |= trit(last) << 6;
            UNROLL for (int half = 0; half < 2; half++) {
                Bytes early = as<Bytes>(word_at(0, 16 * half + 4 * j, to.part));
                Words first = {};
                UNROLL for (int n = 0; n < 4; n++) first |= trit(early) << 2 * n;
                to.put(16 * half + 4 * j, first);
                to.put(32 + 16 * half + 4 * j, second[half] | trit(early));
            }
        }
        uint8_t* scales = to.chunk + PANEL * 64 + 2 * LANES * to.part;
        __builtin_memcpy(scales, at(0, 52, 2, to.part), 2 * LANES);
    }
};

}  // namespace loom
