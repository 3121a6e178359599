#pragma once

#include "shoal/training/engine/sharded_writer.h"
#include "shoal/training/engine/train_engine.h"

// Saves and restores a TrainEngine in the format of docs/checkpoints.md. All ranks must make the same calls.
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

// Throws if a weight has diverged. `what` names the checkpoint or result that will therefore not be saved.
void require_finite_weights(const TrainEngine& engine, const std::string& what);

// Returns a manifest's `state`: the caller's keys, merged with the engine's counters, loss scale and the
// optimizer's state that is not in tensors.
Json checkpoint_state(TrainEngine& engine, const Json& callers_keys);

// The rest is for the library and Python, whose checkpoints are folders of their own. `shoal train` builds
// its checkpoints, which are also model folders, from the functions above.

struct SaveOptions {
  std::optional<std::string> rule;  // The optimizer's name, if there is one.
  bool with_frozen = true;
  Json callers_keys = Json::object();
  std::function<void(const fs::path&)> add_files;  // Rank 0 calls it with the unfinished folder.
};

// Writes parent/tag atomically. It replaces an earlier checkpoint, but no other folder.
void save(TrainEngine& engine, const fs::path& parent, const std::string& tag, const SaveOptions& options);

struct LoadOptions {
  bool strict = true;  // The engine and the checkpoint must have the same parameters.
  bool optimizer = true;
  std::string rule;
};

// Returns the manifest's `state`. The counters stay as they are until the caller resumes from its `progress`.
Json load(TrainEngine& engine, const fs::path& folder, const LoadOptions& options);

// Loads the partitions in one of DeepSpeed's tag folders. Returns each parameter group's last learning rate.
std::vector<double> load_deepspeed(TrainEngine& engine, const fs::path& folder, const LoadOptions& options);

}  // namespace shoal::engine
