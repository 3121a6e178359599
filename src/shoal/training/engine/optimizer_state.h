#pragma once

#include "shoal/training/engine/sharded_writer.h"
#include "shoal/training/engine/train_engine.h"

// The optimizer's part of a checkpoint.
namespace shoal::engine {

inline constexpr const char* kOptimizerStem = "optimizer";

inline std::string state_tensor_name(const std::string& parameter, const std::string& state) {
  return parameter + "." + state;
}

// Lists every trainable parameter's optimizer state under those names, for write_tensors.
TensorSet optimizer_tensors(const zero::ShardedModel& model);

// Maps each trainable parameter's name to the number of its updates, which bias correction needs.
Json update_counts(const zero::ShardedModel& model);

// Restores this rank's shards of the optimizer's state, once the model has the checkpoint's weights. `state`
// is the manifest's. A parameter that the checkpoint did not train starts from zero, with a warning. So do
// all if `rule`, the optimizer's name, differs: another optimizer's state may use the same names differently.
void restore_optimizer(TrainEngine& engine, const fs::path& folder, const Json& state,
                       const std::string& rule);

}  // namespace shoal::engine
