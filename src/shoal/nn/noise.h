#pragma once

#include <string>

#include "shoal/nn/forward_context.h"

namespace shoal::nn {

// One place in the model that is noisy in training. Its name keeps its noise apart from that of other places.
// In evaluation and generation, or with a rate of 0, it changes nothing.
struct Noise {
  std::string name;
  double rate = 0;

  bool is_active(const ForwardContext& context) const { return rate > 0 && !context.noise.empty(); }

  // One for each sequence.
  std::vector<RandomKey> keys(const ForwardContext& context) const;

  // Dropout on x [tokens, width].
  at::Tensor dropout(const at::Tensor& x, const ForwardContext& context) const;

  // The same, where x is only the columns from `first_column` on.
  at::Tensor dropout(const at::Tensor& x, const ForwardContext& context, int64_t width,
                     int64_t first_column) const;

  // Multiplies each element by a number between 1 - rate and 1 + rate.
  at::Tensor jitter(const at::Tensor& x, const ForwardContext& context) const;

  // LayerDrop: each sequence gets a layer's `input` back in place of its `output`, with the rate's
  // probability.
  at::Tensor layer_drop(const at::Tensor& input, const at::Tensor& output,
                        const ForwardContext& context) const;
};

}  // namespace shoal::nn
