#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "shoal/core/random.h"

namespace shoal::ops {

// How a ragged batch is divided into sequences and heads, and the options of its attention.
struct AttentionShape {
  std::vector<int64_t> offsets;  // Each sequence's first token, then the token count.
  int64_t head_dim = 0;
  float scale = 1;
  std::optional<int64_t> window;  // A query sees at most this many keys, its own included.
  at::Tensor
      key_bias;  // If defined, fp32 [query heads, positions], added to the scaled scores. Plain form only.

  // Dropout on the attention weights. `noise` then holds a random key for each sequence and query head, and a
  // weight's random number is key.with(query position).uniform(key position).
  double dropout = 0;
  std::vector<RandomKey> noise;

  // Unless this is 0, each scaled score s becomes softcap * tanh(s / softcap) before the bias and the mask.
  float softcap = 0;
};

// Differentiable causal attention within each sequence. Tensors are [tokens, heads x head_dim]. Keys and
// values may have fewer heads, each of which serves consecutive query heads.
at::Tensor attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                     const AttentionShape& shape);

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
