#pragma once

#include <ATen/core/Tensor.h>

namespace shoal::ops {

struct Rotation {
  at::Tensor cos, sin;  // fp32 [tokens, pairs]
  int64_t head_dim;     // At least 2 x pairs. The rest of each head is not rotated.
};

// RoPE on x [tokens, heads x head size], pairing element i of each head with element i + pairs.
at::Tensor rotate(const at::Tensor& x, const Rotation& rotation);

}  // namespace shoal::ops
