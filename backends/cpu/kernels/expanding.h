// Expands the formats of formats_grid.h: for good as they are packed, or for one product.
#pragma once

#include "formats_grid.h"
#include "multiply.h"
#include "packing.h"

namespace loom {

// Replaces each of `count` words, a pair of indices, with what `join` makes of them. Scalar loads
// are quicker than a CPU's gathers here.
template <class Join>
INLINE void look_up_pairs(uint8_t* pairs, int count, Join join) {
    ROLLED for (uint8_t* line = pairs; line < pairs + 4 * count; line += LINE) {
        asm volatile("" ::: "memory");
        UNROLL for (int at = 0; at < LINE; at += 4) {
            uint32_t pair = load<uint32_t>(line + at);
            uint32_t codes = join(size_t(pair & 0xffff), size_t(pair >> 16));
            asm("" : "+r"(codes));  // Or the compiler would make vectors of them.
            store(line + at, codes);
        }
    }
}

template <class Format>
INLINE void add_signs(const Format& w, uint8_t* chunk) {
    ROLLED for (unsigned b = 0; b < BLOCKS; b++) {
        UNROLL for (int part = 0; part < PARTS; part++) {
            Words signs = w.signs(b, part);
            UNROLL for (int k = 0; k < GROUPS; k++) {
                uint8_t* group = Expansion{chunk, part}.at(Format::To::CODES + 16 * b + 4 * k);
                store(group, load<Words>(group) | (signs << (3 - k) & 8 * NIBBLES));
            }
        }
    }
}

template <class Format>
__attribute__((noinline)) void expand_chunk(const uint8_t* from, uint8_t* to) {
    Format w = {};
    w.chunk = from;
    ROLLED for (int part = 0; part < PARTS; part++) w.expand({to, part});
    if constexpr (!std::is_same_v<Format, TQ1_0>) {
        constexpr int COUNT = PANEL * BLOCKS * GROUPS;
        uint8_t* pairs = to + PANEL * Format::To::CODES;
        const uint32_t *grid = Format::GRID, *high = grid + Format::HIGH_NIBBLES;
        if constexpr (Format::HIGH_NIBBLES > 0) {
            look_up_pairs(pairs, COUNT, [=](size_t a, size_t b) { return grid[a] | high[b]; });
            add_signs(w, to);
        } else {
            look_up_pairs(pairs, COUNT / 2, [=](size_t a, size_t b) {
                return grid[a] + 4 * grid[b];
            });
        }
    }
}

// Fills a panel from `count` rows of the file.
template <class Format>
void pack_expanded(const uint8_t* rows, int count, int columns, uint8_t* panel) {
    alignas(LINE) uint8_t packed[CHUNK_BYTES<Format>] = {};
    size_t blocks = columns / CHUNK;
    for (size_t b = 0; b < blocks; b++) {
        for (int row = 0; row < count; row++) {
            move_block<Format, true>(rows + (row * blocks + b) * Format::SIZE, packed, row);
        }
        expand_chunk<Format>(packed, panel + b * CHUNK_BYTES<typename Format::To>);
    }
}

// Chunks are added in order, so the bits are those of a panel that was expanded at load.
template <class Format, Multiply MULTIPLY>
void multiply_expanding(const uint8_t* panel, int columns, const Rows& rows, PanelSums* sums) {
    constexpr int RUN = 2, BYTES = CHUNK_BYTES<typename Format::To>;
    alignas(LINE) uint8_t expanded[RUN * BYTES];
    for (int first = 0; first < columns / CHUNK; first += RUN) {
        int count = std::min(RUN, columns / CHUNK - first);
        for (int i = 0; i < count; i++) {
            expand_chunk<Format>(
                panel + size_t(first + i) * CHUNK_BYTES<Format>, expanded + i * BYTES
            );
        }
        Rows rest = rows;
        rest.input.memory = rows.input.at<ByteChunk>(first, 0);
        MULTIPLY(expanded, count * CHUNK, rest, sums);
    }
}

}  // namespace loom
