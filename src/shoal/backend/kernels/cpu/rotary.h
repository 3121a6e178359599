#pragma once

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// Rotates element i of each head with element i + pairs, and copies the rest. x and out are [tokens, heads x
// head_dim]; cos and sin are [tokens, pairs]. `reverse` turns the other way, which is the backward pass.
void rotate(const Matrix& x, const Matrix& cos, const Matrix& sin, int64_t head_dim, bool reverse,
            const Matrix& out);

}  // namespace shoal::kernels
