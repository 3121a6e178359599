#pragma once

#include "shoal/backend/kernels/common/kernel_set.h"

namespace shoal::kernels {

// One pass that scales the gradient, applies the formula and stores every result.
void update(const Formula& formula, float gradient_scale, const UpdateArrays& arrays);

// Not finite if any value is not.
double sum_of_squares(const float* values, int64_t count);

}  // namespace shoal::kernels
