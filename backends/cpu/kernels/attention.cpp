// Attention over pages. See pages.h for their layout.
//
// A row is one query head of one token. The rows that share a key-value head and a sequence go
// through its pages together, so each page is read once for all of them.
//
//   positions:  | segment 0: 8 pages | segment 1 | ...
//
// Each segment gives a row a Partial: its own softmax, not yet divided. A row's Partials are merged
// in order. Segments are fixed by position, and what a row does not see adds exactly 0. So the
// result is the same in any batch, whether one thread takes all of a row's segments or several do.
#include <type_traits>

#include "pages.h"

namespace loom {
namespace {

constexpr int SEGMENT = 8 * PAGE;
// Runs of 16 values in a tile. Each broadcast must meet two vectors, or the loads set the pace.
constexpr int RUNS = PAGE_PARTS == 1 ? 2 : 1;
constexpr int MOST_ROWS = 36, MOST_VALUES = 12 * LARGEST_HEAD;
constexpr float UNSEEN = -__builtin_inff();
enum { POOL, TABLE, ROTATIONS, QUERIES, SINKS, PARTIALS };

struct Range {
    int first, end;
};

// The weights are exp(score - peak). With a weighted sum of values, this makes a Partial.
struct Softmax {
    float peak = UNSEEN, total = 0;
};

Range visible(const Attention& a, Token token) {
    Range range = {0, a.causal ? token.position + 1 : token.length};
    if (!a.window) return range;
    int ahead = std::min(range.end - token.position, a.window);
    return {std::max(0, token.position - a.window + 1), token.position + ahead};
}

// Adds a Partial to those before it, whose sum of values `mixed` holds if there are any.
void merge(Softmax& whole, float* mixed, Softmax part, const float* values, int size) {
    if (part.total == 0) return;
    if (whole.total == 0) {
        whole = part;
        std::copy_n(values, size, mixed);
        return;
    }
    float peak = larger(whole.peak, part.peak);
    Floats factors = exp(Floats{whole.peak, part.peak} - peak);
    whole = {peak, whole.total * factors[0] + part.total * factors[1]};
    for (int d = 0; d < size; d++) mixed[d] = mixed[d] * factors[0] + values[d] * factors[1];
}

// A sink is a score that has no value.
void finish(const Attention& a, Softmax whole, float* mixed, const float* sinks, int head) {
    float factor = 1 / whole.total;
    if (sinks) {
        float peak = larger(whole.peak, sinks[head]);
        Floats factors = exp(Floats{whole.peak, sinks[head]} - peak);
        factor = factors[0] / (whole.total * factors[0] + factors[1]);
    }
    for (int d = 0; d < a.value_size; d++) mixed[d] *= factor;
    spread(a, mixed, a.value_type, a.value_size);
}

template <int SIZE = FLOAT_TILE, class Tile>
INLINE void each_tile(int first, int rows, Tile tile) {
    for (; first + SIZE <= rows; first += SIZE) tile(first, std::integral_constant<int, SIZE>{});
    if constexpr (SIZE > 1) each_tile<std::min(SIZE - 1, 6)>(first, rows, tile);
}

// As they go through a tile, both loops ask for the same part of a `later` tile.

// Scores N pages. The queries are transposed: | dimension 0 of `rows` rows | dimension 1 | ...
template <int R, int N>
INLINE void score(
    const Half* const* keys, const uint8_t* const* later, const float* queries, int rows,
    int size, float* scores
) {
    constexpr int PARTS = N * PAGE_PARTS;
    Floats sums[R][PARTS] = {};
    ROLLED for (int start = 0; start < size; start += 4) {
        UNROLL for (int n = 0; n < N; n++) {
            prefetch(later[n], start * PAGE * sizeof(Half), 4 * PAGE * sizeof(Half));
        }
        UNROLL for (int d = start; d < start + 4; d++) {
            Floats key[PARTS];
            UNROLL for (int p = 0; p < PARTS; p++) {
                key[p] = load_halves(keys[p / PAGE_PARTS] + d * PAGE + p % PAGE_PARTS * LANES);
            }
            UNROLL for (int r = 0; r < R; r++) {
                Floats query = splat(queries[d * rows + r]);
                UNROLL for (int p = 0; p < PARTS; p++) sums[r][p] = fma(query, key[p], sums[r][p]);
            }
        }
    }
    UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int p = 0; p < PARTS; p++) store(scores + r * SEGMENT + p * LANES, sums[r][p]);
    }
}

