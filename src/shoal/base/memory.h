#pragma once

#include <unistd.h>

#include <cstdint>

namespace shoal {

// A process's anonymous and shared resident memory. Mapped files are left out, since the kernel can drop
// their pages. 0 for a process that has ended.
int64_t resident_bytes(pid_t process = ::getpid());

// The highest resident_bytes() of this process so far, including peaks that fell between two calls. It takes
// over the kernel's high-water mark (VmHWM), so a process should have one.
class PeakMemory {
 public:
  int64_t bytes();

 private:
  int64_t peak_ = 0;
};

}  // namespace shoal
