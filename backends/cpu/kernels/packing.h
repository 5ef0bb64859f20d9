// Moves rows between ggml's layout and panels. See formats.h for both.
#pragma once

#include "formats.h"

namespace loom {

// Swaps the bits that `mask` marks with those `distance` above them.
INLINE uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    uint32_t differ = (word ^ word >> distance) & mask;
    return word ^ differ ^ differ << distance;
}

// Bit 4j + i goes to bit 8i + j, or back. Each swap exchanges two binary digits of a bit's number.
INLINE uint32_t transpose_fifth_bits(uint32_t word, bool forward) {
    constexpr struct {
        uint32_t mask;
        int distance;
    } SWAPS[] = {
        {0x0a0a0a0a, 3},
        {0x00cc00cc, 6},
        {0x0000f0f0, 12},
        {0x0000ff00, 8},
    };
    UNROLL for (int i = 0; i < 4; i++) {
        auto swap = SWAPS[forward ? i : 3 - i];
        word = swap_bits(word, swap.mask, swap.distance);
    }
    return word;
}

// Copies one row of one block, into the panel or out of it.
template <class Format, bool INTO_PANEL>
INLINE void move_block(const uint8_t* from, uint8_t* to, int row) {
    int offset = 0;
    UNROLL for (Field field : Format::FIELDS) {
        UNROLL for (int i = 0; i < field.count; i++, offset += field.size) {
            int packed = PANEL * offset + row * field.size;
            const uint8_t* value = from + (INTO_PANEL ? offset : packed);
            uint8_t* place = to + (INTO_PANEL ? packed : offset);
            if (Format::FIFTH_BITS && offset == Format::FIFTH_BITS) {
                store(place, transpose_fifth_bits(load<uint32_t>(value), INTO_PANEL));
            } else {
                __builtin_memcpy(place, value, field.size);
            }
        }
    }
}

// Fills the first `count` rows of a panel.
template <class Format>
void pack_panel(const uint8_t* rows, int count, int columns, uint8_t* panel) {
    // Blocks go in runs whose part of the panel stays in the L1 cache.
    constexpr int RUN = 1024 / Format::SIZE;
    size_t blocks = columns / Format::COLUMNS;
    for (size_t start = 0; start < blocks; start += RUN) {
        for (int row = 0; row < count; row++) {
            for (size_t b = start; b < std::min(blocks, start + RUN); b++) {
                const uint8_t* block = rows + (row * blocks + b) * Format::SIZE;
                move_block<Format, true>(block, panel + b * PANEL * Format::SIZE, row);
            }
        }
    }
}

template <class Format>
void extract_row(const uint8_t* panel, int row, int columns, uint8_t* to) {
    for (size_t b = 0; b < size_t(columns / Format::COLUMNS); b++) {
        move_block<Format, false>(panel + b * PANEL * Format::SIZE, to + b * Format::SIZE, row);
    }
}

}  // namespace loom
