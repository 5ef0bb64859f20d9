// The nodes of a matrix product: preparing the input, sorting it by expert, and multiplying.
//
// An item of work is one panel of weights times a group of rows, or STREAMS panels times a lone
// row. A thread takes all of a panel's columns, so each result is summed in one order, whatever the
// batch and the count of threads.
#include <numeric>

#include "node.h"
#include "types.h"

namespace loom {
namespace {

// The rows that are multiplied at once, and the most in a group. A group's sums and an unpacked
// chunk fit in the L1 cache together.
#ifdef LOOM_AMX
constexpr int GRAIN = 16, GROUP = 128;
#else
constexpr int GRAIN = TILE, GROUP = 120;
#endif
// The room that each thread has to prepare a lone row by itself, which saves a barrier.
constexpr int OWN_INPUT_BYTES = 64 << 10;

// GATED gives silu(first) * second. The others give each product in turn. SCALED has one matrix,
// and in the second's place a factor for each row.
enum class Ending : int32_t { PLAIN, GATED, GELU, SCALED };

// products.py mirrors this.
struct Product {
    Team* team;
    int32_t inputs, columns;  // The shape of the input.
    Form form;
    float epsilon;
    int32_t prepared;  // Whether the input has been through loom_prepare. If not, it is one row.
    Ending ending;
    int32_t routed;   // Whether the matrices are experts.
    int32_t outputs;  // The rows of a product: one for each input, or for each choice of expert.
    int32_t types[3], widths[3];  // Of each matrix. The width of an absent one is 0.
    int32_t bias_by_row[3];
};
// EXTRA is the routes, or else any residual. Each matrix is followed by its bias.
enum { INPUT, NORM, EXTRA, MATRICES };

// What loom_route makes: | count of groups | the choices, sorted by expert | Group | Group | ...
struct Group {
    int32_t expert, first, count;
};

class Multiplier {
public:
    Multiplier(const ggml_tensor* node, const Product& p, void* chunks, int threads)
        : node(node),
          p(p),
          chunks(chunks),
          routes(p.routed ? source<int32_t>(node, EXTRA) : nullptr) {
        // Items that are too few would leave threads idle at the end.
        in_streams = groups() == p.outputs && groups() * items() >= 4 * threads;
    }

    int groups() const { return routes ? routes[0] : divide_up(p.outputs, GROUP); }
    int items() const { return items(0) + (p.ending == Ending::GATED ? 0 : items(1) + items(2)); }

    void run(int group_number, int item) {
        if (group_number != selected) select(group_number);
        int matrix = 0;
        float* result = static_cast<float*>(node->data);
        for (; item >= items(matrix); matrix++) {
            item -= items(matrix);
            result += size_t(p.outputs) * p.widths[matrix];
        }
        Panels some = {item, items(matrix), 1};
        while (some[some.count] < panels(matrix)) some.count++;
        PanelSums sums[GROUP], ups[GROUP];
        multiply(matrix, some, sums);
        if (p.ending == Ending::GATED) multiply(1, some, ups);
        for (int s = 0; s < some.count; s++) finish(matrix, some[s], sums + s, ups + s, result);
    }

private:
    // Those of an item. There are several only for a group of one row.
    struct Panels {
        int first, step, count;
        int operator[](int s) const { return first + s * step; }
    };

    int panels(int matrix) const { return divide_up(p.widths[matrix], PANEL); }
    int items(int matrix) const {
        return in_streams ? divide_up(panels(matrix), STREAMS) : panels(matrix);
    }

    void finish(int matrix, int panel, const PanelSums* sums, const PanelSums* ups, float* result) {
        const float* residual = routes ? nullptr : source<float>(node, EXTRA);
        int width = p.widths[matrix];
        for (int t = 0; t < group.count; t++) {
            UNROLL for (int part = 0; part < PARTS; part++) {
                int column = panel * PANEL + part * LANES;
                if (column >= width) break;
                size_t place = size_t(output_rows[t]) * width + column;
                if (group.count > MOST_DIRECT) {  // The rows are too many for the CPU to follow.
                    prefetch_far(result + place, sizeof(PanelSums));
                    if (residual) prefetch_far(residual + place, sizeof(PanelSums));
                }
                Floats value = sums[t][part];
                if (p.ending == Ending::GATED) value = silu(value) * ups[t][part];
                if (p.ending == Ending::GELU) value = gelu(value);
                if (p.ending == Ending::SCALED) {
                    value *= source<float>(node, MATRICES + 2)[output_rows[t]];
                }
                if (residual) value += load_up_to(residual + place, width - column);
                store_up_to(result + place, value, width - column);
            }
        }
    }

    void select(int number) {
        selected = number;
        if (routes) {
            group = reinterpret_cast<const Group*>(routes + 1 + p.outputs)[number];
            std::copy_n(routes + 1 + group.first, group.count, output_rows);
        } else {  // Groups of one size.
            int size = divide_up(divide_up(p.outputs, groups()), GRAIN) * GRAIN;
            group = {0, number * size, std::min(size, p.outputs - number * size)};
            std::iota(output_rows, output_rows + group.count, group.first);
        }
        int outputs_per_input = p.outputs / p.inputs;
        for (int t = 0; t < group.count; t++) input_rows[t] = output_rows[t] / outputs_per_input;
    }

