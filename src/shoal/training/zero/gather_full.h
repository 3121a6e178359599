#pragma once

#include <span>
#include <vector>

#include "shoal/training/zero/sharded_model.h"

// Moves values between the ranks' pieces and whole stretches on chosen ranks, with one all-to-all each way.
// Every rank passes the same requests.
namespace shoal::zero {

struct GatherRequest {
  const ParamShard* shard;
  ModelState state;
  layout::Range range;  // Of the whole tensor.
  int rank;             // Who works on it.
};

// A flat tensor for each request: undefined unless the request is this rank's.
std::vector<at::Tensor> gather_full(const ShardedModel& model, std::span<const GatherRequest> requests);

// One parameter's values in their whole shape, on every rank. If `only` names a rank, the others get nothing.
at::Tensor gather_full_tensor(const ShardedModel& model, const ParamShard& shard, ModelState state,
                              std::optional<int> only = std::nullopt);

// The reverse of collect: writes such tensors back to the pieces, on every rank that holds them.
void scatter_full(const ShardedModel& model, std::span<const GatherRequest> requests,
                  std::span<const at::Tensor> values);

// What the split's own rank holds of a whole tensor: that very tensor, unless it is cut.
at::Tensor share_of(const layout::Split& split, const at::Tensor& full);

}  // namespace shoal::zero
