#include "shoal/core/layout/flat_layout.h"

#include "shoal/core/parallel.h"

namespace shoal::layout {

FlatLayout::FlatLayout(std::span<const int64_t> sizes, int shards) : shards_(shards) {
  int64_t end = 0;
  for (const int64_t size : sizes) {
    tensors_.push_back({end, end + size});
    end = round_up(end + size, kAlignment);
  }
  shard_size_ = round_up(ceil_div(end, shards), kAlignment);
}

Range FlatLayout::range_in_shard(size_t tensor, int shard) const {
  const Range shared = tensors_[tensor].overlap({shard * shard_size_, (shard + 1) * shard_size_});
  return {shared.begin - offset(tensor), shared.end - offset(tensor)};
}

}  // namespace shoal::layout
