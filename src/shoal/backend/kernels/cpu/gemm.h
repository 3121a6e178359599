#pragma once

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// A library's product of bf16 blocks, for CPUs that multiply two such values to a lane, or whole tiles.
class PairMultiplier {
 public:
  static constexpr int64_t kRows = 32, kColumns = 64, kPairsAtOnce = 16;

  virtual ~PairMultiplier() = default;

  // fp32 out[kRows, kColumns] = a[kRows, pairs] b[pairs, kColumns]. Each 32-bit word of a and b has two steps
  // of the depth, and `pairs` is a multiple of kPairsAtOnce.
  virtual void multiply(const void* a, int64_t a_stride, const void* b, int64_t pairs, float* out) const = 0;

  // A thread calls this after its products, before other code may use the same hardware.
  virtual void release() const = 0;
};

struct Product {
  bool accumulate = false;  // Adds to the result instead of replacing it.
  float scale = 1;
  bool symmetric = false;  // A promise about an fp32 result: half is computed, the rest copied.
  const PairMultiplier* pairs = nullptr;  // Allows rounding both operands to bf16, for this to multiply.
};

// out = scale * a b. The three may differ in format, and a and b may be transposed; out's rows are
// contiguous. Sums are taken in fp32, in an order that depends on the depth alone, so a row's result is the
// same whatever the other rows and the thread count.
void gemm(const Matrix& a, const Matrix& b, const Matrix& out, const Product& product = {});

}  // namespace shoal::kernels
