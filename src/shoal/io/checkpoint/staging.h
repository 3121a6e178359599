#pragma once

#include <optional>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/file.h"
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

// Replaces and removes checkpoints so that a kill at any moment neither loses one nor exposes a partial one.
// Only files that a manifest lists are removed, so the user's own files are kept. One rank calls these.

// Renames `staged` to `target`, in the same parent, and removes the checkpoint that had that name.
void replace_checkpoint(const fs::path& target, const fs::path& staged);

// Removes a checkpoint, unless it is a symlink or has no valid manifest.
void discard_checkpoint(const fs::path& folder);

// Finishes or undoes the interrupted replacements and removals in `parent`. The caller holds its save lock.
void recover_checkpoints(const fs::path& parent);

// Called before reading. If a kill left this checkpoint under its temporary name, renames it back.
void restore_if_hidden(const fs::path& folder);

// An unused name such as "PATH.kept", for a user's file that is in the way of a save.
fs::path free_name_beside(const fs::path& path);

}  // namespace shoal::checkpoint
