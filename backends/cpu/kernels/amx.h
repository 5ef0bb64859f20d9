// One panel of quantized weights times a slab of 16 tokens at a time, on Intel's matrix unit.
//
// A register of the unit holds some columns of a slab, or the same columns of one part of a panel,
// or the sums of the two. The unit makes the same integers as blocks.h, and they are scaled and
// added in the order of multiply.h. So the bits are the same with the unit and without.
#pragma once

#include "isa_amx.h"
#include "multiply.h"

namespace loom {

constexpr int SLAB = 16;
// The first register of each kind. Those of a kind take turns, since the CPU does not rename them.
constexpr int SUMS = 0, TOKENS = 4, WEIGHTS = 6, REGISTERS = 8;
using SlabSums = Ints[SLAB][PARTS];
static_assert(PARTS == 2);

// Shapes this thread's registers, and later puts back what it found: ggml shapes them only once.
class Shapes {
public:
    explicit Shapes(int columns) {
        AmxShapes ours = {1, {}, {}, {}};
        for (int r = 0; r < REGISTERS; r++) {
            ours.rows[r] = r < WEIGHTS ? SLAB : columns / 4;
            ours.bytes[r] = r >= TOKENS && r < WEIGHTS ? columns : sizeof(Words);
        }
        amx_get_shapes(&found);
        amx_set_shapes(&ours);
    }
    ~Shapes() { amx_set_shapes(&found); }

private:
    AmxShapes found;
};

// From the first pair of registers, or the second.
template <int PAIR>
INLINE void take_sums(SlabSums& totals) {
    amx_store<SUMS + 2 * PAIR>(&totals[0][0], sizeof totals[0]);
    amx_store<SUMS + 2 * PAIR + 1>(&totals[0][1], sizeof totals[0]);
}

// The tokens' side of one chunk.
struct Slabs {
    Rows rows;
    int chunk;
    uintptr_t later;  // Weights to ask for, a share with each slab.
    int share;
    ByteChunk* spare;

    INLINE const ByteChunk& token(int number) const { return *rows.at<ByteChunk>(chunk, number); }

    // A register is loaded from rows at even steps. Any others are copied, the last as padding.
    INLINE const ByteChunk* starting_at(int first) const {
        prefetch(reinterpret_cast<const void*>(later), first / SLAB * share, share);
        const int* numbers = rows.numbers + first;
        if (first + SLAB <= rows.count) {
            int gaps = 0;
            for (int t = 0; t < SLAB; t++) gaps |= numbers[t] - numbers[0] - t;
            if (!gaps) return &token(first);
        }
        for (int t = 0; t < SLAB; t++) {
            std::copy_n(token(std::min(first + t, rows.count - 1)).values, CHUNK, spare[t].values);
        }
        return spare;
    }
};

// A chunk of weights whose blocks have a scale each, so that every block's sums leave the unit.
template <class K>
class ByBlock {
public:
    static constexpr int STEP = BLOCK, FEWEST_TOKENS = 3 * SLAB;

    template <class Format>
    INLINE void fill(Format w, int b, int part) {
        UNROLL for (int j = 0; j < WORDS; j++) {
            words[b][j][part] = as<Words>(as<Bytes>(w.word(b, j, part)) - uint8_t(K::OFFSET));
        }
        scales[b][part] = w.scale(b, 0, part);
        if constexpr (K::MINS) mins[b][part] = w.min(b, 0, part);
    }

    INLINE void multiply(Slabs slabs, int blocks, PanelSums* __restrict sums) const {
        SlabSums totals[BLOCKS];
        for (int first = 0; first < slabs.rows.count; first += SLAB) {
            const ByteChunk* x = slabs.starting_at(first);
            for (int b = 0; b < blocks; b += 2) {
                start<0>(b, x);
                if (b > 0) take_sums<1>(totals[b - 1]);
                if (b + 1 < blocks) start<1>(b + 1, x);
                take_sums<0>(totals[b]);
            }
            if (blocks % 2 == 0) take_sums<1>(totals[blocks - 1]);
            each_tile<4>(std::min(SLAB, slabs.rows.count - first), [&](int t, auto size) INLINED {
                add_scaled<size>(totals, blocks, slabs, first + t, sums + first + t);
            });
        }
    }

private:
    template <int TURN>
    INLINE void start(int b, const ByteChunk* x) const {
        amx_load<TOKENS + TURN>(x->values + b * BLOCK, sizeof *x);
        start<TURN, 0>(b), start<TURN, 1>(b);
    }
    template <int TURN, int PART>
    INLINE void start(int b) const {
        amx_zero<SUMS + 2 * TURN + PART>();
        amx_load<WEIGHTS + PART>(&words[b][0][PART], sizeof words[b][0]);
        amx_dot<SUMS + 2 * TURN + PART, TOKENS + TURN, WEIGHTS + PART, int8_t>();
    }

    template <int T>
    INLINE void add_scaled(
        const SlabSums* totals, int blocks, Slabs slabs, int first, PanelSums* __restrict sums
    ) const {
        auto each = [&](auto add) INLINED {
            for (int b = 0; b < blocks; b++) {
                UNROLL for (int t = 0; t < T; t++) {
                    UNROLL for (int p = 0; p < PARTS; p++) add(b, t, p, slabs.token(first + t));
                }
            }
        };
        each([&](int b, int t, int p, const ByteChunk& x) INLINED {
            Floats total = to_floats(totals[b][first % SLAB + t][p]);
            sums[t][p] = fma(total, scales[b][p] * x.scales[b], sums[t][p]);
        });
        if constexpr (K::MINS) {
            each([&](int b, int t, int p, const ByteChunk& x) INLINED {
                sums[t][p] = fma(mins[b][p], sum_for_min<K>(x, b, 0), sums[t][p]);
            });
        }
    }

