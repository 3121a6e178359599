#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "shoal/backend/kernels/common/formulas.h"

namespace shoal::optim {

// Flat fp32 tensors of one length.
struct Values {
  at::Tensor master;
  std::vector<at::Tensor> state;
};

// Some consecutive elements of one parameter.
struct Chunk {
  at::Tensor gradient;  // Overwritten by a formula that yields a direction.
  Values before;
  Values after;  // May be `before`. If it is not, `before` stays intact, so the update can be taken back.
  at::Tensor rounded;  // If defined, also receives the new weights, in its own dtype.
};

// Gives the same bits wherever a parameter is cut into chunks.
void apply_formula(const kernels::Formula& formula, float gradient_scale, const Chunk& chunk);

// Adds the squares of a flat fp32 tensor to one fp64 value on the same device, so that nothing waits for it.
// The sum is not finite if any value is not.
void add_squares(const at::Tensor& values, const at::Tensor& sum);

}  // namespace shoal::optim
