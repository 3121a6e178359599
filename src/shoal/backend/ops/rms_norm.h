#pragma once

#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// RMSNorm over each run of x that is as long as the weight: a whole row, or each head of it. A
// `zero_centered` weight scales by 1 + weight, as in Gemma. The operation that takes the result may recompute
// it in backward, so the weight must be unsharded during that operation's backward too.
at::Tensor rms_norm(const at::Tensor& x, Parameter& weight, float epsilon, bool zero_centered = false);

}  // namespace shoal::ops
