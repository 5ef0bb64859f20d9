#include "type_templates.h"

#define EXPANDING(NAME)                \
    case GGML_TYPE_##NAME:             \
        return &EXPANDED_IN_USE<NAME>; \
    case GGML_TYPE_##NAME + EXPANDED:  \
        return &EXPANDED_AT_LOAD<NAME>

namespace loom {

const WeightType* low_weight_type(int id) {
    switch (id) {
        AS_IT_IS(F8_E4M3);
        AS_IT_IS(Q1_0);
        AS_IT_IS(Q2_0);
        AS_IT_IS(Q2_K);
        AS_IT_IS(Q3_K);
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

}  // namespace loom