    Words words[BLOCKS][WORDS][PARTS];
    Floats scales[BLOCKS][PARTS], mins[BLOCKS][PARTS];
};

// A chunk of weights with one scale. Each weight is multiplied by its factor beforehand, and the
// low and the high bytes of those products are summed apart. So the sums leave the unit only once.
template <class K>
class ByChunk {
public:
    static constexpr int STEP = 2 * BLOCK, FEWEST_TOKENS = 2 * SLAB;

    template <class Format>
    INLINE void fill(Format w, int b, int part) {
        UNROLL for (int j = 0; j < WORDS; j++) {
            Ints factor = w.factor(b, j * K::HALVES / WORDS, part);
            BytePlanes both = multiply_bytes(w.word(b, j, part), K::OFFSET, factor);
            planes[LOW][b * WORDS + j][part] = both.low;
            planes[HIGH][b * WORDS + j][part] = both.high;
        }
        if (b == 0) scales[part] = w.scale(0, 0, part);
        if constexpr (K::MINS) {
            for (int half = 0; half < K::HALVES; half++) mins[b][half][part] = w.min(b, half, part);
        }
    }

    // While the unit sums one slab, the vectors scale the one before.
    INLINE void multiply(Slabs slabs, int, PanelSums* __restrict sums) const {
        constexpr int STEPS = CHUNK / STEP;
        SlabSums totals[2];
        int count = slabs.rows.count, scaled = 0;
        for (int first = 0; first < count; first += SLAB) {
            const ByteChunk* x = slabs.starting_at(first);
            amx_zero<SUMS>(), amx_zero<SUMS + 1>(), amx_zero<SUMS + 2>(), amx_zero<SUMS + 3>();
            UNROLL for (int step = 0; step < STEPS; step++) {
                step % 2 ? add<1>(step, x) : add<0>(step, x);
                if (first == 0) continue;
                UNROLL for (int t = 0; t < SLAB / STEPS; t++)
                    add_scaled(totals, slabs, scaled++, sums);
            }
            take_sums<LOW>(totals[LOW]), take_sums<HIGH>(totals[HIGH]);
        }
        while (scaled < count) add_scaled(totals, slabs, scaled++, sums);
    }

private:
    static constexpr int LOW = 0, HIGH = 1;

    template <int TURN>
    INLINE void add(int step, const ByteChunk* x) const {
        amx_load<TOKENS + TURN>(x->values + step * STEP, sizeof *x);
        add<TURN, LOW, 0>(step), add<TURN, LOW, 1>(step);
        add<TURN, HIGH, 0>(step), add<TURN, HIGH, 1>(step);
    }
    template <int TURN, int PLANE, int PART>
    INLINE void add(int step) const {
        using Weight = std::conditional_t<PLANE == LOW, uint8_t, int8_t>;
        amx_load<WEIGHTS + PART>(&planes[PLANE][step * STEP / 4][PART], sizeof planes[0][0]);
        amx_dot<SUMS + 2 * PLANE + PART, TOKENS + TURN, WEIGHTS + PART, Weight>();
    }

    INLINE void add_scaled(
        const SlabSums* totals, Slabs slabs, int t, PanelSums* __restrict sums
    ) const {
        const ByteChunk& x = slabs.token(t);
        UNROLL for (int p = 0; p < PARTS; p++) {
            Ints total = totals[LOW][t % SLAB][p] + 256 * totals[HIGH][t % SLAB][p];
            Floats sum = fma(to_floats(total), scales[p] * x.scales[0], sums[t][p]);
            if constexpr (K::MINS) {
                UNROLL for (int i = 0; i < BLOCKS * K::HALVES; i++) {
                    int b = i / K::HALVES, half = i % K::HALVES;
                    sum = fma(mins[b][half][p], sum_for_min<K>(x, b, half), sum);
                }
            }
            sums[t][p] = sum;
        }
    }

    Words planes[2][BLOCKS * WORDS][PARTS];
    Floats scales[PARTS], mins[BLOCKS][K::HALVES][PARTS];
};

template <class Format, class K = typename Format::K>
void multiply_with_amx(const uint8_t* panel, int columns, const Rows& rows, PanelSums* sums) {
    using Weights = std::conditional_t<K::SUPER, ByChunk<K>, ByBlock<K>>;
    // With a scale for each 16 columns, sums would leave the unit too often.
    if (K::SCALES > 1 || rows.count < Weights::FEWEST_TOKENS || !amx_is_allowed()) {
        return multiply_quantized<Format>(panel, columns, rows, sums);
    }
    Shapes shapes(Weights::STEP);
    alignas(LINE) ByteChunk spare[SLAB];
    int share = divide_up(CHUNK_BYTES<Format>, divide_up(rows.count, SLAB));
    each_chunk<Format>(panel, columns, [&](Format w, int chunk, int count) INLINED {
        Weights unpacked;
        each_block<Format::UNROLLED>(count / BLOCK, [&](int b) INLINED {
            ROLLED for (int part = 0; part < PARTS; part++) unpacked.fill(w, b, part);
        });
        uintptr_t later = uintptr_t(w.chunk) + 2 * CHUNK_BYTES<Format>;
        unpacked.multiply({rows, chunk, later, share, spare}, count / BLOCK, sums);
    });
}

}  // namespace loom
