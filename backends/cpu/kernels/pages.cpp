#include "pages.h"

namespace loom {
namespace {

constexpr float LARGEST_HALF = 65504;
constexpr Half HALF_NAN = 0x7e00;

// Where dimension d of a slot is in a tile's sequence of `size` values for each slot.
INLINE int place(bool transposed, int size, int slot, int d) {
    return transposed ? d * PAGE + slot : slot * size + d;
}

// Rounds as ggml does: Q8_0 to -127..127, and Q4_0 so that the largest magnitude is -8.
void write_quantized(
    const float* head, int type, int size, bool transposed, int slot, uint8_t* tile
) {
    int blocks = size / 32;
    uint8_t* quants = tile + PAGE * blocks * sizeof(Half);
    for (int b = 0; b < blocks; b++) {
        const float* values = head + 32 * b;
        float peak = 0;
        for (int i = 0; i < 32; i++) {
            if (__builtin_fabsf(values[i]) > __builtin_fabsf(peak)) peak = values[i];
        }
        float scale = type == GGML_TYPE_Q8_0 ? __builtin_fabsf(peak) / 127 : peak / -8;
        float inverse = __builtin_fabsf(scale) > 1e-30f ? 1 / scale : 0;
        store(tile + sizeof(Half) * place(transposed, blocks, slot, b), float_to_half(scale));
        for (int i = 0; i < 32; i++) {
            int at = place(transposed, size, slot, 32 * b + i);
            if (type == GGML_TYPE_Q8_0) {
                quants[at] = uint8_t(as<uint32_t>(values[i] * inverse + ROUNDER));
            } else {
                int level = std::min(15, int(values[i] * inverse + 8.5f)), shift = at / 16 % 2 * 4;
                uint8_t& pair = quants[at / 32 * 16 + at % 16];
                pair = uint8_t((pair & ~(15 << shift)) | level << shift);
            }
        }
    }
}

bool has_nan(const float* head, int size) {
    Ints found = {};
    for (int d = 0; d < size; d += LANES) found |= load<Floats>(head + d) != load<Floats>(head + d);
    return max_of(-found);
}

// Writes finite values only: a slot that a row does not see still meets a weight of 0.
void write_head(float* head, int type, int size, bool transposed, int slot, uint8_t* tile) {
    // Leaves room for a scale to round up.
    Floats limit = splat(type == GGML_TYPE_F16 ? LARGEST_HALF : LARGEST_HALF - 512);
    for (int d = 0; d < size; d += LANES) {
        store(head + d, larger(smaller(load<Floats>(head + d), limit), -limit));
    }
    if (type != GGML_TYPE_F16) return write_quantized(head, type, size, transposed, slot, tile);
    for (int d = 0; d < size; d += LANES) {
        Half halves[LANES];
        store_halves(halves, load<Floats>(head + d));
        UNROLL for (int i = 0; i < LANES; i++) {
            store(tile + sizeof(Half) * place(transposed, size, slot, d + i), halves[i]);
        }
    }
}

template <int TYPE>
void expand(const uint8_t* tile, int size, bool transposed, Half* to) {
    const uint8_t* quants = tile + PAGE * size / 32 * sizeof(Half);
    for (int run = 0; run < PAGE * size / 32; run++) {  // Of 32 values.
        Floats shared = splat(half_to_float(load<Half>(tile + sizeof(Half) * run)));
        UNROLL for (int i = 0; i < 32; i += LANES) {
            Ints levels;
            if (TYPE == GGML_TYPE_Q8_0) {
                levels = load_bytes(quants + 32 * run + i);
            } else {
                levels = (load_bytes(quants + 16 * run + i % 16) >> i / 16 * 4 & 15) - 8;
            }
            const uint8_t* of_slots = tile + sizeof(Half) * (run / 16 * PAGE + i % PAGE);
            Floats scale = transposed ? load_halves(of_slots) : shared;
            store_halves(to + 32 * run + i, to_floats(levels) * scale);
        }
    }
}

}  // namespace

void expand_tile(const uint8_t* tile, int type, int head_size, bool transposed, Half* to) {
    if (type == GGML_TYPE_Q8_0) return expand<GGML_TYPE_Q8_0>(tile, head_size, transposed, to);
    expand<GGML_TYPE_Q4_0>(tile, head_size, transposed, to);
}

void values_of_keys(const Half* keys, int size, Half* to) {
    using Row = Half __attribute__((vector_size(16)));
    for (int d = 0; d < size; d += 8) {
        UNROLL for (int slot = 0; slot < PAGE; slot += 8) {
            Row rows[8], next[8];
            UNROLL for (int i = 0; i < 8; i++) rows[i] = load<Row>(keys + (d + i) * PAGE + slot);
            // Three rounds of interleaving transpose 8 by 8.
            UNROLL for (int round = 0; round < 3; round++) {
                UNROLL for (int i = 0; i < 4; i++) {
                    Row a = rows[i], b = rows[i + 4];
                    next[2 * i] = Row{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
                    next[2 * i + 1] = Row{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
                }
                UNROLL for (int i = 0; i < 8; i++) rows[i] = next[i];
            }
            UNROLL for (int i = 0; i < 8; i++) store(to + (slot + i) * size + d, rows[i]);
        }
    }
}

void spread(const Attention& a, float* head, int type, int size) {
    if (type == GGML_TYPE_F16) return;
    int sizes = a.latent ? a.head_size | a.value_size : size, run = sizes & -sizes;
    float factor = 1 / __builtin_sqrtf(float(run)), next[LARGEST_HEAD];
    for (float* values = head; values < head + size; values += run) {
        // Each round has the same pattern, which the compiler turns into shuffles.
        for (int done = 1; done < run; done *= 2) {
            for (int i = 0; i < run / 2; i++) {
                next[i] = values[2 * i] + values[2 * i + 1];
                next[run / 2 + i] = values[2 * i] - values[2 * i + 1];
            }
            std::copy_n(next, run, values);
        }
        for (int i = 0; i < run; i++) values[i] *= factor;
    }
}

void rotate(
    const Attention& a, const float* rotations, int token, const float* head, float* __restrict to
) {
    int pairs = rotations ? a.rotated / 2 : 0;
    std::copy(head + 2 * pairs, head + a.head_size, to + 2 * pairs);
    if (!rotations) return;
    const float *cosines = rotations + size_t(token) * a.rotated, *sines = cosines + pairs;
    auto turn = [&](int i, int x, int y) {
        to[x] = head[x] * cosines[i] - head[y] * sines[i];
        to[y] = head[x] * sines[i] + head[y] * cosines[i];
    };
    if (a.interleaved) {
        for (int i = 0; i < pairs; i++) turn(i, 2 * i, 2 * i + 1);
    } else {
        for (int i = 0; i < pairs; i++) turn(i, i, i + pairs);
    }
}

// Writes the batch's keys and values to the pool. The result is empty, and only fixes the order.
NODE(loom_remember) {
    enum { POOL, TABLE, ROTATIONS, KEYS, VALUES };
    const Attention& a = *static_cast<Attention*>(data);
    Pool pool(a, source<uint8_t>(node, POOL), source<int32_t>(node, TABLE));
    // By head first, so that two threads seldom write to one tile.
    split(int64_t(a.kv_heads) * a.tokens, thread, threads, [&](int item) {
        int head = item / a.tokens, row = item % a.tokens;
        Token token = pool.token(row);
        int page = token.position / PAGE, slot = token.position % PAGE;
        size_t index = size_t(row) * a.kv_heads + head;
        const float* key = source<float>(node, KEYS) + index * a.head_size;
        alignas(LINE) float copy[LARGEST_HEAD];
        rotate(a, source<float>(node, ROTATIONS), row, key, copy);
        spread(a, copy, a.key_type, a.head_size);
        bool spoiled = has_nan(copy, a.head_size);
        uint8_t* keys = pool.keys(token, page, head);
        write_head(copy, a.key_type, a.head_size, true, slot, keys);
        if (!a.latent) {
            std::copy_n(source<float>(node, VALUES) + index * a.value_size, a.value_size, copy);
            spread(a, copy, a.value_type, a.value_size);
            spoiled |= has_nan(copy, a.value_size);
            uint8_t* values = pool.values(token, page, head);
            write_head(copy, a.value_type, a.value_size, false, slot, values);
        }
        // In the key's last value or scale, which is no part of a latent layer's values, a NaN
        // reaches exactly the rows that see this token.
        int last = (a.key_type == GGML_TYPE_F16 ? a.head_size : a.head_size / 32) - 1;
        if (spoiled) store(keys + (last * PAGE + slot) * sizeof(Half), HALF_NAN);
    });
}

}  // namespace loom
