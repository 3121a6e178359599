#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "shoal/backend/comm/local/shared_memory.h"

namespace shoal::comm {

struct RendezvousOptions {
  std::string job;
  int rank = 0;
  int size = 1;
  std::chrono::seconds timeout;
};

// Waits until all ranks of the job have come, and gives each a handle at the same `bytes` of zeroed memory.
SharedMemoryHandle rendezvous(const RendezvousOptions& options, int64_t bytes);

}  // namespace shoal::comm
