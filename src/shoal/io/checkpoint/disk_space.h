#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "shoal/core/file.h"
#include "shoal/io/hub/safetensors.h"

// Estimates the disk space of saves, so that a run can fail before it trains. Sizes are doubles, because the
// checkpoints of a very long run may add up to more than 64 bits hold.
namespace shoal::checkpoint {

// The bytes on disk of a file of this size, and of these tensors as a safetensors file.
double space_for_file(size_t bytes);
double space_for_tensors(std::span<const hub::StoredTensor> tensors);

double space_taken_by(const fs::path& folder);

// Whether both are on one file system. Also true if `folder` does not exist yet.
bool shares_disk(const fs::path& folder, const fs::path& parent);

// Infinite if the file system does not report it.
double free_space(const fs::path& folder);

// Throws an InputError unless the file system of `folder` has `bytes` free. `what` names the data.
void require_space(const fs::path& folder, double bytes, std::string_view what, std::string_view remedy);

// The checkpoints that a run is going to write.
struct SavePlan {
  double checkpoint_bytes = 0;
  int64_t saves = 0;
  std::optional<int64_t> keep;
  std::vector<double> existing;  // The sizes of the run's own checkpoints so far, oldest first.
  double earlier_runs_bytes = 0;
};

// The disk space that those saves add to what is used now: at its peak, and after the last save.
struct SpaceGrowth {
  double peak = 0;
  double last = 0;
};

SpaceGrowth growth_of(const SavePlan& plan);

}  // namespace shoal::checkpoint
