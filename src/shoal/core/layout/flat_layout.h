#pragma once

#include <span>
#include <vector>

#include "shoal/core/layout/range.h"

namespace shoal::layout {

// The offsets of flattened tensors in one padded buffer, which is cut into shards of equal size. A shard
// boundary may fall anywhere within a tensor. All sizes are in elements.
class FlatLayout {
 public:
  // Tensors and shards start on a cache line, even in a 16-bit dtype.
  static constexpr int64_t kAlignment = 32;

  FlatLayout(std::span<const int64_t> sizes, int shards);

  int64_t size() const { return shard_size_ * shards_; }
  int64_t shard_size() const { return shard_size_; }
  int64_t offset(size_t tensor) const { return tensors_[tensor].begin; }

  // The elements of a tensor that lie in a shard, counted from the tensor's start. There may be none.
  Range range_in_shard(size_t tensor, int shard) const;

 private:
  std::vector<Range> tensors_;
  int shards_;
  int64_t shard_size_;
};

}  // namespace shoal::layout
