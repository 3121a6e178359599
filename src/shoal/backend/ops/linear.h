#pragma once

#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// x [tokens, inputs] times the weight as its spec lays it out, plus the bias unless it is null.
at::Tensor linear(const at::Tensor& x, Parameter& weight, Parameter* bias = nullptr);

}  // namespace shoal::ops
