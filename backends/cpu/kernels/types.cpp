#include "types.h"

#include "node.h"
#include "type_templates.h"

namespace loom {

const WeightType* weight_type(int id) {
    switch (id) {
        AS_IT_IS(F32);
        AS_IT_IS(F16);
        AS_IT_IS(BF16);
        AS_IT_IS(Q4_0);
        AS_IT_IS(Q4_1);
        AS_IT_IS(Q5_0);
        AS_IT_IS(Q5_1);
        AS_IT_IS(Q8_0);
        AS_IT_IS(Q4_K);
        AS_IT_IS(Q5_K);
        AS_IT_IS(Q6_K);
        AS_IT_IS(IQ4_NL);
        AS_IT_IS(IQ4_XS);
        AS_IT_IS(MXFP4);
    }
    return low_weight_type(id);
}

EXPORT const int32_t loom_panel = PANEL, loom_expanded = EXPANDED;

// The Form of the activations that a type is multiplied by, or -1 if it has no kernel.
EXPORT int loom_form(int id) { return weight_type(id) ? int(weight_type(id)->form) : -1; }

// The size of a block in a panel, or 0 if the type has no kernel.
EXPORT int loom_block_bytes(int id) { return weight_type(id) ? weight_type(id)->block_bytes : 0; }

// `panels` starts as zeros, and has room for whole panels.
EXPORT void loom_pack(int id, const uint8_t* rows, int count, int columns, uint8_t* panels) {
    const WeightType& type = *weight_type(id);
    size_t from = weight_type(id % EXPANDED)->row_bytes(columns), to = type.row_bytes(columns);
    for (int row = 0; row < count; row += PANEL) {
        type.pack_panel(
            rows + row * from, std::min(PANEL, count - row), columns, panels + row * to
        );
    }
}

// Sources: a packed matrix, and row numbers. The result is those rows, as ggml stores them.
NODE(loom_get_rows) {
    (void)data;
    const WeightType& type = *weight_type(node->type);
    int columns = int(node->ne[0]);
    size_t bytes = type.row_bytes(columns);
    split(node->ne[1], thread, threads, [&](int i) {
        int row = source<int32_t>(node, 1)[i];
        const uint8_t* panel = source<uint8_t>(node, 0) + (row - row % PANEL) * bytes;
        type.extract_row(
            panel, row % PANEL, columns, static_cast<uint8_t*>(node->data) + i * bytes
        );
    });
}

}  // namespace loom
