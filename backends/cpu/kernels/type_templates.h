// Makes a WeightType from a format. Two files use this, so that two cores compile them.
#pragma once

#include "expanding.h"
#include "ggml.h"
#include "multiply.h"
#include "packing.h"
#ifdef LOOM_AMX
#include "amx.h"
#endif

#define AS_IT_IS(NAME)     \
    case GGML_TYPE_##NAME: \
        return &PLAIN<NAME>

namespace loom {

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

// As `weight_type`, for the formats of formats_low.h and formats_grid.h.
const WeightType* low_weight_type(int id);

}  // namespace loom
