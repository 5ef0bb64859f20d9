// An indexer: scores each block of a token's sequence, and selects the best. See nn/sparse.py.
//
//   scores of a selection:  | blocks that compete | the `local` newest | unused |
//
// A score depends on its query and its keys alone, and of equal scores the earlier wins. So a
// selection is the same in any batch. A token with no more blocks than are kept scores nothing.
#include <numeric>

#include "selection.h"
#include "tile_products.h"

namespace loom {
namespace {

constexpr int MAX_HEADS = 64;
enum { POOL, TABLE, ROTATIONS, QUERIES, WEIGHTS, SCORES };

// Pooled keys are those that are stored by slot. Their newest block is that of the next token.
int blocks_of(const Attention& a, Token token) {
    return (token.position + a.by_slot) / a.block + 1;
}

class Scorer {
public:
    Scorer(const ggml_tensor* node, const Attention& a, const Pool& pool, int row)
        : token(pool.token(row)),
          count(a.by_slot ? blocks_of(a, token) - 1 : token.position + 1),
          a(a),
          pool(pool),
          layout(a.key_type, a.head_size) {
        const float* given = source<float>(node, WEIGHTS);
        for (int h = 0; h < a.heads; h++) {
            size_t index = size_t(row) * a.heads + h;
            const float* query = source<float>(node, QUERIES) + index * a.head_size;
            units[h] = prepare_query(a, source<float>(node, ROTATIONS), row, query, queries[h]);
            weights[h] = given ? given[index] : 1;
        }
    }

    // Multiplies the keys from `first` on by each head. Returns how many there are.
    int multiply(int first) {
        int keys = std::min(count - first, SEGMENT), pages = divide_up(keys, PAGE);
        if (a.by_slot) {
            gathered.find(first, count, [&](int i) {
                return cell_at(pool, token, (i + 1) * a.block - 1, 0);
            });
            gathered.gather(layout, 0);
        }
        for (int page = 0; page < SEGMENT_PAGES; page++) {
            auto tile = [&](int n) { return pool.keys(token, std::min(n, (count - 1) / PAGE), 0); };
            tiles[page] = a.by_slot ? gathered.tiles[page] : tile(first / PAGE + page);
            later.tiles[page] = a.by_slot ? tiles[page] : tile((first + SEGMENT) / PAGE + page);
        }
        with_bits(layout.bits, [&](auto bits) INLINED { score_pages<bits>(pages); });
        return keys;
    }

    void sum_heads(int keys, float* to) const {
        for (int i = 0; i < keys; i += LANES) {
            Floats sum = {};
            for (int h = 0; h < a.heads; h++) {
                sum = fma(larger(Floats{}, load<Floats>(products[h] + i)), splat(weights[h]), sum);
            }
            store(to + i, sum);
        }
    }

    void take_largest(int head, int keys, float* to) const {
        for (int first = 0; first < keys; first += a.block) {
            int end = std::min(first + a.block, keys);
            Floats peaks = splat(-__builtin_inff());
            for (int i = first / LANES * LANES; i < end; i += LANES) {
                Floats at = lane_numbers() + float(i), v = load<Floats>(products[head] + i);
                peaks = (at >= float(first)) & (at < float(end)) ? larger(v, peaks) : peaks;
            }
            *to++ = max_of(peaks);
        }
    }

    const Token token;
    const int count;  // Of keys.

private:
    template <int BITS>
    __attribute__((noinline)) void score_pages(int pages) {
        each_tile<RUNS>(0, pages, [&](int page, auto runs) INLINED {
            constexpr int N = runs;
            each_tile<ROW_TILE>(0, a.heads, [&](int h, auto rows) INLINED {
                score<BITS, rows, N>(
                    layout, tiles + page, later, queries + h, units + h, products + h, page
                );
            });
        });
    }

    const Attention& a;
    const Pool& pool;
    const TileLayout layout;
    alignas(LINE) QueryWords queries[MAX_HEADS];
    float units[MAX_HEADS], weights[MAX_HEADS];
    alignas(LINE) Scores products[MAX_HEADS];
    const uint8_t* tiles[SEGMENT_PAGES];
    Lookahead later;
    Gathered gathered;
};

// An integer that is ordered as the scores are. The two zeros are equal.
INLINE uint32_t rank_of(float score) {
    uint32_t bits = as<uint32_t>(score + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Writes the numbers of the `wanted` best scores, ascending. It finds the least of them byte by
// byte.
void take_best(const float* scores, int count, int wanted, int32_t* to) {
    uint32_t least = 0, known = 0;
    int ties = wanted;  // How many are still to come from those that start as `least` does.
    for (int shift = 24; shift >= 0; known |= 255u << shift, shift -= 8) {
        int counts[256] = {}, byte = 255;
        for (int i = 0; i < count; i++) {
            uint32_t rank = rank_of(scores[i]);
            if ((rank & known) == least) counts[rank >> shift & 255]++;
        }
        while (counts[byte] < ties) ties -= counts[byte--];
        least |= uint32_t(byte) << shift;
    }
    for (int i = 0; i < count; i++) {
        uint32_t rank = rank_of(scores[i]);
        if (rank > least || (rank == least && ties-- > 0)) *to++ = i;
    }
}

}  // namespace

EXPORT const int32_t loom_index_heads = MAX_HEADS;

// (tokens, selections, blocks), with room for whole segments.
NODE(loom_score_blocks) {
    const Attention& a = *static_cast<Attention*>(data);
    Pool pool(a, source<uint8_t>(node, POOL), source<int32_t>(node, TABLE));
    int shares = a.tokens < 4 * threads ? threads : 1;
    size_t room = node->ne[0];
    a.team->share(a.tokens * shares, thread, threads, [&](int item) {
        int row = item / shares;
        if (blocks_of(a, pool.token(row)) <= a.kept) return;
        float* scores = static_cast<float*>(node->data) + row * node->ne[1] * room;
        Scorer scorer(node, a, pool, row);
        split(divide_up(scorer.count, SEGMENT), item % shares, shares, [&](int segment) {
            int first = segment * SEGMENT, keys = scorer.multiply(first);
            if (!a.by_head) return scorer.sum_heads(keys, scores + first);
            for (int h = 0; h < a.heads; h++) {
                scorer.take_largest(h, keys, scores + h * room + first / a.block);
            }
        });
    });
}

// (tokens, selections, width), as selection.h has it.
NODE(loom_select_blocks) {
    const Attention& a = *static_cast<Attention*>(data);
    Pool pool(a, nullptr, source<int32_t>(node, TABLE));
    size_t room = node->src[SCORES]->ne[0], width = node->ne[0];
    split(a.tokens * node->ne[1], thread, threads, [&](int i) {
        int32_t* to = static_cast<int32_t*>(node->data) + i * width;
        int blocks = blocks_of(a, pool.token(i / node->ne[1]));
        int kept = std::min(blocks, a.kept), local = blocks > kept ? a.local : kept;
        if (local < kept) {
            take_best(source<float>(node, SCORES) + i * room, blocks - local, kept - local, to);
        }
        std::iota(to + kept - local, to + kept, blocks - local);
        std::fill(to + kept, to + width, blocks - 1);
    });
}

}  // namespace loom
