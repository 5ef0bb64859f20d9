#include "types.h"

#include "expanding.h"
#include "multiply.h"
#include "node.h"
#include "packing.h"
#ifdef LOOM_AMX
#include "amx.h"
#endif

namespace loom {
namespace {

// All but how a panel is filled and read back.
template <class Format>
constexpr WeightType multiplying() {
    WeightType type = {Format::COLUMNS, Format::SIZE, Form::FLOATS};
    if constexpr (STREAMS > 1) type.multiply_streams = multiply_streams<Format>;
    if constexpr (Format::COLUMNS == 1) {
        type.multiply = multiply_floats<Format>;
    } else {
        type.form = Format::K::FORM;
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
constexpr WeightType PLAIN = [] {
    WeightType type = multiplying<Format>();
    type.pack_panel = pack_panel<Format>, type.extract_row = extract_row<Format>;
    return type;
}();

template <class Format>
constexpr WeightType EXPANDED_AT_LOAD = [] {
    WeightType type = multiplying<typename Format::To>();
    type.pack_panel = pack_expanded<Format>;
    return type;
}();

template <class Format>
constexpr WeightType EXPANDED_IN_USE = {
    CHUNK,
    Format::SIZE,
    Format::To::K::FORM,
    false,
    pack_panel<Format>,
    extract_row<Format>,
    multiply_expanding<Format, EXPANDED_AT_LOAD<Format>.multiply>,
};

}  // namespace

const WeightType* weight_type(int id) {
#define AS_IT_IS(NAME)     \
    case GGML_TYPE_##NAME: \
        return &PLAIN<NAME>
#define EXPANDING(NAME)                \
    case GGML_TYPE_##NAME:             \
        return &EXPANDED_IN_USE<NAME>; \
    case GGML_TYPE_##NAME + EXPANDED:  \
        return &EXPANDED_AT_LOAD<NAME>
    switch (id) {
        AS_IT_IS(F32);
        AS_IT_IS(F16);
        AS_IT_IS(BF16);
        AS_IT_IS(F8_E4M3);
        AS_IT_IS(Q1_0);
        AS_IT_IS(Q2_0);
        AS_IT_IS(Q4_0);
        AS_IT_IS(Q4_1);
        AS_IT_IS(Q5_0);
        AS_IT_IS(Q5_1);
        AS_IT_IS(Q8_0);
        AS_IT_IS(Q2_K);
        AS_IT_IS(Q3_K);
        AS_IT_IS(Q4_K);
        AS_IT_IS(Q5_K);
        AS_IT_IS(Q6_K);
        AS_IT_IS(IQ4_NL);
        AS_IT_IS(IQ4_XS);
        AS_IT_IS(MXFP4);
        AS_IT_IS(NVFP4);
        AS_IT_IS(TQ2_0);
        EXPANDING(IQ1_S);
        EXPANDING(IQ1_M);
        EXPANDING(IQ2_XXS);
        EXPANDING(IQ2_XS);
        EXPANDING(IQ2_S);
        EXPANDING(IQ3_XXS);
        EXPANDING(IQ3_S);
        EXPANDING(TQ1_0);
    }
    return nullptr;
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
