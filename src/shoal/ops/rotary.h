#pragma once

#include <ATen/core/Tensor.h>

namespace shoal::ops {

// Each token's angles: fp32, [tokens, head size / 2].
struct Rotation {
  at::Tensor cos, sin;
};

// RoPE on x [tokens, heads x head size], pairing element i of each head with element i + head size / 2.
at::Tensor rotate(const at::Tensor& x, const Rotation& rotation);

}  // namespace shoal::ops
