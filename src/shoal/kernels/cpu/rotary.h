#pragma once

#include "shoal/kernels/common/array.h"

namespace shoal::kernels {

// Rotates element i of each head with element i + head size / 2. x and out are [tokens, heads x head size];
// cos and sin are [tokens, head size / 2]. `reverse` turns the other way, which is the backward pass.
void rotate(const Matrix& x, const Matrix& cos, const Matrix& sin, bool reverse, const Matrix& out);

}  // namespace shoal::kernels