// Mixes N runs of a page's values, from dimension d on.
template <int R, int N>
INLINE void mix(
    const Half* values, const uint8_t* later, const float* weights, int size, int d, float* mixed
) {
    constexpr int PARTS = N * PAGE_PARTS;
    Floats sums[R][PARTS];
    UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int p = 0; p < PARTS; p++) {
            sums[r][p] = load<Floats>(mixed + r * size + d + p * LANES);
        }
    }
    ROLLED for (int start = 0; start < PAGE; start += 4) {
        prefetch(later, (d + N * start) * PAGE * sizeof(Half), N * 4 * PAGE * sizeof(Half));
        UNROLL for (int slot = start; slot < start + 4; slot++) {
            Floats value[PARTS];
            UNROLL for (int p = 0; p < PARTS; p++) {
                value[p] = load_halves(values + slot * size + d + p * LANES);
            }
            UNROLL for (int r = 0; r < R; r++) {
                Floats weight = splat(weights[r * SEGMENT + slot]);
                UNROLL for (int p = 0; p < PARTS; p++) sums[r][p] =
                    fma(weight, value[p], sums[r][p]);
            }
        }
    }
    UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int p = 0; p < PARTS; p++) store(mixed + r * size + d + p * LANES, sums[r][p]);
    }
}

// Turns a row's scores for the `computed` part of a segment into weights. It sees `seen` of it.
Softmax weigh(const Attention& a, float* scores, Range computed, Range seen) {
    Floats peaks = splat(UNSEEN), totals = {};
    for (int i = computed.first; i < computed.end; i += LANES) {
        Floats s = load<Floats>(scores + i) * a.scale;
        if (a.soft_cap != 0) s = tanh(s / a.soft_cap) * a.soft_cap;
        if (i < seen.first || i + LANES > seen.end) {
            Floats at = lane_numbers() + float(i);
            s = ((at >= float(seen.first)) & (at < float(seen.end))) ? s : splat(UNSEEN);
        }
        store(scores + i, s);
        peaks = larger(s, peaks);
    }
    // With a finite peak, a row that sees nothing here gets weights of 0.
    float peak = larger(max_of(peaks), -__FLT_MAX__);
    for (int i = computed.first; i < computed.end; i += LANES) {
        Floats weights = exp(load<Floats>(scores + i) - peak);
        store(scores + i, weights);
        totals += weights;
        pin(totals);
    }
    return {peak, sum_of(totals)};
}

// Some rows of one sequence and one key-value head. A head's rows are numbered token by token.
class RowBlock {
public:
    RowBlock(const ggml_tensor* node, const Attention& a, const Pool& pool, int kv_head, Range rows)
        : count(rows.end - rows.first), a(a), pool(pool), kv_head(kv_head) {
        int group = a.heads / a.kv_heads;
        sequence = pool.token(rows.first / group);
        for (int r = 0; r < count; r++) {
            int token = (rows.first + r) / group;
            outputs[r] = token * a.heads + kv_head * group + (rows.first + r) % group;
            const float* query = source<float>(node, QUERIES) + size_t(outputs[r]) * a.head_size;
            rotate(a, source<float>(node, ROTATIONS), token, query, mixed);  // Not in use yet.
            spread(a, mixed, a.key_type, a.head_size);
            for (int d = 0; d < a.head_size; d++) queries[d * count + r] = mixed[d];
            seen[r] = visible(a, pool.token(token));
            span = {std::min(span.first, seen[r].first), std::max(span.end, seen[r].end)};
        }
    }

    // Calls `take(row, softmax, values)` with each row's Partial for a segment within `span`.
    template <class Take>
    INLINE void attend(int segment, Take take) {
        int start = segment * SEGMENT, size = a.head_size;
        Range pages = {
            std::max(span.first, start) / PAGE,
            divide_up(std::min(span.end - start, SEGMENT) + start, PAGE)
        };
        each_tile<RUNS>(pages.first, pages.end, [&](int page, auto runs) INLINED {
            constexpr int N = runs;
            const Half* keys[N];
            const uint8_t* later[N];
            for (int n = 0; n < N; n++) {
                keys[n] = tile(pool.keys(sequence, page + n, kv_head), a.key_type, true, n);
                later[n] = a.latent ? next_keys(page + n, RUNS)
                                    : pool.values(sequence, page + n, kv_head);
            }
            each_tile(0, count, [&](int r, auto rows) INLINED {
                float* to = scores[r] + page * PAGE - start;
                score<rows, N>(keys, later, queries + r, count, size, to);
            });
        });
        Softmax softmaxes[MOST_ROWS];
        Range computed = {pages.first * PAGE - start, pages.end * PAGE - start};
        for (int r = 0; r < count; r++) {
            softmaxes[r] =
                weigh(a, scores[r], computed, {seen[r].first - start, seen[r].end - start});
        }
        size = a.value_size;
        std::fill_n(mixed, count * size, 0.0f);
        for (int page = pages.first; page < pages.end; page++) {
            const Half* values = values_of(page);
            const uint8_t* later = next_keys(page, SEGMENT / PAGE);
            each_tile(0, count, [&](int r, auto rows) INLINED {
                constexpr int R = rows;
                const float* weights = scores[r] + page * PAGE - start;
                each_tile<RUNS>(0, size / PAGE, [&](int run, auto runs) INLINED {
                    mix<R, runs>(values, later, weights, size, run * PAGE, mixed + r * size);
                });
            });
        }
        for (int r = 0; r < count; r++) take(r, softmaxes[r], mixed + r * size);
    }

