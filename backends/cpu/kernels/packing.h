// Moves rows between ggml's layout and panels. See formats.h for both.
#pragma once

#include "formats.h"

namespace loom {

// Copies one row of one block, into the panel or out of it.
template <class Format, bool INTO_PANEL>
INLINE void move_block(const uint8_t* from, uint8_t* to, int row) {
    uint8_t recoded[Format::SIZE], *restored = to;
    if constexpr (Format::RECODED && INTO_PANEL) {
        std::copy_n(from, Format::SIZE, recoded);
        Format::recode(from, recoded);
        from = recoded;
    }
    if (Format::RECODED && !INTO_PANEL) to = recoded;
    int offset = 0;
    UNROLL for (Field field : Format::FIELDS) {
        UNROLL for (int i = 0; i < field.count; i++, offset += field.size) {
            int packed = PANEL * offset + row * field.size;
            const uint8_t* value = from + (INTO_PANEL ? offset : packed);
            uint8_t* place = to + (INTO_PANEL ? packed : offset);
            if (field.size == 4) {
                store(place, Format::reordered(offset, load<uint32_t>(value)));
            } else {
                __builtin_memcpy(place, value, field.size);
            }
        }
    }
    if constexpr (Format::RECODED && !INTO_PANEL) {
        std::copy_n(recoded, Format::SIZE, restored);
        Format::restore(recoded, restored);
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
