#pragma once

#include <string>

#include "shoal/nn/forward_context.h"

namespace shoal::nn {

// One place in the model that applies dropout or other noise in training. The name is part of the random key,
// so different places draw different numbers. With a rate of 0, and outside training, every method is the
// identity.
struct Noise {
  std::string name;
  double rate = 0;

  bool is_active(const ForwardContext& context) const { return rate > 0 && !context.noise.empty(); }

  // The random key of this place for each sequence.
  std::vector<RandomKey> keys(const ForwardContext& context) const;

  // Dropout on x [tokens, width].
  at::Tensor dropout(const at::Tensor& x, const ForwardContext& context) const;

  // The same, where x holds only some columns of a [tokens, width] tensor, starting at `first_column`.
  at::Tensor dropout(const at::Tensor& x, const ForwardContext& context, int64_t width,
                     int64_t first_column) const;

  // Multiplies each element by a number between 1 - rate and 1 + rate.
  at::Tensor jitter(const at::Tensor& x, const ForwardContext& context) const;

  // LayerDrop: with probability `rate`, a sequence gets the layer's `input` in place of its `output`.
  at::Tensor layer_drop(const at::Tensor& input, const at::Tensor& output,
                        const ForwardContext& context) const;
};

}  // namespace shoal::nn
