#pragma once

#include <ATen/ops/layer_norm.h>

#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// LayerNorm over each run of x that is as long as the weight: a whole row, or each head of it.
inline at::Tensor layer_norm(const at::Tensor& x, Parameter& weight, Parameter& bias, float epsilon) {
  const int64_t width = weight.spec().elements();
  const at::Tensor runs = x.to(at::kFloat).reshape({-1, width});
  return at::layer_norm(runs, {width}, weight.tracked_fp32(), bias.tracked_fp32(), epsilon)
      .view(x.sizes())
      .to(x.scalar_type());
}

}  // namespace shoal::ops
