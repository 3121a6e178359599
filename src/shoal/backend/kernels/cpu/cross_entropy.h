#pragma once

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// Writes each row's loss, and replaces the fp32 logits with the gradient of scale x that loss.
void cross_entropy(const Matrix& logits, const int64_t* targets, float scale, float* losses);

}  // namespace shoal::kernels
