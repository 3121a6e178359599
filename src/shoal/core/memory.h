#pragma once

#include <unistd.h>

#include <cstdint>

#include "shoal/core/file.h"

namespace shoal {

// Returns a process's anonymous and shared resident memory, or 0 if it has ended. Mapped files are left out,
// because the kernel can drop their pages.
int64_t resident_bytes(pid_t process = ::getpid());

// Returns how much more this process can allocate without swapping or exceeding its cgroup's limit.
int64_t available_bytes(const fs::path& root = "/");

// Tracks the highest resident_bytes() of this process. A peak between two calls is estimated as the kernel's
// high-water mark minus the pages of mapped files, so it is off by as much as those changed meanwhile.
class PeakMemory {
 public:
  int64_t bytes();

 private:
  int64_t peak_ = 0;
  int64_t last_high_water_ = 0;
  int64_t last_file_bytes_ = 0;
};

}  // namespace shoal
