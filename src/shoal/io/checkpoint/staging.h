#pragma once

#include <optional>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/io/checkpoint/folder_lock.h"

namespace shoal::checkpoint {

// A hidden folder inside `parent` where the ranks write a save, which becomes visible only when it is
// published. An unpublished one is removed on destruction. Saves into one parent are serialized by a lock,
// and each first recovers from any killed save.
class Staging {
 public:
  // Collective.
  Staging(const fs::path& parent, comm::Communicator& world);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  const fs::path& path() const { return path_; }

  // Collective. Renames the folder to parent/name, and only then removes an older checkpoint of that name.
  void publish_as(const std::string& name);

  // Collective. Removes rank 0's `obsolete` files from the parent, and moves the staged files there. A
  // model's config is removed first and added last, so that no loader sees a mix of two models. If the
  // process is killed after the first change, the next command finishes the job.
  void publish_files(const std::vector<fs::path>& obsolete);

  // Finishes the interrupted saves in `parent` that had written all their files, and removes the others.
  static void recover(const fs::path& parent);

  // Called before reading. Finishes an interrupted publish_files, and otherwise writes nothing.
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
