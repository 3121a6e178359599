#pragma once

#include "shoal/backend/ops/attention.h"

namespace shoal::ops {

// The CPU kernel behind attention(), without autograd, so that Python can wrap it too. Every tensor must be
// contiguous.
struct CpuAttention {
  at::Tensor queries, keys, values;
  AttentionShape shape;

  struct Result {
    at::Tensor out;
    at::Tensor logsumexp;  // [heads, tokens], saved for backward.
  };

  Result forward() const;

  // The gradients of the queries, keys and values.
  std::vector<at::Tensor> backward(const Result& result, const at::Tensor& gradient) const;
};

}  // namespace shoal::ops
