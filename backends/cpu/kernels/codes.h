// Weights of 2, 3, 5 or 6 bits, packed so that most come out whole.
//
// A block's eight words of weights become BITS words. Most weights lie in one byte, and need a
// mask. The rest are in the bytes' spare top bits. Those are read by shifts and XORs, with one mask
// at the end: the spare bits are chosen so as to cancel whatever else is shifted in.
//
//   6 bits, twice:  | 3 0 | 3 1 | 3 2 |
//   5 bits:         | 5 0 | 5 7 1 | 6 2 | 6 7 3 | 7 4 |
//   3 bits:         | 6 1 0 | 7 3 2 | 7 6 5 4 |        They come out times 8.
//   2 bits:         | 3 2 1 0 | 7 6 5 4 |
#pragma once

#include "vector.h"

namespace loom {

constexpr uint32_t BYTES = 0x01010101;

// Each `value(word, j)` gives weights j of a block whose words are `word(0)`, `word(1)` and so on.
// Each `pack` is its reverse.
template <int BITS>
struct Codes;

template <>
struct Codes<6> {
    static constexpr int SHIFT = 0;
    template <class Read>
    static INLINE auto value(Read word, int j) {
        int i = j / 4 * 3;
        auto bits =
            j % 4 < 3 ? word(i + j % 4) : word(i) >> 2 ^ word(i + 1) >> 4 ^ word(i + 2) >> 6;
        return bits & 63 * BYTES;
    }
    static INLINE void pack(const uint32_t* values, uint32_t* words) {
        UNROLL for (int half = 0; half < 2; half++, values += 4, words += 3) {
            uint32_t lack = values[3] ^ value([&](int i) { return values[i]; }, 3);
            UNROLL for (int i = 0; i < 3; i++) {
                words[i] = values[i] | (lack << (2 + 2 * i) & 0xc0 * BYTES);
            }
        }
    }
};

template <>
struct Codes<5> {
    static constexpr int SHIFT = 0;
    template <class Read>
    static INLINE auto value(Read word, int j) {
        auto bits = j < 5   ? word(j)
                    : j < 7 ? word(2 * j - 10) >> 3 ^ word(2 * j - 9) >> 6
                            : word(4) >> 3 ^ word(3) >> 4 ^ word(1) >> 5;
        return bits & 31 * BYTES;
    }
    static INLINE void pack(const uint32_t* values, uint32_t* words) {
        auto lack = [&](int j) { return values[j] ^ value([&](int i) { return words[i]; }, j); };
        std::copy_n(values, 5, words);
        uint32_t fifth = lack(5), sixth = lack(6);
        words[0] |= fifth << 3 & 0xe0 * BYTES, words[1] |= fifth << 6 & 0xc0 * BYTES;
        words[2] |= sixth << 3 & 0xe0 * BYTES, words[3] |= sixth << 6 & 0xc0 * BYTES;
        uint32_t last = lack(7);
        words[4] |= last << 3 & 0xe0 * BYTES;
        words[3] |= last << 4 & 0x20 * BYTES, words[1] |= last << 5 & 0x20 * BYTES;
    }
};

template <>
struct Codes<3> {
    static constexpr int SHIFT = 3;
    template <class Read>
    static INLINE auto value(Read word, int j) {
        auto bits = j < 6 ? word(j / 2) << (j % 2 ? 0 : 3) : word(j - 6) >> 3 ^ word(2) >> (j - 5);
        return bits & 56 * BYTES;
    }
    static INLINE void pack(const uint32_t* values, uint32_t* words) {
        UNROLL for (int i = 0; i < 3; i++) words[i] = values[2 * i] | values[2 * i + 1] << 3;
        UNROLL for (int j = 6; j < 8; j++) {
            uint32_t lack = values[j] << 3 ^ value([&](int i) { return words[i]; }, j);
            words[j - 6] |= lack << 3 & 0xc0 * BYTES;
            words[2] |= (lack & 0x20 * BYTES) << (j - 5);
        }
    }
};

template <>
struct Codes<2> {
    static constexpr int SHIFT = 0;
    template <class Read>
    static INLINE auto value(Read word, int j) {
        return word(j / 4) >> 2 * (j % 4) & 3 * BYTES;
    }
    static INLINE void pack(const uint32_t* values, uint32_t* words) {
        UNROLL for (int i = 0; i < 2; i++, values += 4) {
            words[i] = values[0] | values[1] << 2 | values[2] << 4 | values[3] << 6;
        }
    }
};

// Where ggml's block has one part of four weights: in each byte of a word, from a bit on.
struct Part {
    int offset, shift, width;
    uint32_t mask() const { return ((1 << width) - 1) * BYTES; }
    uint32_t read(const uint8_t* block) const {
        return load<uint32_t>(block + offset) >> shift & mask();
    }
    void write(uint8_t* block, uint32_t bits) const {
        uint32_t others = load<uint32_t>(block + offset) & ~(mask() << shift);
        store(block + offset, others | (bits & mask()) << shift);
    }
};

// These two convert the weights of a block of 256. The Format has BITS, where its CODES start, and
// the Parts `low(b, j)` and `high(b, j)`.

template <class Format>
INLINE void pack_codes(const uint8_t* from, uint8_t* to) {
    UNROLL for (int b = 0; b < 8; b++) {
        uint32_t values[8], words[Format::BITS];
        for (int j = 0; j < 8; j++) {
            Part low = Format::low(b, j);
            values[j] = low.read(from) | Format::high(b, j).read(from) << low.width;
        }
        Codes<Format::BITS>::pack(values, words);
        __builtin_memcpy(to + Format::CODES + b * sizeof words, words, sizeof words);
    }
}

template <class Format>
INLINE void unpack_codes(const uint8_t* from, uint8_t* to) {
    using Own = Codes<Format::BITS>;
    for (int b = 0; b < 8; b++) {
        const uint8_t* words = from + Format::CODES + 4 * Format::BITS * b;
        UNROLL for (int j = 0; j < 8; j++) {
            uint32_t value = Own::value([&](int i) { return load<uint32_t>(words + 4 * i); }, j);
            Part low = Format::low(b, j);
            low.write(to, value >> Own::SHIFT);
            Format::high(b, j).write(to, value >> (Own::SHIFT + low.width));
        }
    }
}

}  // namespace loom
