// Changes the type of weights that are on their way into a file. The bytes are those that ggml's
// own scalar code gives, so a file does not depend on the CPU that wrote it.
//
//   Q8_0   | scale: F16 | 32 signed bytes |   the scale takes the largest magnitude to 127
#include "node.h"

namespace loom {
namespace {

constexpr int VALUES = 32;
constexpr uint32_t SIGN = 1u << 31;

void to_q8_0(const float* from, uint8_t* to) {
    Words peaks = {};
    for (int i = 0; i < VALUES; i += LANES) peaks = larger(peaks, load<Words>(from + i) & ~SIGN);
    float scale = max_of(as<Floats>(peaks)) / 127;
    float inverse = scale > 1e-38f ? 1 / scale : 0;
    store(to, float_to_half(scale));
    for (int i = 0; i < VALUES; i += LANES) {
        // Halves go away from zero. With the float just below a half, nothing less does.
        Floats scaled = load<Floats>(from + i) * inverse;
        Words nudge = (as<Words>(scaled) & SIGN) | as<Words>(splat(0.49999997f));
        Ints rounded = __builtin_convertvector(scaled + as<Floats>(nudge), Ints);
        store_low_bytes(to + sizeof(Half) + i, as<Words>(rounded));
    }
}

}  // namespace

// `count` is a multiple of 32. The result says whether there is a kernel for these two types.
EXPORT int loom_recode(int from_type, const void* from, int to_type, void* to, int64_t count) {
    if (from_type == GGML_TYPE_F16 && to_type == GGML_TYPE_F32) {
        for (int64_t i = 0; i < count; i += LANES) {
            store(static_cast<float*>(to) + i, load_halves(static_cast<const Half*>(from) + i));
        }
        return true;
    }
    const float* values = static_cast<const float*>(from);
    if (from_type == GGML_TYPE_F32 && to_type == GGML_TYPE_F16) {
        for (int64_t i = 0; i < count; i += LANES) {
            store_halves(static_cast<Half*>(to) + i, load<Floats>(values + i));
        }
        return true;
    }
    if (from_type == GGML_TYPE_F32 && to_type == GGML_TYPE_Q8_0) {
        for (int64_t b = 0; b < count / VALUES; b++) {
            to_q8_0(values + b * VALUES, static_cast<uint8_t*>(to) + b * (sizeof(Half) + VALUES));
        }
        return true;
    }
    return false;
}

}  // namespace loom
