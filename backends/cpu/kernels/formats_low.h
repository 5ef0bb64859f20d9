// The formats of under four bits that need no grid, and the floats of four and eight bits.
//
// Their blocks are multiplied in a loop, not unrolled, so `b` is no constant here.
#pragma once

#include "formats.h"

namespace loom {

struct Q2_K : Recoded<Q2_K, Blocks<256, 84>, 2, 16> {
    using K = Kind<0, true, true, 2>;
    static constexpr bool UNROLLED = false;
    static INLINE Part low(int b, int j) { return {16 + 32 * (b / 4) + 4 * j, 2 * (b % 4), 2}; }
    static INLINE Part high(int, int) { return {}; }
    static constexpr Field FIELDS[] = {{1, 16}, {4, 16}, {2, 2}};
    INLINE Ints head(int b, int half, int part) const {
        return load_bytes(at(0, 2 * b + half, 1, part));
    }
    INLINE Floats scale(int, int, int part) const { return half_at(0, 80, part); }
    INLINE Ints factor(int b, int half, int part) const {
        return as_factor(head(b, half, part) & 15);
    }
    INLINE Floats min(int b, int half, int part) const {
        return half_at(0, 82, part) * (-1.0f / 16) * to_floats(head(b, half, part) & 0xf0);
    }
};

// The 16 factors have six bits. Here three words have five each, and a third of the last one.
struct Q3_K : Recoded<Q3_K, Blocks<256, 110>, 3, 0> {
    using K = Kind<32, true, false>;
    static constexpr bool UNROLLED = false;
    static constexpr Field FIELDS[] = {{4, 27}, {2, 1}};
    static constexpr int FACTORS = 96;
    static INLINE Part low(int b, int j) { return {32 + 32 * (b / 4) + 4 * j, 2 * (b % 4), 2}; }
    static INLINE Part high(int b, int j) { return {4 * j, b, 1}; }

    static INLINE void recode(const uint8_t* from, uint8_t* to) {
        Recoded::recode(from, to);
        uint32_t words[3] = {};
        UNROLL for (int n = 0; n < 16; n++) {
            uint32_t low = from[FACTORS + n % 8] >> 4 * (n / 8) & 15;
            uint32_t high = from[FACTORS + 8 + n % 4] >> 2 * (n / 4) & 3,
                     bits = (low | high << 4) ^ 32;
            if (n < 15) words[n / 5] |= bits << (26 - 6 * (n % 5));
            for (int i = 0; i < 3 && n == 15; i++) words[i] |= bits >> 2 * i & 3;
        }
        __builtin_memcpy(to + FACTORS, words, sizeof words);
    }
    static INLINE void restore(const uint8_t* from, uint8_t* to) {
        Recoded::restore(from, to);
        std::fill_n(to + FACTORS, 12, 0);
        for (int n = 0; n < 16; n++) {
            auto word = [&](int i) { return load<uint32_t>(from + FACTORS + 4 * i); };
            uint32_t bits = factor_on_top(word, n) >> 26 ^ 32;
            to[FACTORS + n % 8] |= (bits & 15) << 4 * (n / 8);
            to[FACTORS + 8 + n % 4] |= bits >> 4 << 2 * (n / 4);
        }
    }
    template <class Read>
    static INLINE auto factor_on_top(Read word, unsigned n) -> decltype(word(0)) {
        if (n < 15) return word(n / 5) << 6 * (n % 5);
        return (word(0) & 3) << 26 | (word(1) & 3) << 28 | word(2) << 30;
    }

    INLINE Floats scale(int, int, int part) const { return half_at(0, 108, part) / 8; }
    INLINE Ints factor(int b, int half, int part) const {
        auto word = [&](int i) INLINED { return word_at(0, FACTORS + 4 * i, part); };
        return as_factor(as<Ints>(factor_on_top(word, 2 * b + half)) >> 26);
    }
};

// Four blocks share 32 bytes.
struct TQ2_0 : Blocks<256, 66> {
    using K = Kind<8, true, false>;
    static constexpr bool UNROLLED = false;
    static constexpr Field FIELDS[] = {{4, 16}, {2, 1}};
    INLINE Floats scale(int, int, int part) const { return half_at(0, 64, part); }
    INLINE Ints factor(int, int, int) const { return Ints{} + UNIT_FACTOR; }
    INLINE Words word(int b, int j, int part) const {
        return (word_at(0, 32 * (b / 4) + 4 * j, part) >> 2 * (b % 4) & 3 * BYTES) + 7 * BYTES;
    }
};

// ggml has four columns in a byte. Here byte i of a word has columns i, 4 + i, 8 + i and 12 + i.
struct Q2_0 : Blocks<64, 18> {
    using K = Kind<8, false, false>;
    static constexpr Field FIELDS[] = {{2, 1}, {4, 4}};
    static INLINE uint32_t reordered(int, uint32_t word) {
        return swap_bits(swap_bits(word, 0x00cc00cc, 6), 0x0000f0f0, 12);
    }
    INLINE Floats scale(int b, int, int part) const { return half_at(b, 0, part); }
    INLINE Words word(int b, int j, int part) const {
        Words bytes = word_at(b, 2 + 8 * (b % 2) + 4 * (j / 4), part);
        return move_bits(bytes, 2 * (j % 4), 0, 2) + 7 * BYTES;
    }
};

struct Q1_0 : Blocks<128, 18> {
    using K = Kind<8, false, false>;
    static constexpr Field FIELDS[] = {{2, 1}, {4, 4}};
    static INLINE uint32_t reordered(int, uint32_t word) { return transposed(word); }
    INLINE Floats scale(int b, int, int part) const { return half_at(b, 0, part); }
    INLINE Words word(int b, int j, int part) const {
        return move_bits(word_at(b, 2 + 4 * (b % 4), part), bit_of_word(j), 1) + 7 * BYTES;
    }
};

// The value of the low seven bits of each lane, as an E4M3 float that has no NaN.
INLINE Floats e4m3_magnitude(Ints bytes) {
    Ints bits = bytes & 127;
    return bits < 8 ? to_floats(bits) * 0x1p-9f : as<Floats>((bits << 20) + (120 << 23));
}

struct NVFP4 : Blocks<64, 36> {
    using K = Kind<32, false, false>;
    static constexpr Field FIELDS[] = {{1, 4}, {4, 8}};
    // 32 plus twice the E2M1 values. The scale is halved to match.
    static constexpr uint8_t LEVELS[] = {32, 33, 34, 35, 36, 38, 40, 44,
                                         32, 31, 30, 29, 28, 26, 24, 20};
    INLINE Floats scale(int b, int half, int part) const {
        Ints bytes = load_bytes(at(b, 2 * (b % 2) + half, 1, part));
        return bytes == 127 ? Floats{} : 0.5f * e4m3_magnitude(bytes);
    }
    INLINE Words word(int b, int j, int part) const {
        Words bytes = word_at(b, 4 + 16 * (b % 2) + 8 * (j / 4) + 4 * (j % 2), part);
        return look_up(LEVELS, move_bits(bytes, 4 * (j / 2 % 2), 0, 4));
    }
};

struct F8_E4M3 : Blocks<1, 1> {
    static constexpr Field FIELDS[] = {{1, 1}};
    INLINE Floats column(int c, int part) const {
        Ints bytes = load_bytes(at(0, c, 1, part)), nan = (bytes & 127) == 127;
        return as<Floats>(as<Ints>(e4m3_magnitude(bytes)) | (bytes & INT32_MIN) | nan);
    }
};

}  // namespace loom
