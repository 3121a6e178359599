#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "shoal/base/random.h"

namespace shoal::ops {

// Zeroes a share of x [tokens, width] and scales up the rest. Each sequence draws from its own key, so its
// mask is the same in any batch and on any rank.
// x may be only the columns from `first_column` on, of rows that are `width` wide.
at::Tensor dropout(const at::Tensor& x, double probability, std::span<const int64_t> offsets,
                   std::span<const RandomKey> keys, int64_t first_column, int64_t width);

}  // namespace shoal::ops
