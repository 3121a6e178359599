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

// Waits for all local ranks of the job, and gives each a handle to the same `bytes` of zeroed shared memory.
SharedMemoryHandle rendezvous(const RendezvousOptions& options, int64_t bytes);

}  // namespace shoal::comm
