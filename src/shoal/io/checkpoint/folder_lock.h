#pragma once

#include "shoal/core/file.h"

namespace shoal::checkpoint {

// Keeps other writers out of a folder. It locks a hidden file, because NFS locks a directory on one host
// only, and removes the file on destruction. A file left by a killed job is harmless, since the lock ended
// with the process. On a file system without locks it does nothing.
class FolderLock {
 public:
  enum class Purpose {
    Run,   // Held while a command runs. A second holder gets an InputError.
    Save,  // Held during one save. A second holder waits.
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
