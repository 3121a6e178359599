#include "shoal/checkpoint/store.h"

#include <algorithm>
#include <cstdlib>

#include "shoal/base/log.h"
#include "shoal/checkpoint/manifest.h"
#include "shoal/checkpoint/staging.h"

namespace shoal::checkpoint {
namespace {

constexpr std::string_view kPrefix = "step-";

}  // namespace

fs::path Store::save(int64_t step, const Json& state, const Writer& write, std::optional<int64_t> keep) {
  Staging staging(root_, world_);
  const std::vector<FileRecord> records = write(staging.path());
  if (world_.rank() == 0) {
    write_manifest(staging.path(), state, records);
    sync_directory(root_.parent_path());  // The root itself may be new.
  }
  staging.publish_as(folder_of(step).filename());
  damaged_.erase(step);
  if (keep && world_.rank() == 0) {
    int64_t kept = 0;
    for (const int64_t other : steps_newest_first()) {
      if (kept == *keep) {
        Staging::discard(folder_of(other));
      } else if (other <= step && !damaged_.contains(other)) {
        ++kept;
      }
    }
  }
  return folder_of(step);
}

std::optional<Store::Found> Store::newest_whole() {
  for (const int64_t step : steps_newest_first()) {
    Inspection inspection = inspect(folder_of(step), world_);
    if (!inspection.damage) return Found{folder_of(step), std::move(inspection.state)};
    log_warning("passing over the checkpoint of step ", step, ": ", *inspection.damage);
    damaged_.insert(step);
  }
  return std::nullopt;
}

std::vector<fs::path> Store::folders() const {
  std::vector<fs::path> all;
  for (const int64_t step : steps_newest_first()) all.push_back(folder_of(step));
  return all;
}

std::vector<int64_t> Store::steps_newest_first() const {
  std::vector<int64_t> steps;
  if (!fs::is_directory(root_)) return steps;
  for (const fs::directory_entry& entry : fs::directory_iterator(root_)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    const int64_t step = std::strtoll(name.c_str() + kPrefix.size(), nullptr, 10);
    if (folder_of(step).filename() == name) steps.push_back(step);  // A user's "step-5-best" is left alone.
  }
  std::sort(steps.rbegin(), steps.rend());
  return steps;
}

fs::path Store::folder_of(int64_t step) const { return root_ / concat(kPrefix, step); }

}  // namespace shoal::checkpoint
