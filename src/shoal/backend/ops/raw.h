#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/kernels/common/array.h"
#include "shoal/core/error.h"

// Views of tensors in the form that kernels take. The tensor must outlive the view.
namespace shoal::ops {

inline kernels::Array array_of(const at::Tensor& tensor) {
  ensure(tensor.is_contiguous(), "a kernel needs a contiguous tensor");
  return {tensor.data_ptr(), accelerator::dtype_of(tensor)};
}

// The values of an optional fp32 tensor.
inline float* floats_or_null(const at::Tensor& tensor) {
  ensure(!tensor.defined() || tensor.is_contiguous(), "a kernel needs a contiguous tensor");
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

// The tensor must have contiguous rows or contiguous columns.
inline kernels::Matrix matrix_of(const at::Tensor& tensor) {
  const int64_t row_stride = tensor.stride(0);
  const int64_t column_stride = tensor.size(1) == 1 ? 1 : tensor.stride(1);
  ensure(row_stride == 1 || column_stride == 1 || tensor.numel() == 0, "a kernel needs one stride of 1");
  return {{tensor.data_ptr(), accelerator::dtype_of(tensor)},
          tensor.size(0),
          tensor.size(1),
          row_stride,
          column_stride};
}

inline kernels::Matrix matrix_or_empty(const at::Tensor& tensor) {
  return tensor.defined() ? matrix_of(tensor) : kernels::Matrix();
}

// The matrix itself if its rows are contiguous, or else a copy.
inline at::Tensor with_contiguous_rows(const at::Tensor& matrix) {
  return matrix.stride(1) == 1 ? matrix : matrix.contiguous();
}

}  // namespace shoal::ops
