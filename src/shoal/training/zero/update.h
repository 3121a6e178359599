#pragma once

#include <span>
#include <vector>

#include "shoal/training/optim/optimizer.h"
#include "shoal/training/zero/sharded_model.h"

namespace shoal::zero {

// Under Muon, a rank gathers full matrices of about this many elements at once, and always at least one.
inline constexpr int64_t kWindowElements = 1 << 23;

// The buffers that one shard's update reads and writes.
struct Operands {
  OffloadBuffer* gradient = nullptr;
  std::vector<OffloadBuffer*> before, after;  // The master weight, then each optimizer state.
  OffloadBuffer* weight = nullptr;            // If set, it gets the new master weight in the compute dtype.
};

Operands in_place(const ParamShard& shard);

ChunkedOp update_op(const ParamShard& shard, const Operands& operands, const optim::Rule& rule,
                    float gradient_scale);

// Collective. The normal update, which applies each shard's rule in place. Muon and LAMB need full tensors or
// their norms, so they first compute a direction, then communicate, and then apply it.
void update(const ShardedModel& model, std::span<ParamShard* const> param_shards,
            const optim::Optimizer& optimizer, const optim::Schedule::Values& now, float gradient_scale);

}  // namespace shoal::zero
