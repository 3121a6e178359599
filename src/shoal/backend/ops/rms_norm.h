#pragma once

#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// Normalises each run of x that is as long as the weight: a whole row, or each head of it. In
// backward, the weight must be present for whatever takes the result, which may compute it again.
at::Tensor rms_norm(const at::Tensor& x, Parameter& weight, float epsilon);

}  // namespace shoal::ops
