#pragma once

#include "shoal/ops/parameter.h"

namespace shoal::ops {

// x [tokens, inputs] times the weight as its spec lays it out, plus the bias unless it is null. If the weight
// is a stack of matrices, `slab` picks one.
at::Tensor linear(const at::Tensor& x, Parameter& weight, Parameter* bias = nullptr, int64_t slab = 0);

}  // namespace shoal::ops