    void multiply(int matrix, Panels some, PanelSums* sums) const {
        const WeightType& type = *weight_type(p.types[matrix]);
        size_t bytes = PANEL * type.row_bytes(p.columns), stride = some.step * bytes;
        const uint8_t* panel = source<uint8_t>(node, MATRICES + 2 * matrix) +
                               (size_t(group.expert) * panels(matrix) + some.first) * bytes;
        Rows rows = {{chunks, p.inputs, p.columns}, input_rows, group.count};
        for (int s = 0; s < some.count; s++) start_at_bias(matrix, some[s], sums + s);
        if (type.multiply_streams && some.count == STREAMS) {
            return type.multiply_streams(panel, stride, p.columns, rows, sums);
        }
        for (int s = 0; s < some.count; s++) {
            type.multiply(panel + s * stride, p.columns, rows, sums + s);
        }
    }

    void start_at_bias(int matrix, int panel, PanelSums* sums) const {
        const float* bias = source<float>(node, MATRICES + 2 * matrix + 1);
        UNROLL for (int part = 0; part < PARTS; part++) {
            int column = panel * PANEL + part * LANES, left = p.widths[matrix] - column;
            Floats start = bias && left > 0 ? load_up_to(bias + column, left) : Floats{};
            for (int t = 0; t < group.count; t++) sums[t][part] = start;
            for (int t = 0; p.bias_by_row[matrix] && left > 0 && t < group.count; t++) {
                size_t place = size_t(output_rows[t]) * p.widths[matrix] + column;
                sums[t][part] = load_up_to(bias + place, left);
            }
        }
    }

    const ggml_tensor* node;
    const Product& p;
    void* chunks;
    const int32_t* routes;
    bool in_streams = true;
    int selected = -1;
    Group group = {};
    int input_rows[GROUP], output_rows[GROUP];
};

void prepare(const ggml_tensor* node, const Product& p, int row, void* chunks) {
    const float* values = source<float>(node, INPUT) + size_t(row) * p.columns;
    Norm norm = {source<float>(node, NORM), p.epsilon};
    bool wide = false;
    for (int matrix = 0; matrix < 3 && p.outputs > MOST_DIRECT; matrix++) {
        wide |= p.widths[matrix] && weight_type(p.types[matrix])->wide;
    }
    prepare_row(values, norm, p.form, wide, {chunks, p.inputs, p.columns}, row);
}

}  // namespace

EXPORT const int32_t loom_team_bytes = sizeof(Team), loom_own_input_bytes = OWN_INPUT_BYTES;

EXPORT int loom_prepared_row_bytes(Form form, int columns) {
    return divide_up(columns, CHUNK) * chunk_bytes(form);
}

NODE(loom_prepare) {
    const Product& p = *static_cast<Product*>(data);
    split(p.inputs, thread, threads, [&](int row) { prepare(node, p, row, node->data); });
}

// The source is (tokens, used) numbers of experts. The result needs 1 + 4 * tokens * used words.
NODE(loom_route) {
    (void)threads, (void)data;
    if (thread != 0) return;
    const int32_t* experts = source<int32_t>(node, 0);
    int choices = int(node->src[0]->ne[0] * node->src[0]->ne[1]);
    int32_t *routes = static_cast<int32_t*>(node->data), *sorted = routes + 1;
    std::iota(sorted, sorted + choices, 0);
    std::sort(sorted, sorted + choices, [&](int a, int b) { return experts[a] < experts[b]; });

    Group* groups = reinterpret_cast<Group*>(sorted + choices);
    int count = 0;
    for (int i = 0; i < choices; i++) {
        int expert = experts[sorted[i]];
        if (i == 0 || groups[count - 1].expert != expert || groups[count - 1].count == GROUP) {
            groups[count++] = {expert, i, 0};
        }
        groups[count - 1].count++;
    }
    routes[0] = count;
}

// The sources are (tokens, used, width) results of experts, and their (tokens, used) shares.
NODE(loom_blend) {
    (void)data;
    int width = int(node->ne[0]), used = int(node->src[1]->ne[0]);
    split(node->ne[1], thread, threads, [&](int token) {
        const float* each = source<float>(node, 0) + size_t(token) * used * width;
        const float* shares = source<float>(node, 1) + size_t(token) * used;
        float* result = static_cast<float*>(node->data) + size_t(token) * width;
        for (int column = 0; column < width; column += LANES) {
            Floats sum = {};
            for (int n = 0; n < used; n++) {
                sum += load_up_to(each + size_t(n) * width + column, width - column) * shares[n];
            }
            store_up_to(result + column, sum, width - column);
        }
    });
}

NODE(loom_multiply) {
    const Product& p = *static_cast<Product*>(data);
    alignas(LINE) char own_input[OWN_INPUT_BYTES];
    if (!p.prepared) prepare(node, p, 0, own_input);
    Multiplier multiplier(node, p, p.prepared ? source<char>(node, INPUT) : own_input, threads);
    int items = multiplier.items();
    p.team->share(multiplier.groups() * items, thread, threads, [&](int item) {
        multiplier.run(item / items, item % items);
    });
}

}  // namespace loom
