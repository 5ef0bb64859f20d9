// Prepares a step's keys and values, and stores them.
#include "pages.h"

namespace loom {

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
    for (int row = 0; row < a.tokens; row++) {
        Token token = pool.token(row);
        int page = token.position / PAGE;
        // A tile's slots share words, so one thread writes them all.
        for (int head = (thread + page) % threads; head < a.kv_heads; head += threads) {
            size_t index = size_t(row) * a.kv_heads + head;
            alignas(LINE) float key[LARGEST_HEAD], value[LARGEST_HEAD];
            const float* unrotated = source<float>(node, KEYS) + index * a.head_size;
            rotate(a, source<float>(node, ROTATIONS), row, unrotated, key);
            spread(a, key, a.key_type, a.head_size);
            if (!a.latent) {
                std::copy_n(
                    source<float>(node, VALUES) + index * a.value_size, a.value_size, value
                );
                spread(a, value, a.value_type, a.value_size);
            }
            write_slot(a, key, value, token.position % PAGE, pool.keys(token, page, head));
        }
    }
}

}  // namespace loom
