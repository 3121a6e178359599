#include "shoal/io/checkpoint/disk_space.h"

#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>

#include "shoal/core/strings.h"

namespace shoal::checkpoint {

double space_for_file(size_t bytes) {
  constexpr double kBlockBytes = 4096;
  return std::ceil(static_cast<double>(bytes) / kBlockBytes) * kBlockBytes;
}

double space_for_tensors(std::span<const hub::StoredTensor> tensors) {
  if (tensors.empty()) return 0;
  constexpr size_t kMetadataBytes = 1024;
  size_t bytes = hub::safetensors_header(tensors, {}).size() + kMetadataBytes;
  for (const hub::StoredTensor& tensor : tensors) bytes += tensor.bytes();
  return space_for_file(bytes);
}

double space_taken_by(const fs::path& folder) {
  double bytes = 0;
  if (fs::is_symlink(folder)) return bytes;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (fs::is_regular_file(entry.symlink_status())) bytes += space_for_file(entry.file_size());
  }
  return bytes;
}

bool shares_disk(const fs::path& folder, const fs::path& parent) {
  struct stat inner{};
  struct stat outer{};
  return ::stat(folder.c_str(), &inner) != 0 || ::stat(parent.c_str(), &outer) != 0 ||
         inner.st_dev == outer.st_dev;
}

double free_space(const fs::path& folder) {
  std::error_code error;
  const fs::space_info space = fs::space(folder, error);
  const bool is_known = !error && space.capacity != 0;
  return is_known ? static_cast<double>(space.available) : std::numeric_limits<double>::infinity();
}

void require_space(const fs::path& folder, double bytes, std::string_view what, std::string_view remedy) {
  const double free = free_space(folder);
  if (bytes <= free) return;
  const auto size = [](double value) { return format_bytes(static_cast<int64_t>(std::min(value, 0x1p62))); };
  reject("there is not enough disk space in ", folder, ": ", what, " would take ", size(bytes), ", and ",
         size(free), " is free; ", remedy);
}

SpaceGrowth growth_of(const SavePlan& plan) {
  if (plan.saves == 0) return {};
  if (!plan.keep || *plan.keep >= plan.saves + std::ssize(plan.existing)) {
    const double last = plan.checkpoint_bytes * static_cast<double>(plan.saves) - plan.earlier_runs_bytes;
    return {std::max(plan.checkpoint_bytes, last), last};
  }
  // An old checkpoint is removed only after a new one is complete. After `keep` saves, the usage repeats.
  SpaceGrowth growth;
  std::deque<double> held(plan.existing.begin(), plan.existing.end());
  for (int64_t save = 0; save < std::min(plan.saves, *plan.keep + 1); ++save) {
    growth.last += held.emplace_back(plan.checkpoint_bytes);
    growth.peak = std::max(growth.peak, growth.last);
    if (save == 0) growth.last -= plan.earlier_runs_bytes;
    for (; std::ssize(held) > *plan.keep; held.pop_front()) growth.last -= held.front();
  }
  return growth;
}

}  // namespace shoal::checkpoint