    const int count;
    Range span = {INT32_MAX, 0};  // The positions that any of the rows sees.
    int outputs[MOST_ROWS];       // Each row's number in the result: token * heads + head.

private:
    const uint8_t* next_keys(int page, int ahead) const {
        return pool.keys(sequence, std::min(page + ahead, (span.end - 1) / PAGE), kv_head);
    }

    const Half* values_of(int page) {
        if (!a.latent) return tile(pool.values(sequence, page, kv_head), a.value_type, false);
        const Half* keys = tile(pool.keys(sequence, page, kv_head), a.key_type, true);
        values_of_keys(keys, a.value_size, expanded[1]);
        return expanded[1];
    }

    const Half* tile(const uint8_t* stored, int type, bool transposed, int run = 0) {
        if (type == GGML_TYPE_F16) return reinterpret_cast<const Half*>(stored);
        int size = transposed ? a.head_size : a.value_size;
        expand_tile(stored, type, size, transposed, expanded[run]);
        return expanded[run];
    }

    const Attention& a;
    const Pool& pool;
    const int kv_head;
    Token sequence;
    Range seen[MOST_ROWS];
    alignas(LINE) float queries[MOST_VALUES], mixed[MOST_VALUES], scores[MOST_ROWS][SEGMENT];
    alignas(LINE) Half expanded[2][PAGE * LARGEST_HEAD];  // For RUNS pages, or keys and values.
};

// | Softmax | values | for each segment of each row.
float* partial(float* partials, const Attention& a, int output, int segment) {
    return partials + (size_t(output) * a.segments + segment) * (2 + a.value_size);
}

// Finishes the block's rows. Or, where threads share segments, stores the Partials of one `share`.
void run(RowBlock& block, const ggml_tensor* node, const Attention& a, int share, int shares) {
    float* result = static_cast<float*>(node->data);
    int size = a.value_size, lowest = block.span.first / SEGMENT;
    int segments = divide_up(block.span.end, SEGMENT) - lowest;
    Softmax wholes[MOST_ROWS];
    split(segments, share, shares, [&](int i) {
        block.attend(lowest + i, [&](int r, Softmax softmax, const float* values) {
            if (!a.segments) {
                return merge(
                    wholes[r], result + size_t(block.outputs[r]) * size, softmax, values, size
                );
            }
            float* to = partial(result, a, block.outputs[r], lowest + i);
            store(to, softmax);
            std::copy_n(values, size, to + 2);
        });
    });
    for (int r = 0; r < block.count && !a.segments; r++) {
        float* mixed = result + size_t(block.outputs[r]) * size;
        finish(a, wholes[r], mixed, source<float>(node, SINKS), block.outputs[r] % a.heads);
    }
}

}  // namespace

EXPORT const int32_t loom_segment = SEGMENT, loom_largest_head = LARGEST_HEAD;

NODE(loom_attend) {
    const Attention& a = *static_cast<Attention*>(data);
    Pool pool(a, source<uint8_t>(node, POOL), source<int32_t>(node, TABLE));
    // Blocks are as large as leaves each thread several, but do not cut a group that fits in one.
    int group = a.heads / a.kv_heads, rows = a.tokens * group;
    int most = std::min(MOST_ROWS, MOST_VALUES / std::max(a.head_size, a.value_size));
    int tokens = std::max(1, int(int64_t(a.tokens) * a.kv_heads / (4 * threads)));
    int size = group > most ? most : group * std::min(tokens, most / group);
    int blocks = divide_up(rows, size), shares = a.segments ? threads : 1;

    a.team->share(shares * a.kv_heads * blocks, thread, threads, [&](int item) {
        int kv_head = item / blocks % a.kv_heads, share = item / blocks / a.kv_heads;
        int first = item % blocks * size, end = std::min(rows, first + size);
        while (first < end) {
            int sequence = pool.token(first / group).pages, next = first + 1;
            while (next < end && pool.token(next / group).pages == sequence) next++;
            RowBlock block(node, a, pool, kv_head, {first, next});
            run(block, node, a, share, shares);
            first = next;
        }
    });
}

// Follows a loom_attend whose threads shared the segments.
NODE(loom_merge) {
    const Attention& a = *static_cast<Attention*>(data);
    Pool pool(a, nullptr, source<int32_t>(node, TABLE));
    split(int64_t(a.tokens) * a.heads, thread, threads, [&](int output) {
        Range seen = visible(a, pool.token(output / a.heads));
        float* mixed = static_cast<float*>(node->data) + size_t(output) * a.value_size;
        Softmax whole;
        for (int segment = seen.first / SEGMENT; segment < divide_up(seen.end, SEGMENT);
             segment++) {
            const float* from = partial(source<float>(node, PARTIALS), a, output, segment);
            merge(whole, mixed, load<Softmax>(from), from + 2, a.value_size);
        }
        finish(a, whole, mixed, source<float>(node, SINKS), output % a.heads);
    });
}

}  // namespace loom
