// Attention over pages. See pages.h for their layout.
//
// A row is one query head of one token. The rows that share a key-value head and a sequence go
// through its pages together, so each page is read once for all of them.
//
//   positions:  | segment 0: 8 pages | segment 1 | ...
//
// Each segment gives a row a softmax of its own and a weighted sum of values, and a row's segments
// are merged in order. They are fixed by position, and what a row does not see adds exactly 0. So
// the result is the same in any batch, whether one thread takes all of a row's segments or several
// do. In a sparse layer, the numbers of a token's selected keys take the place of positions.
#include "selection.h"
#include "tile_products.h"

namespace loom {
namespace {

constexpr int MAX_ROWS = 36;
enum { POOL, TABLE, ROTATIONS, QUERIES, SINKS, PARTIALS, CHOSEN };

Range visible(const Attention& a, Token token) {
    Range range = {0, a.causal ? token.position + 1 : token.length};
    if (!a.window) return range;
    if (a.causal == CHUNKED) return {token.position / a.window * a.window, range.end};
    int ahead = std::min(range.end - token.position, a.window);
    return {std::max(0, token.position - a.window + 1), token.position + ahead};
}

// A sink is a score that has no value.
void finish(const Attention& a, Softmax whole, float* mixed, const float* sinks, int head) {
    float keep = sinks ? whole.merge({sinks[head] * LOG2_E, 1}).keep : 1;
    float factor = keep / whole.total;
    for (int d = 0; d < a.value_size; d++) mixed[d] *= factor;
    spread(a, mixed, a.value_type, a.value_size);
}

// Some rows of one sequence and one key-value head. A head's rows are numbered token by token.
// In a sparse layer they are all of one token.
class RowBlock {
public:
    RowBlock(const ggml_tensor* node, const Attention& a, const Pool& pool, int kv_head, Range rows)
        : count(rows.end - rows.first),
          a(a),
          pool(pool),
          kv_head(kv_head),
          key_layout(a.key_type, a.head_size),
          value_layout(a.latent ? key_layout : TileLayout(a.value_type, a.value_size)) {
        int group = a.heads / a.kv_heads;
        sequence = pool.token(rows.first / group);
        if (a.by_slot) selection = {a, node->src[CHOSEN], sequence, rows.first / group, kv_head};
        for (int r = 0; r < count; r++) {
            int token = (rows.first + r) / group;
            outputs[r] = token * a.heads + kv_head * group + (rows.first + r) % group;
            const float* query = source<float>(node, QUERIES) + size_t(outputs[r]) * a.head_size;
            float unit = prepare_query(a, source<float>(node, ROTATIONS), token, query, queries[r]);
            query_units[r] = unit * (a.scale * LOG2_E);
            seen[r] = a.by_slot ? Range{0, selection.count} : visible(a, pool.token(token));
            span = {std::min(span.first, seen[r].first), std::max(span.end, seen[r].end)};
        }
    }

    // Merges a segment within `span` into each row's softmax and its sum of values.
    void attend(int segment, Softmax* softmaxes, float* const* mixed) {
        int start = segment * SEGMENT;
        pages = {
            std::max(span.first - start, 0) / PAGE,
            divide_up(std::min(span.end - start, SEGMENT), PAGE)
        };
        a.by_slot ? gather_tiles(start) : find_tiles(start);
        with_bits(key_layout.bits, [&](auto bits) INLINED { score_pages<bits>(); });
        for (int r = 0; r < count; r++) {
            Range own = {seen[r].first - start, seen[r].end - start};
            blends[r] = softmaxes[r].merge(weigh(scores[r], pages, own, a.soft_cap));
        }
        int runs = a.value_size / PAGE, block_runs = value_layout.bits == 16 ? runs : 2;
        for (int run = 0; run < runs; run += block_runs) {
            weigh_block(run / block_runs);
            each_tile<RUNS>(run, std::min(run + block_runs, runs), [&](int first, auto n) INLINED {
                mix_runs<n>(first, mixed);
            });
        }
    }

