#pragma once

#include <functional>

#include "shoal/core/json.h"
#include "shoal/training/engine/engine.h"

// An engine's checkpoints, in the format of docs/checkpoints.md. All of this is collective.
namespace shoal::engine {

// Writes parent/tag, which appears only when whole and replaces only a checkpoint. `state` goes into the
// manifest, along with the engine's own. Rank 0 calls `add_files` with the folder that is being written.
void save(TrainEngine& engine, const fs::path& parent, const std::string& tag, Json state, bool with_frozen,
          const std::function<void(const fs::path&)>& add_files);

struct LoadOptions {
  bool strict = true;  // The engine and the checkpoint must have the same parameters.
  bool optimizer = true;
  std::string rule;  // The optimizer's name. Another's state is not taken.
};

// Returns the manifest's state.
Json load(TrainEngine& engine, const fs::path& folder, const LoadOptions& options);

// From the partitions in one of DeepSpeed's tag folders. Returns each group's last rate.
std::vector<double> load_deepspeed(TrainEngine& engine, const fs::path& folder, const LoadOptions& options);

}  // namespace shoal::engine
