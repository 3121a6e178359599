#pragma once

#include <span>
#include <vector>

#include "shoal/training/zero/sharded_model.h"

// Sums over a tensor count each element on the first rank that holds it, so that the ranks' shares add up.
namespace shoal::zero {

// The runs of the piece that count on this rank, from the piece's start.
std::vector<layout::Range> owned_ranges(const ShardedModel& model, const ParamShard& shard);

struct ShardState {
  const ParamShard* shard;
  ModelState state;
};

// This rank's share of each whole tensor's sum of squares, for one wait on the device.
std::vector<double> local_squared_norms(const ShardedModel& model, std::span<const ShardState> tensors);

// The same for values in hand, which are the piece's size. `sum` is an fp64 scalar on their device.
void local_squared_norm(const ShardedModel& model, const ParamShard& shard, const at::Tensor& values,
                        const at::Tensor& sum);

}  // namespace shoal::zero
