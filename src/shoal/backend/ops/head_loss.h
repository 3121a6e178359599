#pragma once

#include <functional>
#include <optional>

#include "shoal/backend/ops/parameter.h"

namespace shoal::ops {

// Each chunk of the loss reads the whole weight twice and rewrites its gradient; with fewer tokens that
// traffic shows. A GPU's own products need more.
inline constexpr int64_t kChunkTokens = 256;
inline constexpr int64_t kLibraryChunkTokens = 2048;

struct OutputLayer {
  Parameter& weight;  // [tokens of the vocabulary, width]
  Parameter* bias = nullptr;

  // If the weight holds only the vocabulary from `first_id` on, these replace a tensor with its sum and its
  // maximum over the holders of all the parts.
  int64_t first_id = 0;
  std::function<void(const at::Tensor&)> sum_parts, max_of_parts;

  // Unless this is 0, the logits are capped as by soft_cap, which takes a second chunk of logits in memory.
  float softcap = 0;
};

struct HeadLoss {
  at::Tensor sum;              // Of the tokens' cross-entropies, unscaled: one fp64 value.
  at::Tensor hidden_gradient;  // Where backward starts. Undefined without a gradient scale.
};

// The output layer and its cross-entropy, a bounded number of tokens at a time, so that no [tokens,
// vocabulary] tensor exists. The logits are not kept, so the gradients of `gradient_scale` x sum are taken
// here and now: the weight's goes to its sink, and that of `hidden` [tokens, width] is returned.
HeadLoss head_loss(const at::Tensor& hidden, const OutputLayer& layer, const at::Tensor& targets,
                   std::optional<float> gradient_scale);

}  // namespace shoal::ops
