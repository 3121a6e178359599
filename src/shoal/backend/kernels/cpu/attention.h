#pragma once

#include <span>

#include "shoal/backend/kernels/cpu/gemm.h"
#include "shoal/core/random.h"

namespace shoal::kernels {

// The arguments of causal attention for training, over a ragged batch whose sequences are concatenated.
struct Attention {
  Matrix queries;                    // [tokens, heads x head_dim]
  Matrix keys;                       // [tokens, KV heads x head_dim]
  Matrix values;                     // [tokens, KV heads x value size]
  std::span<const int64_t> offsets;  // Each sequence's first token, then the token count.
  int64_t head_dim;
  int64_t window;  // A query sees this many keys, its own included.
  float scale;
  bool in_bf16 = false;  // These two are passed to each Product.
  const PairMultiplier* pairs = nullptr;
  double dropout = 0;  // This and the rest are as in ops::AttentionShape.
  std::span<const RandomKey> noise;
  float softcap = 0;
  const float* sinks = nullptr;
  Matrix key_bias;  // It may be empty.
  std::span<const int64_t> prefixes;
};

// `out` is [tokens, heads x value size]. `logsumexp` is [heads, tokens], and lets backward recompute the
// softmax. In fp32, `out` has the bits that attend_paged gives with an fp32 cache.
void attend(const Attention& attention, const Matrix& out, float* logsumexp);

// All four matrices have columns for each query head. The gradients of keys and values are fp32 accumulators
// with a separate copy for each query head, so that heads can run in parallel. The caller sums the copies of
// each KV head.
struct AttentionGradients {
  Matrix out, queries, keys, values;
  float* sinks;  // If there are sinks, [heads, tokens]: each token's part of their gradients.
};

void attend_backward(const Attention& attention, const Matrix& out, const float* logsumexp,
                     const AttentionGradients& gradients);

}  // namespace shoal::kernels
