// Blocks of 8-bit weights, where a Sum is too narrow for them. Both ways give the exact integers.
//
// A few tokens move each weight's sign to the activation, and widen every pair of products.
//
// Many tokens use Winograd's identity on 16-bit values, which needs half of the multiplications:
//
//   w0 a0 + w1 a1 = (w0 + a1) (w1 + a0) - w0 w1 - a0 a1
//
// The last two terms belong to one side each, and are summed beforehand. A lane's word of columns
// | 0 1 2 3 | is split into | 0 2 | and | 1 3 |. Totals may wrap around on the way.
#pragma once

#include "blocks.h"

namespace loom {

template <class K>
struct Widened {
    using Chunk = WideChunk;
    static constexpr bool UNROLLED = false;
    Split words[BLOCKS][WORDS][PARTS];  // Times the block's factor.
    Words pairs[BLOCKS][PARTS];         // The sum of w0 w1, since the scale last changed.
    Floats scales[BLOCKS][PARTS];

    template <class Format>
    INLINE void fill(Format w, int b, int part) {
        Shorts factor = as<Shorts>(factor_of<K>(w, b, 0, part));
        Words sum = K::SUPER && b ? pairs[b - 1][part] : Words{};
        UNROLL for (int j = 0; j < WORDS; j++) {
            Split word = split_bytes(w.word(b, j, part));
            if (K::SUPER) word = {word.even * factor, word.odd * factor};
            words[b][j][part] = word;
            sum += multiply_pairs(word.even, word.odd);
        }
        pairs[b][part] = sum;
        if (b == 0 || !K::SUPER) scales[b][part] = w.scale(b, 0, part);
    }
    INLINE Floats scale(int b, int, int part) const { return scales[b][part]; }
};

// The identity's last two terms, for the blocks up to b that share its scale.
template <class K>
INLINE Words less_pairs(const Widened<K>& w, int b, const WideChunk& x, int part) {
    return x.less_pairs[b] - w.pairs[b][part];
}

// If one scale serves the chunk, `totals` must start at the last block's `less_pairs`.
template <class K, int T>
INLINE void add_wide_block(
    const Widened<K>& w, int b, const WideChunk* const* x, Ints (&totals)[T][PARTS]
) {
    Words sums[T][PARTS];
    UNROLL for (int t = 0; t < T; t++) {
        UNROLL for (int p = 0; p < PARTS; p++) {
            sums[t][p] = K::SUPER ? as<Words>(totals[t][p]) : less_pairs(w, b, *x[t], p);
        }
    }
    UNROLL for (int j = 0; j < WORDS; j++) {
        Shorts evens[PARTS], odds[PARTS];
        UNROLL for (int p = 0; p < PARTS; p++) {
            evens[p] = w.words[b][j][p].even, odds[p] = w.words[b][j][p].odd;
            pin(evens[p]), pin(odds[p]);
        }
        UNROLL for (int t = 0; t < T; t++) {
            Shorts even = as<Shorts>(splat(x[t]->even[b * WORDS + j]));
            Shorts odd = as<Shorts>(splat(x[t]->odd[b * WORDS + j]));
            UNROLL for (int p = 0; p < PARTS; p++) {
                sums[t][p] += multiply_pairs(evens[p] + odd, odds[p] + even);
                pin(sums[t][p]);
            }
        }
    }
    UNROLL for (int t = 0; t < T; t++) {
        UNROLL for (int p = 0; p < PARTS; p++) totals[t][p] = as<Ints>(sums[t][p]);
    }
}

template <class K, int T, class Format>
INLINE void add_wide_block(
    const Format& w, int b, const ByteChunk* const* x, Ints (&totals)[T][PARTS]
) {
    Ints factors[PARTS];
    UNROLL for (int p = 0; p < PARTS; p++) factors[p] = factor_of<K>(w, b, 0, p);
    UNROLL for (int j = 0; j < WORDS; j++) {
        look_ahead(w, b, j);
        UNROLL for (int p = 0; p < PARTS; p++) {
            Words weights = w.word(b, j, p);
            UNROLL for (int t = 0; t < T; t++) {
                Words four = splat(load<uint32_t>(x[t]->values + b * BLOCK + 4 * j));
                totals[t][p] += widen(dot_signed(weights, four), factors[p]);
                pin(totals[t][p]);
            }
        }
    }
}

}  // namespace loom
