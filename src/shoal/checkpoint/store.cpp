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

fs::path Store::save(int64_t step, const Json& state, const Writer& write,
                     std::optional<int64_t> keep) const {
  Staging staging(root_, world_);
  const std::vector<FileRecord> records = write(staging.path());
  if (world_.rank() == 0) {
    write_manifest(staging.path(), state, records);
    sync_directory(root_.parent_path());  // The root itself may be new.
  }
  staging.publish_as(folder_of(step).filename());
  if (keep && world_.rank() == 0) {
    // Any later ones are damaged, or the run would have resumed from them. They must not push out whole ones.
    int64_t kept = 0;
    for (const int64_t other : steps_newest_first()) {
      if (other <= step && ++kept > *keep) Staging::discard(folder_of(other));
    }
  }
  return folder_of(step);
}

Store::Found Store::newest_whole() const {
  const std::vector<int64_t> steps = steps_newest_first();
  require(
      !steps.empty(), "there is no checkpoint in ", root_,
      " to resume from; to start afresh, replace --resume with --overwrite. --save-every makes checkpoints");
  for (const int64_t step : steps) {
    Inspection inspection = inspect(folder_of(step), world_);
    if (!inspection.damage) return {folder_of(step), std::move(inspection.state)};
    log_warning("passing over the checkpoint of step ", step, ": ", *inspection.damage);
  }
  reject("every checkpoint in ", root_,
         " is damaged; restore one from a copy, or replace --resume with --overwrite");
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