    const int count;
    Range span = {INT32_MAX, 0};  // The positions that any of the rows sees.
    int outputs[MAX_ROWS];        // Each row's number in the result: token * heads + head.

private:
    void find_tiles(int start) {
        int last_page = (span.end - 1) / PAGE;
        for (int page = 0; page < SEGMENT_PAGES; page++) {
            int number = start / PAGE + std::clamp(page, pages.first, pages.end - 1);
            keys[page] = pool.keys(sequence, number, kv_head);
            values[page] = keys[page] + (a.latent ? 0 : pool.key_bytes);
            int next = std::min(start / PAGE + SEGMENT_PAGES + page, last_page);
            const uint8_t* next_keys = pool.keys(sequence, next, kv_head);
            // The rows ask for the values while they score, and then for the next segment's keys.
            while_mixing.tiles[page] = levels_ahead(next_keys, key_layout);
            while_scoring.tiles[page] =
                levels_ahead(a.latent ? next_keys : values[page], value_layout);
        }
    }

    void gather_tiles(int start) {
        gathered.find(start, selection.count, [&](int i) { return selection.cell(pool, i); });
        gathered.gather(key_layout, 0);
        if (!a.latent) gathered.gather(value_layout, pool.key_bytes);
        for (int page = 0; page < SEGMENT_PAGES; page++) {
            keys[page] = while_mixing.tiles[page] = gathered.tiles[page];
            values[page] = while_scoring.tiles[page] = keys[page] + (a.latent ? 0 : pool.key_bytes);
        }
    }

    // Asks for a tile's scales, and returns where its levels are.
    static const uint8_t* levels_ahead(const uint8_t* tile, TileLayout layout) {
        for (int at = 0; at < layout.run_at(0); at += LINE) prefetch(tile, at, 1);
        prefetch(tile, layout.bytes() - 1, 1);
        return tile + layout.run_at(0);
    }

    template <int BITS>
    __attribute__((noinline)) void score_pages() {
        each_tile<RUNS>(pages.first, pages.end, [&](int page, auto runs) INLINED {
            constexpr int N = runs;
            each_tile<ROW_TILE>(0, count, [&](int r, auto rows) INLINED {
                score<BITS, rows, N>(
                    key_layout, keys + page, while_scoring, queries + r, query_units + r,
                    scores + r, page
                );
            });
        });
    }

    void weigh_block(int block) {
        alignas(LINE) float scales[SEGMENT];
        for (int page = pages.first; page < pages.end; page++) {
            const uint8_t* stored = values[page] + value_layout.scales_at(block);
            UNROLL for (int i = 0; i < PAGE; i += LANES) {
                // A latent key's NaN must not reach the rows that do not see it.
                Floats scale = load_halves(stored + i * sizeof(Half));
                store(scales + page * PAGE + i, scale == scale ? scale : Floats{});
            }
        }
        int bits = value_layout.bits;
        int peak = bits < 16 ? 1 << bits : a.latent ? KEY_PEAK : VALUE_PEAK;
        for (int r = 0; r < count; r++) {
            weight_units[r] = round_weights(scores[r], scales, pages, peak, weights[r]);
        }
    }

    template <int N>
    INLINE void mix_runs(int first, float* const* mixed) {
        bool like_keys = a.latent || a.by_slot;
        ValueRuns runs;
        runs.pages = pages;
        for (int page = pages.first; page < pages.end; page++) {
            runs.now[page] = values[page] + value_layout.run_at(first);
            if (!like_keys) continue;
            with_bits(value_layout.bits, [&](auto bits) INLINED {
                for (int n = 0; n < N; n++) {
                    values_of_keys<bits>(runs.now[page] + n * run_bytes(bits), transposed[page][n]);
                }
            });
            runs.now[page] = transposed[page][0];
        }
        with_bits(like_keys ? 16 : value_layout.bits, [&](auto bits) INLINED {
            mix_rows<bits, N>(runs, mixed, first);
        });
    }

    template <int BITS, int N>
    __attribute__((noinline)) void mix_rows(const ValueRuns& runs, float* const* mixed, int run) {
        each_tile<ROW_TILE>(0, count, [&](int r, auto rows) INLINED {
            mix<BITS, rows, N>(
                runs, weights + r, weight_units + r, blends + r, mixed + r, run, while_mixing
            );
        });
    }

    const Attention& a;
    const Pool& pool;
    const int kv_head;
    const TileLayout key_layout, value_layout;
    Token sequence;
    Selection selection;
    Range seen[MAX_ROWS];
    alignas(LINE) QueryWords queries[MAX_ROWS];
    float query_units[MAX_ROWS];

