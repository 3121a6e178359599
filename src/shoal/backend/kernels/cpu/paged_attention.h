#pragma once

#include <span>

#include "shoal/backend/kernels/common/kv_layer.h"

namespace shoal::kernels {

// Matrices are fp32, with contiguous rows.
struct PagedAttention {
  Matrix queries;       // [tokens, heads x head_dim]
  Matrix keys, values;  // [tokens, key heads x head_dim]; neighbouring heads share one.
  KvLayer cache;
  std::span<const layout::PagedChunk> chunks;
  int64_t window;  // A query sees this many keys, its own included.
  float scale;
  Matrix key_bias;    // [heads, positions], or empty.
  float softcap = 0;  // As in ops::AttentionShape.
};

// Stores all keys and values, then attends to the cache. `out` is shaped like the queries.
void attend_paged(const PagedAttention& attention, const Matrix& out);

}  // namespace shoal::kernels
