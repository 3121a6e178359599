#pragma once

#include <optional>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/io/checkpoint/folder_lock.h"

namespace shoal::checkpoint {

// A hidden folder inside `parent`, where the ranks write files that nobody should see until all are whole. It
// goes with its owner. Saves into one parent take turns, and each first settles what a killed one left.
class Staging {
 public:
  // Collective.
  Staging(const fs::path& parent, comm::Communicator& world);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  const fs::path& path() const { return path_; }

  // Collective. The checkpoint becomes parent/name, and only then is an older one of that name removed.
  void publish_as(const std::string& name);

  // Collective. Rank 0's `obsolete` files of the parent go, and the staged ones move in. A model's config is
  // the first to go and the last to come, so that no loader takes a mixture of two models. Once anything has
  // changed, a kill can only delay the rest.
  void publish_files(const std::vector<fs::path>& obsolete);

  // Completes the saves that a killed job left in `parent` with all their files whole, and removes the rest.
  static void recover(const fs::path& parent);

  // For readers: only completes publish_files, and writes nothing unless that was interrupted.
  static void complete_files(const fs::path& parent);

 private:
  template <typename Publish>
  void publish_with(const Publish& publish);

  fs::path path_;
  comm::Communicator& world_;
  std::optional<FolderLock> lock_;  // On rank 0.
  bool clears_ = true;              // Whether this rank removes the folder when it leaves.
};

}  // namespace shoal::checkpoint
