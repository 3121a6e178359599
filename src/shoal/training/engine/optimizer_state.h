#pragma once

#include "shoal/core/json.h"
#include "shoal/training/engine/sharded_writer.h"
#include "shoal/training/zero/zero_optimizer.h"

namespace shoal::engine {

inline constexpr const char* kOptimizerStem = "optimizer";

inline std::string state_tensor_name(const std::string& parameter, const std::string& state) {
  return parameter + "." + state;
}

// Every trainable parameter's state, under those names.
TensorSet optimizer_tensors(const zero::ShardedModel& model);

// From each trainable parameter's name to the number of its updates.
Json update_counts(const zero::ShardedModel& model);

// Does the work of restore_optimizer in checkpoints.h.
void load_optimizer_state(zero::ShardedModel& model, zero::ZeroOptimizer& zero_optimizer,
                          const fs::path& folder, const Json& state, bool same_rule);

}  // namespace shoal::engine
