#pragma once

#include <span>

#include "shoal/backend/kernels/cpu/gemm.h"
#include "shoal/core/random.h"

namespace shoal::kernels {

// Causal attention within each of several sequences laid end to end.
struct Attention {
  Matrix queries;                    // [tokens, heads x head_dim]
  Matrix keys, values;               // [tokens, key heads x head_dim]; neighbouring heads share one.
  std::span<const int64_t> offsets;  // Each sequence's first token, then the token count.
  int64_t head_dim;
  int64_t window;  // A query sees this many keys, its own included.
  float scale;
  const PairMultiplier* pairs = nullptr;  // With it, a softmax's weights and gradients are rounded to bf16.
  double dropout = 0;                     // As in ops::AttentionShape.
  std::span<const RandomKey> noise;
  float softcap = 0;
};

// `out` is shaped like the queries. `logsumexp`, [heads, tokens], is what backward needs of each softmax.
void attend(const Attention& attention, const Matrix& out, float* logsumexp);

// All shaped like the queries. Those of the keys and values are fp32 and are added to: each query head has
// its own, so that heads run in parallel, and the caller sums those that share a key head.
struct AttentionGradients {
  Matrix out, queries, keys, values;
};

void attend_backward(const Attention& attention, const Matrix& out, const float* logsumexp,
                     const AttentionGradients& gradients);

}  // namespace shoal::kernels
