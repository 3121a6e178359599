#pragma once

#include <span>
#include <vector>

#include "shoal/training/zero/sharded_model.h"

// Moves values between the ranks' shards and full tensors on chosen ranks, like DTensor's full_tensor() and
// its inverse. Each call is one all-to-all, to which every rank passes the same requests.
namespace shoal::zero {

struct GatherRequest {
  const ParamShard* shard;
  ModelState state;
  layout::Range range;  // A flat range of the full tensor, before any split or sharding.
  int rank;             // The rank that gets, or supplies, that range.
};

// Returns a flat tensor for each request. Those of other ranks' requests are undefined.
std::vector<at::Tensor> gather_full(const ShardedModel& model, std::span<const GatherRequest> requests);

// Gathers one parameter in its full shape, on every rank or on the rank `only`.
at::Tensor gather_full_tensor(const ShardedModel& model, const ParamShard& shard, ModelState state,
                              std::optional<int> only = std::nullopt);

// The inverse of gather_full. It writes `values` to the shards of every replica.
void scatter_full(const ShardedModel& model, std::span<const GatherRequest> requests,
                  std::span<const at::Tensor> values);

// The share of a full tensor that belongs to `split.rank`. It is `full` itself if nothing is split.
at::Tensor share_of(const layout::Split& split, const at::Tensor& full);

}  // namespace shoal::zero
