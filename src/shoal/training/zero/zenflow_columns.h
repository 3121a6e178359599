#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "shoal/core/layout/tensor_spec.h"

// A column is all the weights that one input feature feeds, in a matrix or throughout a stack of them.
// Columns are numbered as in the whole tensor, and ranges are of this rank's flat share.
namespace shoal::zero {

int64_t count_columns(const layout::TensorSpec& spec);

// Each column's sum of absolute values over those runs of `values`, which start at the share's element
// `first`. The result is fp64, on their device.
at::Tensor column_sums(const layout::TensorSpec& spec, const at::Tensor& values, int64_t first,
                       std::span<const layout::Range> runs);

// Where the chosen columns' elements are, counted from the start of `range`: ascending int64s on the host.
at::Tensor indices_of_columns(const layout::TensorSpec& spec, layout::Range range,
                              const std::vector<bool>& chosen);

}  // namespace shoal::zero
