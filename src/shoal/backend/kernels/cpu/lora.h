// LoRA's update for generation, where each token of a batch may have another adapter.
#pragma once

#include <span>
#include <vector>

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// An fp32 matrix [outputs, inputs] in the panels of a PackedMatrix, except that the last panel is not padded.
// A rank is usually far below a panel's width, and reading the padding would take most of the time. Products
// load whole vectors, so panel_width() more values must be readable after the last one.
struct LoraFactor {
  const float* values;
  int64_t outputs, inputs;
};

// One adapter's updates to linear layers with a common input, whose outputs lie side by side.
struct Lora {
  struct Layer {
    int64_t first_output;
    int64_t first_rank;  // Among the outputs of `down`.
    LoraFactor up;
    const float* gains;  // These two have a value for each output, or are null.
    const float* bias;
  };

  LoraFactor down;            // The first factors of all the layers, stacked.
  std::vector<Layer> layers;  // Only those that the adapter changes.
};

struct AdaptedRow {
  const Lora* lora;
  int64_t row;
};

// Replaces each of those rows of `out` with gains * (out + x downᵀ upᵀ) + bias. Both matrices are fp32 with
// contiguous rows. The products have the bits of gemm's and linear's, whatever the other rows are.
void add_lora(const Matrix& x, std::vector<AdaptedRow> rows, const Matrix& out);

}  // namespace shoal::kernels
