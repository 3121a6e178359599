#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "shoal/backend/kernels/common/formulas.h"

namespace shoal::optim {

// Master weights and their optimizer state, as flat fp32 tensors of one length.
struct Values {
  at::Tensor master;
  std::vector<at::Tensor> state;
};

// A run of consecutive elements of one parameter, which is updated in one call.
struct Chunk {
  at::Tensor gradient;  // Muon's and Lamb's formulas overwrite it with the update's direction.
  Values before;
  Values after;  // May alias `before`. If it does not, `before` stays intact and the update can be undone.
  at::Tensor rounded;  // If defined, also receives the new weights, in its own dtype.
};

// Applies an elementwise optimizer formula. The result does not depend on where the chunks are cut.
void apply_formula(const kernels::Formula& formula, float gradient_scale, const Chunk& chunk);

// Adds the sum of a flat fp32 tensor's squares to `sum`, one fp64 value on the same device, so the host need
// not synchronize. An infinity or NaN in the values shows in the sum.
void add_squares(const at::Tensor& values, const at::Tensor& sum);

}  // namespace shoal::optim
