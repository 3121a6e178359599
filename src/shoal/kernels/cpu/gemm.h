#pragma once

#include "shoal/kernels/common/array.h"

namespace shoal::kernels {

// out = scale * a b, or out += scale * a b. The three may differ in format, and a and b may be transposed;
// out's rows are contiguous. Sums are taken in fp32, in an order that depends on the depth alone, so a row's
// result is the same whatever the other rows and the thread count.
void gemm(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate, float scale = 1);

// The same for an fp32 result that the caller knows to be symmetric: about half is computed, and the rest
// copied.
void gemm_symmetric(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate, float scale = 1);

}  // namespace shoal::kernels
