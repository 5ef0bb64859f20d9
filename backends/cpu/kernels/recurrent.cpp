// Recurrent layers: the delta rule, Mamba-2's scan and the short convolution before them.
//
// A head's state is a matrix, and each of its rows evolves by itself:
//
//                 size (keys)
//              +---------------+
//   an item    |  32 rows      |    row = row * decays + change * k;   result = row . q
//              +---------------+
//              |  ...          |    The delta rule's change is rate * (v - (row * decays) . k),
//              +---------------+    and the scan's is step * x.
//
// A thread takes an item through all of the step's tokens, so that it stays in the L1 cache. Only
// a sequence's first token reads the pool, and only those whose state is kept write to it.
#include "node.h"

namespace loom {
namespace {

constexpr int MAX_SIZE = 256, ITEM_ROWS = 32, TOGETHER = 4, SUM = 16;
constexpr int MAX_TAPS = 8, CHANNELS = 128;

// The first two sources of every node here, as `hookspecs.kernels.States` describes them.
class States {
public:
    explicit States(const ggml_tensor* node)
        : tokens(int(node->src[1]->ne[1])),
          pool(source<float>(node, 0)),
          size(size_t(node->src[0]->ne[0])),
          table(source<int32_t>(node, 1)) {}
    INLINE float* before(int token, size_t offset) const { return at(table[2 * token], offset); }
    INLINE float* after(int token, size_t offset) const { return at(table[2 * token + 1], offset); }
    const int tokens;

private:
    INLINE float* at(int row, size_t offset) const {
        return row < 0 ? nullptr : pool + row * size + offset;
    }
    float* pool;
    size_t size;
    const int32_t* table;
};

// What one token does to one head.
struct Update {
    const float *q, *k, *v;
    float rate;
    alignas(LINE) float decays[MAX_SIZE];
    alignas(LINE) float decayed_k[MAX_SIZE];  // For the delta rule.
};

// Calls `body(column, part of a sum)` for each vector of a row.
template <class Body>
INLINE void each_vector(int size, Body body) {
    for (int start = 0; start < size; start += SUM) {
        UNROLL for (int p = 0; p < SUM / LANES; p++) body(start + p * LANES, p);
    }
}

// TOGETHER rows, from `row` of the head on. `from` and `to` may be the same.
template <bool DELTA>
INLINE void advance(const Update& u, int row, int size, const float* from, float* to, float* out) {
    FloatSum<SUM> recalled[TOGETHER], sums[TOGETHER];
    if (DELTA) {
        each_vector(size, [&](int i, int p) INLINED {
            Floats k = load<Floats>(u.decayed_k + i);
            UNROLL for (int r = 0; r < TOGETHER; r++) {
                Floats& sum = recalled[r].parts[p];
                sum = fma(load<Floats>(from + r * size + i), k, sum);
            }
        });
    }
    Floats changes[TOGETHER];
    UNROLL for (int r = 0; r < TOGETHER; r++) {
        changes[r] = splat(u.rate * (u.v[row + r] - (DELTA ? recalled[r].total() : 0)));
    }
    each_vector(size, [&](int i, int p) INLINED {
        Floats decay = load<Floats>(u.decays + i), k = load<Floats>(u.k + i);
        Floats q = load<Floats>(u.q + i);
        UNROLL for (int r = 0; r < TOGETHER; r++) {
            Floats state = fma(changes[r], k, load<Floats>(from + r * size + i) * decay);
            store(to + r * size + i, state);
            sums[r].parts[p] = fma(state, q, sums[r].parts[p]);
        }
    });
    UNROLL for (int r = 0; r < TOGETHER; r++) out[r] = sums[r].total();
}

// The node is (tokens, heads, rows). `prepare(token, head, update)` fills in the update.
template <bool DELTA, class Prepare>
INLINE void recur(ggml_tensor* node, int size, float scale, int thread, int threads, Team* team,
                  Prepare prepare) {
    States states(node);
    int rows = int(node->ne[0]), heads = int(node->ne[1]), items = divide_up(rows, ITEM_ROWS);
    team->share(heads * items, thread, threads, [&](int item) {
        int head = item / items, first = item % items * ITEM_ROWS;
        int count = std::min(ITEM_ROWS, rows - first);
        size_t offset = size_t(head * rows + first) * size;
        alignas(LINE) float own[ITEM_ROWS * MAX_SIZE];
        Update update;
        const float* from = nullptr;
        for (int token = 0; token < states.tokens; token++) {
            if (const float* start = states.before(token, offset)) from = start;
            float *kept = states.after(token, offset), *to = kept ? kept : own;
            float* out = static_cast<float*>(node->data) + (size_t(token) * heads + head) * rows + first;
            prepare(token, head, update);
            for (int r = 0; r < count; r += TOGETHER) {
                advance<DELTA>(update, first + r, size, from + r * size, to + r * size, out + r);
            }
            for (int r = 0; DELTA && r < count; r++) out[r] *= scale;
            from = to;
        }
    });
}

// One row of a (tokens, groups, size) source.
INLINE const float* row_of(const ggml_tensor* node, int index, int token, int group) {
    const ggml_tensor* tensor = node->src[index];
    return source<float>(node, index) + (token * tensor->ne[1] + group) * tensor->ne[0];
}

}  // namespace

EXPORT const int32_t loom_state_columns = MAX_SIZE, loom_max_taps = MAX_TAPS;

// The further sources are q, k, v, the decays and the rates.
NODE(loom_delta_rule) {
    int size = int(node->ne[0]), heads = int(node->ne[1]), key_heads = int(node->src[2]->ne[1]);
    bool by_column = node->src[5]->nb[3] == node->nb[3];
    float scale = 1 / __builtin_sqrtf(float(size));
    auto prepare = [&](int token, int head, Update& u) INLINED {
        size_t index = size_t(token) * heads + head;
        u.q = row_of(node, 2, token, head % key_heads), u.k = row_of(node, 3, token, head % key_heads);
        u.v = row_of(node, 4, token, head), u.rate = source<float>(node, 6)[index];
        const float* logarithms = source<float>(node, 5) + index * (by_column ? size : 1);
        Floats decay = exp(splat(*logarithms));
        for (int i = 0; i < size; i += LANES) {
            if (by_column) decay = exp(load<Floats>(logarithms + i));
            store(u.decays + i, decay);
            store(u.decayed_k + i, decay * load<Floats>(u.k + i));
        }
    };
    recur<true>(node, size, scale, thread, threads, static_cast<Team*>(data), prepare);
}

// The further sources are x, the steps, each head's rate, b and c.
NODE(loom_scan) {
    int size = int(node->src[5]->ne[0]), heads = int(node->ne[1]);
    int sharing = heads / int(node->src[5]->ne[1]);
    auto prepare = [&](int token, int head, Update& u) INLINED {
        u.k = row_of(node, 5, token, head / sharing), u.q = row_of(node, 6, token, head / sharing);
        u.v = row_of(node, 2, token, head);
        u.rate = source<float>(node, 3)[size_t(token) * heads + head];
        Floats decay = exp(splat(u.rate * source<float>(node, 4)[head]));
        for (int i = 0; i < size; i += LANES) store(u.decays + i, decay);
    };
    recur<false>(node, size, 1, thread, threads, static_cast<Team*>(data), prepare);
}

// The further sources are x, the (width, taps) weight and any bias. A state is (width, taps - 1).
// With `data`, the result goes through SiLU.
NODE(loom_convolve) {
    States states(node);
    int width = int(node->ne[0]), taps = int(node->src[3]->ne[0]), past = taps - 1;
    const float* bias = source<float>(node, 4);
    split(divide_up(width, CHANNELS), thread, threads, [&](int item) {
        int first = item * CHANNELS, count = std::min(CHANNELS, width - first);
        float weights[MAX_TAPS][CHANNELS], history[MAX_TAPS][CHANNELS];
        auto transpose = [&](const float* from, int length, float (*to)[CHANNELS]) INLINED {
            for (int n = 0; n < length; n++) {
                for (int c = 0; c < count; c++) to[n][c] = from[c * length + n];
            }
        };
        transpose(source<float>(node, 3) + size_t(first) * taps, taps, weights);
        const float* window[MAX_TAPS] = {};
        for (int token = 0; token < states.tokens; token++) {
            if (const float* start = states.before(token, size_t(first) * past)) {
                transpose(start, past, history);
                for (int n = 0; n < past; n++) window[n] = history[n];
            }
            window[past] = source<float>(node, 2) + size_t(token) * width + first;
            float* out = static_cast<float*>(node->data) + size_t(token) * width + first;
            for (int c = 0; c < count; c += LANES) {
                prefetch_far(window[past] + c, 4 * sizeof(float) * width);
                Floats sum = bias ? load<Floats>(bias + first + c) : Floats{};
                for (int n = 0; n < taps; n++) {
                    sum = fma(load<Floats>(window[n] + c), load<Floats>(weights[n] + c), sum);
                }
                store(out + c, data ? silu(sum) : sum);
            }
            for (int n = 0; n < past; n++) window[n] = window[n + 1];
            float* kept = states.after(token, size_t(first) * past);
            for (int n = 0; kept && n < past; n++) {
                for (int c = 0; c < count; c++) kept[c * past + n] = window[n][c];
            }
        }
    });
}

}  // namespace loom
