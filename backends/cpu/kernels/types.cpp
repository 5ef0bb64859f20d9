#include "types.h"

#include "multiply.h"
#include "node.h"
#include "packing.h"
#ifdef LOOM_AMX
#include "amx.h"
#endif

namespace loom {
namespace {

template <class Format>
constexpr WeightType describe() {
    WeightType type = {Format::COLUMNS,    Format::SIZE,        Form::FLOATS, false,
                       pack_panel<Format>, extract_row<Format>, nullptr,      nullptr};
    if constexpr (STREAMS > 1) type.multiply_streams = multiply_streams<Format>;
    if constexpr (Format::COLUMNS == 1) {
        type.multiply = multiply_floats<Format>;
    } else {
        type.form = Format::K::SUPER ? Form::SCALE_PER_CHUNK : Form::SCALE_PER_BLOCK;
        type.wide = Format::K::WIDE;
#ifdef LOOM_AMX
        type.multiply = multiply_with_amx<Format>;
#else
        type.multiply = multiply_quantized<Format>;
#endif
    }
    return type;
}

template <class Format>
constexpr WeightType TYPE = describe<Format>();

}  // namespace

const WeightType* weight_type(int id) {
    switch (id) {
        case GGML_TYPE_F32:
            return &TYPE<F32>;
        case GGML_TYPE_F16:
            return &TYPE<F16>;
        case GGML_TYPE_BF16:
            return &TYPE<BF16>;
        case GGML_TYPE_Q4_0:
            return &TYPE<Q4_0>;
        case GGML_TYPE_Q4_1:
            return &TYPE<Q4_1>;
        case GGML_TYPE_Q5_0:
            return &TYPE<Q5_0>;
        case GGML_TYPE_Q5_1:
            return &TYPE<Q5_1>;
        case GGML_TYPE_Q8_0:
            return &TYPE<Q8_0>;
        case GGML_TYPE_Q4_K:
            return &TYPE<Q4_K>;
        case GGML_TYPE_Q5_K:
            return &TYPE<Q5_K>;
        case GGML_TYPE_Q6_K:
            return &TYPE<Q6_K>;
        case GGML_TYPE_IQ4_NL:
            return &TYPE<IQ4_NL>;
        case GGML_TYPE_IQ4_XS:
            return &TYPE<IQ4_XS>;
        case GGML_TYPE_MXFP4:
            return &TYPE<MXFP4>;
        default:
            return nullptr;
    }
}

EXPORT const int32_t loom_panel = PANEL;

// The Form of the activations that a type is multiplied by, or -1 if it has no kernel.
EXPORT int loom_form(int id) { return weight_type(id) ? int(weight_type(id)->form) : -1; }

// `panels` starts as zeros, and has room for whole panels.
EXPORT void loom_pack(int id, const uint8_t* rows, int count, int columns, uint8_t* panels) {
    const WeightType& type = *weight_type(id);
    for (int row = 0; row < count; row += PANEL) {
        size_t offset = row * type.row_bytes(columns);
        type.pack_panel(rows + offset, std::min(PANEL, count - row), columns, panels + offset);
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
