#pragma once

#include <span>
#include <vector>

#include "shoal/training/zero/sharded_model.h"

// Squared norms of sharded tensors. An element that several ranks hold is counted only by the first of them,
// so summing the local results over the world gives the full tensor's.
namespace shoal::zero {

// The ranges that this rank counts, as offsets from the start of the shard.
std::vector<layout::Range> owned_ranges(const ShardedModel& model, const ParamShard& shard);

struct ShardState {
  const ParamShard* shard;
  ModelState state;
};

// This rank's contribution to each squared norm. It synchronizes with the device only once.
std::vector<double> local_squared_norms(const ShardedModel& model, std::span<const ShardState> tensors);

// The same for `values`, which have the shard's size. The result goes to `sum`, an fp64 scalar on their
// device, without synchronizing.
void local_squared_norm(const ShardedModel& model, const ParamShard& shard, const at::Tensor& values,
                        const at::Tensor& sum);

}  // namespace shoal::zero
