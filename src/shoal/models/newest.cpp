#include "shoal/models/newest.h"

#include <algorithm>

#include "shoal/core/log.h"
#include "shoal/io/checkpoint/checkpoint_manager.h"
#include "shoal/io/checkpoint/manifest.h"
#include "shoal/io/checkpoint/staging.h"
#include "shoal/models/authorship.h"
#include "shoal/models/folder.h"

namespace shoal::models {
namespace {

bool is_behind(const fs::path& folder, const fs::path& checkpoint) {
  const std::vector<fs::path> files = weight_and_config_files(folder);
  if (files.empty() || fs::exists(folder / kUnfinishedNote)) return true;
  // Release 0.1.0 left no note, so only the times can tell.
  return has_unlisted_result(folder) && std::ranges::all_of(files, [&](const fs::path& file) {
           std::error_code missing;
           return fs::last_write_time(file) <
                  fs::last_write_time(checkpoint / checkpoint::kManifestName, missing);
         });
}

}  // namespace

void note_newer_checkpoints(const fs::path& folder) {
  if (weight_and_config_files(folder).empty() || fs::exists(folder / kUnfinishedNote)) return;
  write_file_atomically(
      folder / kUnfinishedNote,
      "A run in this folder has not finished, so the model here is older than the newest one in\n"
      "checkpoints/. Shoal takes that one. Finishing the run with --resume removes this note.\n");
  sync_directory(folder);
}

std::string newest_weights(const std::string& name, comm::Communicator& ranks) {
  const fs::path folder = name;
  std::error_code no_folder;
  const bool is_folder = fs::is_directory(folder, no_folder);
  if (is_folder && ranks.rank() == 0) checkpoint::Staging::complete_files(folder);
  ranks.barrier("finding the newest weights");
  if (!is_folder || !fs::is_directory(folder / checkpoint::kCheckpointsFolder, no_folder)) return name;
  const std::vector<fs::path> saved =
      checkpoint::CheckpointManager(folder / checkpoint::kCheckpointsFolder, ranks).folders_of_latest_run();
  if (saved.empty() || !is_behind(folder, saved.front())) return name;
  log_warning("the run in ", folder, " has not finished, so this takes its newest checkpoint, ",
              saved.front());
  return saved.front();
}

}  // namespace shoal::models
