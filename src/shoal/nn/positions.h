#pragma once

#include <map>
#include <vector>

#include "shoal/nn/rope.h"

namespace shoal::nn {

// The positions of a batch's tokens, and the tables that position encodings derive from them. A table is
// computed when a layer first asks for it, and is then shared by all layers with the same settings.
class Positions {
 public:
  Positions() = default;
  explicit Positions(std::vector<SequenceSpan> spans) : spans_(std::move(spans)) {}

  // [tokens]: each token's position in its sequence, plus `offset`.
  at::Tensor ids(int64_t offset) const;

  const ops::Rotation& rotation(const Rope& rope) const;

  // ALiBi's bias on the attention scores: fp32 [num_heads, key positions].
  const at::Tensor& alibi(int64_t num_heads, int64_t head_dim) const;

 private:
  std::vector<SequenceSpan> spans_;
  mutable std::map<const Rope*, ops::Rotation> rotations_;
  mutable std::map<std::pair<int64_t, int64_t>, at::Tensor> biases_;
};

}  // namespace shoal::nn
