#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "shoal/core/layout/tensor_spec.h"

// ZenFlow selects columns. A column is all the weights that multiply one input feature, in a matrix or in a
// stack of matrices. Columns are numbered as in the unsplit tensor, and ranges are flat, in this rank's
// share.
namespace shoal::zero {

int64_t count_columns(const layout::TensorSpec& spec);

// Each column's sum of absolute values over the given ranges of `values`, in fp64 on their device. `values`
// starts at element `first` of the share.
at::Tensor column_sums(const layout::TensorSpec& spec, const at::Tensor& values, int64_t first,
                       std::span<const layout::Range> runs);

// The ascending indices of the chosen columns' elements, from the start of `range`, as int64 on the host.
at::Tensor indices_of_columns(const layout::TensorSpec& spec, layout::Range range,
                              const std::vector<bool>& chosen);

}  // namespace shoal::zero
