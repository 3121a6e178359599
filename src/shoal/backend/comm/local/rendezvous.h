#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "shoal/backend/comm/local/seat.h"

namespace shoal::comm {

struct Meeting {
  std::string job;
  int rank = 0;
  int size = 1;
  std::chrono::seconds timeout;
};

// Waits until all ranks of the job have come, and gives each a seat at the same `bytes` of zeroed memory.
Seat meet(const Meeting& meeting, int64_t bytes);

}  // namespace shoal::comm
