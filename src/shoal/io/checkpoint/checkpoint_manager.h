#pragma once

#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/json.h"
#include "shoal/io/checkpoint/checksum.h"

namespace shoal::checkpoint {

// Where a run keeps its CheckpointManager, within its output folder.
inline constexpr const char* kStoreFolder = "checkpoints";

// A folder of checkpoints named step-N, on a file system that all ranks share. Each manifest holds the number
// of its run, and only the latest run counts, so a new run can leave the old checkpoints until it has one
// itself.
class CheckpointManager {
 public:
  struct Found {
    fs::path folder;
    Json state;
  };

  // Writes a checkpoint's files into the given folder, and returns the records that it already has of them.
  using Writer = std::function<std::vector<FileRecord>(const fs::path&)>;

  CheckpointManager(fs::path root, comm::Communicator& world) : root_(std::move(root)), world_(world) {}

  // Collective. The checkpoint appears only when whole and on the disk. After that, those of earlier runs go,
  // and those older than the last `keep` whole ones.
  fs::path save(int64_t step, const Json& state, const Writer& write, std::optional<int64_t> keep);

  // Collective. Warns of each newer one that it passes over.
  std::optional<Found> newest_whole();

  // Newest first, whole or not: those of all runs, and those that may be the latest run's.
  std::vector<fs::path> folders() const;
  std::vector<fs::path> folders_of_latest_run() const;

  int64_t latest_run() const;

  // The rest is for rank 0, and only while it holds the run's lock.

  // Settles what a killed run left. Later saves belong to the latest run, or to a new one.
  void open(bool new_run);

  void discard_earlier_runs();

 private:
  std::vector<int64_t> steps_newest_first() const;
  fs::path folder_of(int64_t step) const;

  fs::path root_;
  comm::Communicator& world_;
  int64_t run_ = 0;
  bool may_hold_earlier_runs_ = true;
  std::set<fs::path> damaged_;
};

}  // namespace shoal::checkpoint
