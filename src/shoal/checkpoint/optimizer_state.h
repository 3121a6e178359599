#pragma once

#include "shoal/base/json.h"
#include "shoal/checkpoint/sharded_writer.h"

namespace shoal::checkpoint {

inline constexpr const char* kOptimizerStem = "optimizer";

inline std::string state_tensor_name(const std::string& parameter, const std::string& state) {
  return parameter + "." + state;
}

// Every trainable parameter's state, under those names.
TensorSet optimizer_tensors(const zero::ShardedModel& model);

// From each trainable parameter's name to the number of its updates.
Json update_counts(const zero::ShardedModel& model);

// Reads this rank's pieces. A parameter that the checkpoint did not train starts afresh, with a warning.
void load_optimizer_state(zero::ShardedModel& model, const fs::path& folder, const Json& counts);

}  // namespace shoal::checkpoint
