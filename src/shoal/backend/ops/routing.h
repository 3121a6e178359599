#pragma once

#include <ATen/core/Tensor.h>

namespace shoal::ops {

// A router's choice of experts for each token. Both tensors are contiguous [tokens, experts per token].
struct Routing {
  at::Tensor experts;  // int64
  at::Tensor weights;  // fp32
};

}  // namespace shoal::ops
