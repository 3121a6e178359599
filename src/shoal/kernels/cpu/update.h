#pragma once

#include <array>

#include "shoal/kernels/common/array.h"
#include "shoal/kernels/common/formulas.h"

namespace shoal::kernels {

struct UpdateValues {
  float* master;
  std::array<float*, kMaxStates> state;
};

// Some consecutive elements of one parameter. `after` may be `before`; if it is not, `before` stays intact.
struct UpdateArrays {
  int64_t count;
  float* gradient;  // Overwritten by a formula that yields a direction.
  UpdateValues before, after;
  Array rounded;  // Also receives the new weights, unless null.
};

// One pass that scales the gradient, applies the formula and stores every result.
void update(const Formula& formula, float gradient_scale, const UpdateArrays& arrays);

// Not finite if any value is not.
double sum_of_squares(const float* values, int64_t count);

}  // namespace shoal::kernels
