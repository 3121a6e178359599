#pragma once

#include <string>
#include <thread>

#include "shoal/core/file.h"

namespace shoal::hub {

// Makes the processes that share a cache take turns, as huggingface_hub does: with flock, or with a marker
// file where the mount has no flock. Some mounts grant every flock, and a lock file may be somebody else's,
// so it only saves work. What is written under it must be safe without it.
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
  fs::path marker_;         // Empty unless this holds one.
  std::jthread heartbeat_;  // Touches the marker, so that others can tell it from a dead process's.
};

}  // namespace shoal::hub
