#pragma once

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// The bf16 microkernel of a library such as oneDNN, for CPUs with AVX-512 BF16 or AMX.
class PairMultiplier {
 public:
  static constexpr int64_t kRows = 32, kColumns = 64, kPairsAtOnce = 16;

  virtual ~PairMultiplier() = default;

  // Computes fp32 out[kRows, kColumns] = a[kRows, pairs] b[pairs, kColumns]. Each 32-bit word of a and b
  // holds two bf16 values that are consecutive in the inner dimension. `pairs` is a multiple of kPairsAtOnce.
  virtual void multiply(const void* a, int64_t a_stride, const void* b, int64_t pairs, float* out) const = 0;

  // Releases the calling thread's AMX tiles, which it must do before other code uses them.
  virtual void release() const = 0;
};

struct Product {
  bool accumulate = false;  // Adds to the result instead of replacing it.
  float scale = 1;
  bool symmetric = false;  // The caller promises a symmetric fp32 result, so only half is computed.
  const PairMultiplier* pairs = nullptr;  // If set, it multiplies, and operands are rounded to bf16.
};

// out = scale * a b. The three may differ in dtype, and a and b may be transposed, but out's rows must be
// contiguous. Sums are in fp32, in an order that depends only on the inner dimension, so a row's result does
// not depend on the other rows or on the thread count.
void gemm(const Matrix& a, const Matrix& b, const Matrix& out, const Product& product = {});

}  // namespace shoal::kernels
