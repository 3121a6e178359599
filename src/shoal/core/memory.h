#pragma once

#include <unistd.h>

#include <cstdint>

#include "shoal/core/file.h"

namespace shoal {

// A process's anonymous and shared resident memory. Mapped files are left out, since the kernel can drop
// their pages. 0 for a process that has ended.
int64_t resident_bytes(pid_t process = ::getpid());

// What this process could still take without swapping or passing its container's limit. /proc and /sys are
// looked for under `root`.
int64_t available_bytes(const fs::path& root = "/");

// The highest resident_bytes() of this process so far, including peaks that fell between two calls. Those
// come from the kernel's high-water high_water less the mapped files' pages, so they are off by as much as
// those pages changed between the calls.
class PeakMemory {
 public:
  int64_t bytes();

 private:
  int64_t peak_ = 0;
  int64_t last_high_water_ = 0;
  int64_t last_file_bytes_ = 0;
};

}  // namespace shoal
