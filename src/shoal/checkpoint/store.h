#pragma once

#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "shoal/base/json.h"
#include "shoal/checkpoint/checksum.h"
#include "shoal/comm/communicator.h"

namespace shoal::checkpoint {

// A folder of checkpoints named step-N, on a file system that all ranks share. Its methods are collective.
class Store {
 public:
  struct Found {
    fs::path folder;
    Json state;
  };

  // Writes a checkpoint's files into the given folder, and returns the records that it already has of them.
  using Writer = std::function<std::vector<FileRecord>(const fs::path&)>;

  Store(fs::path root, comm::Communicator& world) : root_(std::move(root)), world_(world) {}

  // The checkpoint appears only when whole and on the disk. After that, those older than the last `keep`
  // whole ones go.
  fs::path save(int64_t step, const Json& state, const Writer& write, std::optional<int64_t> keep);

  // Warns of each newer one that it passes over.
  std::optional<Found> newest_whole();

  // Whole or not. This one is not collective.
  std::vector<fs::path> folders() const;

 private:
  std::vector<int64_t> steps_newest_first() const;
  fs::path folder_of(int64_t step) const;

  fs::path root_;
  comm::Communicator& world_;
  std::set<int64_t> damaged_;
};

}  // namespace shoal::checkpoint
