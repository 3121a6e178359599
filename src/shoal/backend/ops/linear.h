#pragma once

#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// Training's product of x [tokens, inputs] with a dense weight, which may be stored transposed, plus the bias
// unless it is null. Backward adds to the parameters' gradient buffers directly.
at::Tensor linear(const at::Tensor& x, Parameter& weight, Parameter* bias = nullptr);

}  // namespace shoal::ops
