#pragma once

#include <ATen/core/Tensor.h>

namespace shoal::ops {

struct Rotation {
  at::Tensor cos, sin;  // Each token's angles: fp32, [tokens, pairs].
  int64_t head_dim;     // At least twice the pairs. The rest of each head is left as it is.
};

// RoPE on x [tokens, heads x head size], pairing element i of each head with element i + pairs.
at::Tensor rotate(const at::Tensor& x, const Rotation& rotation);

}  // namespace shoal::ops
