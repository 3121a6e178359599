#pragma once

#include <optional>

#include "shoal/ops/parameter.h"

namespace shoal::ops {

struct HeadLoss {
  at::Tensor sum;              // Of the tokens' cross-entropies, unscaled: one fp64 value.
  at::Tensor hidden_gradient;  // Where backward starts. Undefined without a gradient scale.
};

// The output layer and its cross-entropy, a bounded number of tokens at a time, so that no [tokens,
// vocabulary] tensor exists. The logits are not kept, so the gradients of `gradient_scale` x sum are taken
// here and now: the weight's goes to its sink, and that of `hidden` [tokens, width] is returned.
HeadLoss head_loss(const at::Tensor& hidden, Parameter& weight, const at::Tensor& targets,
                   std::optional<float> gradient_scale);

}  // namespace shoal::ops
