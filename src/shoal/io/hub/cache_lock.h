#pragma once

#include <string>
#include <thread>

#include "shoal/core/file.h"

namespace shoal::hub {

// A lock between the processes that share a Hugging Face cache. Like huggingface_hub, it uses flock, or a
// marker file on mounts without flock. It only avoids duplicate downloads, and may fail to exclude anyone:
// some mounts grant every flock, and the lock file may belong to another user.
class CacheLock {
 public:
  // `purpose` completes "waiting for another process to".
  CacheLock(const fs::path& path, const std::string& purpose);
  CacheLock(const CacheLock&) = delete;
  CacheLock& operator=(const CacheLock&) = delete;
  ~CacheLock();

 private:
  bool try_marker(const fs::path& marker);

  Descriptor file_;
  fs::path marker_;         // Empty unless this process owns a marker file.
  std::jthread heartbeat_;  // Touches the marker to show that its owner is alive.
};

}  // namespace shoal::hub
