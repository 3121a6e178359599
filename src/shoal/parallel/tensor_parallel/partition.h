#pragma once

#include <vector>

#include "shoal/core/layout/split.h"
#include "shoal/parallel/tensor_parallel/region.h"

// Divides features and heads among ranks. There must be at least as many features, or query heads, as ranks.
namespace shoal::tensor_parallel {

// Ranges that tile [0, width) and start on multiples of 16 or 8 where there are enough, which suits the
// matrix kernels.
std::vector<layout::Range> partition_width(int64_t width, int ranks);

// One rank's heads.
struct Heads {
  layout::Range query;
  layout::Range key;
};

// With more ranks than KV heads, a KV head is copied to several ranks, which divide its query heads.
std::vector<Heads> partition_heads(const Geometry& geometry, int ranks);

// The outputs of a fused query, key and value matrix that belong to these heads.
layout::Share fused_share(const Geometry& geometry, const Heads& heads);

}  // namespace shoal::tensor_parallel
