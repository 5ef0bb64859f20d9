// Turns ggml's grids of values into grids of codes.
#define GGML_COMMON_IMPL_CPP
#include "formats_grid.h"
#include "ggml-common.h"

namespace loom {
namespace {

// A value's code is how many `step`s it is above `least`, to the nearest below.
template <class Entry, size_t COUNT>
void encode(const Entry (&values)[COUNT], uint32_t* codes, int least, int step) {
    for (size_t i = 0; i < COUNT; i++) {
        codes[i] = 0;
        for (size_t c = 0; c < sizeof(Entry); c++) {
            uint32_t code = (int8_t(values[i] >> 8 * c) - least) / step;
            codes[i] |= code << (8 * (c % 4) + 4 * (c / 4));
        }
        if (sizeof(Entry) == 4) codes[COUNT + i] = codes[i] << 4;
    }
}

}  // namespace

Grids::Grids() {
    encode(iq1s_grid, iq1, -1, 1);
    encode(iq2xxs_grid, iq2_xxs, 8, 17);  // 8, 25 and 43.
    encode(iq2xs_grid, iq2_xs, 8, 17);
    encode(iq2s_grid, iq2_s, 8, 17);
    encode(iq3xxs_grid, iq3_xxs, 4, 8);  // 4, 12 ... 52, and 62.
    encode(iq3s_grid, iq3_s, 1, 2);
}

const Grids GRIDS;

}  // namespace loom
