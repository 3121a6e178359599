#pragma once

#include <span>
#include <vector>

#include "shoal/training/optim/optimizer.h"
#include "shoal/training/zero/sharded_model.h"

namespace shoal::zero {

// Under Muon a rank holds about this many elements of whole matrices at once, or one matrix if that is more.
inline constexpr int64_t kWindowElements = 1 << 23;

// The stores of one piece's update.
struct Operands {
  OffloadBuffer* gradient = nullptr;
  std::vector<OffloadBuffer*> before, after;  // The master, and then the rule's state.
  OffloadBuffer* weight = nullptr;            // If any, also gets the new master, in its own dtype.
};

Operands in_place(const ParamShard& shard);

ChunkedOp update_op(const ParamShard& shard, const Operands& operands, const optim::Rule& rule,
                    float gradient_scale);

// The plain update: applies each piece's rule in place, with whatever it needs of other ranks. Collective.
void update(const ShardedModel& model, std::span<ParamShard* const> param_shards,
            const optim::Optimizer& optimizer, const optim::Schedule::Values& now, float gradient_scale);

}  // namespace shoal::zero
