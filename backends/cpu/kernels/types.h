// The weight types that have kernels.
#pragma once

#include "activations.h"
#include "formats.h"

namespace loom {

// The panels, far apart, that a lone row meets at once. The CPU's prefetcher follows each of them,
// and so keeps more reads under way.
#ifdef LOOM_AVX2
constexpr int STREAMS = 4;
#else
constexpr int STREAMS = 1;
#endif

// Added to ggml's number for a type, it names the same weights expanded. See formats_grid.h.
constexpr int EXPANDED = 256;

using Multiply = void (*)(const uint8_t* panel, int columns, const Rows&, PanelSums* sums);

struct WeightType {
    int block_columns, block_bytes;
    Form form;
    bool wide;  // Whether more than MOST_DIRECT rows need WideChunks.
    void (*pack_panel)(const uint8_t* rows, int count, int columns, uint8_t* panel);
    void (*extract_row)(const uint8_t* panel, int row, int columns, uint8_t* to);
    Multiply multiply;
    void (*multiply_streams)(const uint8_t*, size_t stride, int columns, const Rows&, PanelSums*);

    size_t row_bytes(int columns) const { return size_t(columns / block_columns) * block_bytes; }
};

// By ggml's number for it. Null if there is no kernel.
const WeightType* weight_type(int id);

}  // namespace loom
