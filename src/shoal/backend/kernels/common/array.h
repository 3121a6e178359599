#pragma once

#include <cstddef>
#include <cstdint>

#include "shoal/backend/kernels/common/portable.h"
#include "shoal/core/dtype.h"

namespace shoal::kernels {

// A pointer to floating-point values whose dtype is known at run time. Kernels compute in fp32 whatever the
// dtypes are, and round once, to nearest even, when they store.
struct Array {
  void* data = nullptr;
  DType dtype = DType::Fp32;

  SHOAL_HOST_DEVICE Array operator+(int64_t elements) const {
    return {static_cast<std::byte*>(data) + elements * bytes_of(dtype), dtype};
  }
};

// A strided view that owns no memory. One of the two strides is 1.
struct Matrix {
  Array values;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = columns;
  int64_t column_stride = 1;

  SHOAL_HOST_DEVICE Array at(int64_t row, int64_t column = 0) const {
    return values + (row * row_stride + column * column_stride);
  }

  Matrix transposed() const { return {values, columns, rows, column_stride, row_stride}; }

  Matrix block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), height, width, row_stride, column_stride};
  }
};

}  // namespace shoal::kernels
