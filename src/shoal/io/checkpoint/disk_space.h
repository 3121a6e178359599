#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "shoal/core/file.h"
#include "shoal/io/hub/safetensors.h"

// Sizes are doubles, since the checkpoints of a very long run may add up to more than an integer holds.
namespace shoal::checkpoint {

// What a small file takes on the disk, and what these tensors take as safetensors.
double space_for_file(size_t bytes);
double space_for_tensors(std::span<const hub::StoredTensor> tensors);

// Of all files under the folder.
double space_taken_by(const fs::path& folder);

// True too if `folder` does not exist yet.
bool shares_disk(const fs::path& folder, const fs::path& parent);

// Infinite if the file system does not tell.
double free_space(const fs::path& folder);

// An InputError, unless the file system of `folder` has room for the `bytes` that `what` takes.
void require_space(const fs::path& folder, double bytes, std::string_view what, std::string_view remedy);

// The checkpoints that a run is going to write.
struct SavePlan {
  double checkpoint_bytes = 0;
  int64_t saves = 0;
  std::optional<int64_t> keep;
  std::vector<double> existing;  // The sizes of the run's own checkpoints so far, oldest first.
  double earlier_runs_bytes = 0;
};

// How much more of the disk they take than now: at most, and once the last is saved.
struct SpaceGrowth {
  double peak = 0;
  double last = 0;
};

SpaceGrowth growth_of(const SavePlan& plan);

}  // namespace shoal::checkpoint
