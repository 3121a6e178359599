#pragma once

#include <span>

#include "shoal/backend/kernels/common/kv_layer.h"

namespace shoal::kernels {

// The arguments of attention over the paged KV cache. Matrices are fp32, with contiguous rows.
struct PagedAttention {
  Matrix queries;       // [tokens, heads x head_dim]
  Matrix keys, values;  // [tokens, KV heads x head_dim], or empty if they are not to be stored.
  KvLayer cache;
  std::span<const layout::PagedChunk> chunks;
  int64_t window;  // A query sees this many keys, its own included.
  float scale;
  Matrix key_bias;    // [heads, positions], added to the scaled scores; or empty.
  float softcap = 0;  // This and the next are as in ops::AttentionShape.
  const float* sinks = nullptr;
};

// Stores all keys and values, then attends to the cache. `out` is [tokens, heads x value size].
void attend_paged(const PagedAttention& attention, const Matrix& out);

}  // namespace shoal::kernels
