#pragma once

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// Whether Shoal's own kernels multiply pairs of bf16 values. They do on AMD's cores with AVX-512 BF16, where
// that is twice as fast as fp32. Intel's cores gain from AMX instead, through a PairMultiplier.
bool has_paired_kernels();

// The bf16 microkernel of a library such as oneDNN.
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

  // Rounds the operands to bf16, if there is a kernel for that: `pairs` if it is set, or else Shoal's own.
  bool in_bf16 = false;
  const PairMultiplier* pairs = nullptr;
};

// out = scale * a b. The three may differ in dtype, and a and b may be transposed, but out's rows must be
// contiguous. Sums are in fp32, in an order that depends only on the inner dimension, so a row's result does
// not depend on the other rows or on the thread count.
void gemm(const Matrix& a, const Matrix& b, const Matrix& out, const Product& product = {});

}  // namespace shoal::kernels
