#pragma once

#include "shoal/core/file.h"

namespace shoal::checkpoint {

// Keeps other writers out of a folder. It locks a hidden file there, since NFS locks a folder on one host
// only, and removes that file when it goes. One that a killed job left locks nothing. A file system that has
// no locks goes without.
class FolderLock {
 public:
  enum class Purpose {
    Run,   // Held for as long as a command runs, so a second one is an InputError.
    Save,  // Held for one save, so a second one waits.
  };

  FolderLock(const fs::path& folder, Purpose purpose);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  fs::path path_;
  Descriptor file_;
};

}  // namespace shoal::checkpoint