    // Of the segment at hand.
    Range pages;
    const uint8_t *keys[SEGMENT_PAGES], *values[SEGMENT_PAGES];
    Lookahead while_scoring, while_mixing;
    alignas(LINE) Scores scores[MAX_ROWS];
    alignas(LINE) WeightWords weights[MAX_ROWS];
    alignas(LINE) uint8_t transposed[SEGMENT_PAGES][RUNS][run_bytes(16)];
    float weight_units[MAX_ROWS];
    Blend blends[MAX_ROWS];
    Gathered gathered;
};

// | Softmax | sum of values | for each segment of each row.
float* partial(float* partials, const Attention& a, int output, int segment) {
    return partials + (size_t(output) * a.segments + segment) * (2 + a.value_size);
}

// Finishes the block's rows. Or, where threads share segments, stores the partials of one `share`.
void run(RowBlock& block, const ggml_tensor* node, const Attention& a, int share, int shares) {
    float *result = static_cast<float*>(node->data), *mixed[MAX_ROWS];
    int lowest = block.span.first / SEGMENT, segments = divide_up(block.span.end, SEGMENT) - lowest;
    Softmax softmaxes[MAX_ROWS];
    split(segments, share, shares, [&](int i) {
        for (int r = 0; r < block.count && (a.segments || i == 0); r++) {
            mixed[r] = a.segments ? partial(result, a, block.outputs[r], lowest + i) + 2
                                  : result + size_t(block.outputs[r]) * a.value_size;
            std::fill_n(mixed[r], a.value_size, 0.0f);
            softmaxes[r] = {};
        }
        block.attend(lowest + i, softmaxes, mixed);
        for (int r = 0; r < block.count && a.segments; r++) store(mixed[r] - 2, softmaxes[r]);
    });
    for (int r = 0; r < block.count && !a.segments; r++) {
        finish(a, softmaxes[r], mixed[r], source<float>(node, SINKS), block.outputs[r] % a.heads);
    }
}

}  // namespace

EXPORT const int32_t loom_segment = SEGMENT, loom_largest_head = LARGEST_HEAD;

NODE(loom_attend) {
    const Attention& a = *static_cast<Attention*>(data);
    Pool pool(a, source<uint8_t>(node, POOL), source<int32_t>(node, TABLE));
    // Blocks are as large as leaves each thread several, but do not cut a group that fits in one.
    int group = a.heads / a.kv_heads, rows = a.tokens * group;
    int tokens = std::max(1, int(int64_t(a.tokens) * a.kv_heads / (4 * threads)));
    int size = group > MAX_ROWS ? MAX_ROWS : group * std::min(tokens, MAX_ROWS / group);
    if (a.by_slot) size = divide_up(group, divide_up(group, MAX_ROWS));
    int blocks = divide_up(rows, size), shares = a.segments ? threads : 1;

    a.team->share(shares * a.kv_heads * blocks, thread, threads, [&](int item) {
        int kv_head = item / blocks % a.kv_heads, share = item / blocks / a.kv_heads;
        int first = item % blocks * size, end = std::min(rows, first + size);
        while (first < end) {
            int sequence = pool.token(first / group).pages, next = first + 1;
            while (next < end && pool.token(next / group).pages == sequence) next++;
            if (a.by_slot) next = std::min(next, (first / group + 1) * group);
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
        int row = output / a.heads, kv_head = output % a.heads / (a.heads / a.kv_heads);
        Range seen = visible(a, pool.token(row));
        if (a.by_slot)
            seen.end = Selection(a, node->src[CHOSEN], pool.token(row), row, kv_head).count;
        float* mixed = static_cast<float*>(node->data) + size_t(output) * a.value_size;
        std::fill_n(mixed, a.value_size, 0.0f);
        Softmax whole;
        for (int segment = seen.first / SEGMENT; segment < divide_up(seen.end, SEGMENT);
             segment++) {
            const float* from = partial(source<float>(node, PARTIALS), a, output, segment);
            Blend blend = whole.merge(load<Softmax>(from));
            for (int d = 0; d < a.value_size; d += LANES) {
                store(mixed + d, blend(load<Floats>(mixed + d), load<Floats>(from + 2 + d)));
            }
        }
        finish(a, whole, mixed, source<float>(node, SINKS), output % a.heads);
    });
}

}  // namespace loom
