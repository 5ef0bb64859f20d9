// The keys that a token of a sparse layer sees, and how they become tiles.
//
//   selection:  | block | block | ... | the last again ... |         ascending, for each token
//
// The token's keys are numbered in order: the tokens of those blocks, up to itself. In compressed
// attention they are its recent tokens' first heads, and then the second head of each complete
// block's last token. Sixteen at a time are gathered from tiles that are stored by slot into a tile
// of keys, and from there on the numbers serve as positions.
#pragma once

#include "softmax.h"

namespace loom {

// A slot of a head's keys. Its values are `key_bytes` further on.
struct Cell {
    const uint8_t* tile;
    int slot;
};

INLINE Cell cell_at(const Pool& pool, Token token, int position, int head) {
    return {pool.keys(token, position / PAGE, head), position % PAGE};
}

class Selection {
public:
    Selection() = default;

    // With no `chosen`, a compressed layer sees all its complete blocks.
    Selection(const Attention& a, const ggml_tensor* chosen, Token token, int row, int kv_head)
        : token(token),
          block(a.block),
          head(kv_head),
          near(std::min(a.recent, token.position + 1)) {
        int seen = (token.position + 1) / block;
        if (chosen) {
            int width = int(chosen->ne[0]), each = int(chosen->ne[1]);
            int end = near ? seen : token.position / block + 1;
            blocks = static_cast<const int32_t*>(chosen->data);
            blocks += (size_t(row) * each + kv_head % each) * width;
            seen = blocks[0] < end;
            while (seen && seen < width && blocks[seen - 1] < blocks[seen] && blocks[seen] < end) {
                seen++;
            }
        }
        if (!seen && !near) blocks = nullptr, seen = 1;  // Only after scores of NaN.
        if (near) {
            count = near + seen;
        } else {
            count = (seen - 1) * block + std::min(block, token.position + 1 - start(seen - 1));
        }
    }

    Cell cell(const Pool& pool, int i) const {
        if (!near) return cell_at(pool, token, start(i / block) + i % block, head);
        if (i < near) return cell_at(pool, token, token.position + 1 - near + i, 0);
        return cell_at(pool, token, start(i - near) + block - 1, 1);
    }

    int count = 0;

private:
    int start(int n) const { return (blocks ? blocks[n] : n) * block; }

    Token token;
    const int32_t* blocks = nullptr;
    int block, head, near;
};

// Some pages of a segment, gathered. A page has room for a head's keys and then its values.
class Gathered {
public:
    // Finds the cells from `first` on. Past the last of `count`, that one fills the page.
    template <class CellOf>
    INLINE void find(int first, int count, CellOf cell_of) {
        pages = divide_up(std::min(count - first, SEGMENT), PAGE);
        for (int i = 0; i < pages * PAGE + AT_A_TIME; i++) {
            cells[i] = cell_of(std::min(first + i, count - 1));
        }
    }

    // Gathers the tiles that are `offset` into their heads, to the same place in each page.
    __attribute__((noinline)) void gather(TileLayout layout, int offset) {
        typedef uint32_t Four __attribute__((vector_size(16)));
        auto low = [](Four a, Four b) INLINED { return Four{a[0], b[0], a[1], b[1]}; };
        auto high = [](Four a, Four b) INLINED { return Four{a[2], b[2], a[3], b[3]}; };
        const int levels = offset + layout.run_at(0), bytes = layout.slot_bytes();
        for (int i = 0; i < pages * PAGE; i += AT_A_TIME) {
            const uint8_t *from[AT_A_TIME], *next[AT_A_TIME];
            for (int n = 0; n < AT_A_TIME; n++) {
                Cell cell = cells[i + n], later = cells[i + n + AT_A_TIME];
                from[n] = cell.tile + levels + cell.slot * bytes;
                next[n] = later.tile + levels + later.slot * bytes;
                prefetch(later.tile, offset, layout.run_at(0));
                for (int b = 0; b < layout.blocks; b++) {
                    int scales = offset + layout.scales_at(b);
                    Half scale = load<Half>(cell.tile + scales + cell.slot * sizeof(Half));
                    store(tiles[i / PAGE] + scales + (i % PAGE + n) * sizeof(Half), scale);
                }
            }
            uint8_t* to = tiles[i / PAGE] + levels + i % PAGE * 4;
            for (int at = 0; at < bytes; at += sizeof(Four), to += 4 * STEP_BYTES) {
                prefetch(next[at / sizeof(Four) % AT_A_TIME], at, 1);
                // Two rounds of interleaving transpose 4 by 4.
                Four w = load<Four>(from[0] + at), x = load<Four>(from[1] + at);
                Four y = load<Four>(from[2] + at), z = load<Four>(from[3] + at);
                Four a = low(w, y), b = high(w, y), c = low(x, z), d = high(x, z);
                store(to, low(a, c)), store(to + STEP_BYTES, high(a, c));
                store(to + 2 * STEP_BYTES, low(b, d)), store(to + 3 * STEP_BYTES, high(b, d));
            }
        }
    }

    // Keys and values together have at most LARGEST_HEAD dimensions.
    alignas(LINE) uint8_t tiles[SEGMENT_PAGES][LARGEST_HEAD / PAGE * run_bytes(16) + LINE];

private:
    static constexpr int AT_A_TIME = 4;
    int pages;
    Cell cells[SEGMENT + AT_A_TIME];
};

}  // namespace loom
