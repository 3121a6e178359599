#pragma once

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// Each row of x over its root mean square, times `weight`. `out` is shaped like x.
void rms_norm(const Matrix& x, Array weight, float epsilon, const Matrix& out);

// Writes x's gradient, and adds the weight's to `weight_gradient` unless that is null.
void rms_norm_backward(const Matrix& x, Array weight, float epsilon, const Matrix& out_gradient,
                       const Matrix& x_gradient, float* weight_gradient);

}  // namespace shoal::kernels
