#pragma once

#include <hwy/aligned_allocator.h>

#include <cstdint>
#include <new>

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// An aligned scratch buffer that only grows. Kernels keep it thread_local to avoid page faults on every call.
class Scratch {
 public:
  // The contents are undefined, and earlier pointers may dangle.
  float* floats(int64_t count) {
    if (count > capacity_) {
      values_ = hwy::AllocateAligned<float>(count);
      capacity_ = values_ ? count : 0;
      if (!values_) throw std::bad_alloc();
    }
    return values_.get();
  }

  Matrix matrix(int64_t rows, int64_t columns) { return {{floats(rows * columns)}, rows, columns}; }

 private:
  hwy::AlignedFreeUniquePtr<float[]> values_;
  int64_t capacity_ = 0;
};

inline float* row_of(const Matrix& fp32, int64_t row) { return static_cast<float*>(fp32.at(row).data); }

}  // namespace shoal::kernels
