// The weight types that have kernels.
#pragma once

#include "activations.h"
#include "formats.h"

namespace loom {

struct WeightType {
    int block_columns, block_bytes;
    Form form;
    bool wide;  // Whether more than MOST_DIRECT rows need WideChunks.
    void (*pack_panel)(const uint8_t* rows, int count, int columns, uint8_t* panel);
    void (*extract_row)(const uint8_t* panel, int row, int columns, uint8_t* to);
    void (*multiply)(const uint8_t* panel, int columns, const Rows&, PanelSums* sums);

    size_t row_bytes(int columns) const { return size_t(columns / block_columns) * block_bytes; }
};

// By ggml's number for it. Null if there is no kernel.
const WeightType* weight_type(int id);

}  // namespace loom
