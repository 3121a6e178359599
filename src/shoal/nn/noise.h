#pragma once

#include <string>

#include "shoal/nn/sequences.h"

namespace shoal::nn {

// One place in the model that is noisy in training. Its name keeps its noise apart from that of other places.
// In evaluation and generation, or with a rate of 0, it changes nothing.
struct Noise {
  std::string name;
  double rate = 0;

  bool is_active(const Sequences& sequences) const { return rate > 0 && !sequences.noise.empty(); }

  // One for each sequence.
  std::vector<RandomKey> keys(const Sequences& sequences) const;

  // Dropout on x [tokens, width].
  at::Tensor dropout(const at::Tensor& x, const Sequences& sequences) const;

  // The same, where x is only the columns from `first_column` on.
  at::Tensor dropout(const at::Tensor& x, const Sequences& sequences, int64_t width,
                     int64_t first_column) const;

  // Multiplies each element by a number between 1 - rate and 1 + rate.
  at::Tensor jitter(const at::Tensor& x, const Sequences& sequences) const;

  // LayerDrop: each sequence gets a layer's `input` back in place of its `output`, with the rate's
  // probability.
  at::Tensor layer_drop(const at::Tensor& input, const at::Tensor& output, const Sequences& sequences) const;
};

}  // namespace shoal::nn
