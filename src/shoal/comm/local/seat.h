#pragma once

#include <cstdint>

#include "shoal/base/file.h"

namespace shoal::comm {

// One rank's hold on a group's memory: a descriptor of a nameless file, which carries a lock on the byte with
// the rank's number. The kernel drops the lock however the holder ends, so the others can tell that it has
// gone. The lock belongs to the descriptor and not to a process: it can be sent, and threads can be ranks.
struct Seat {
  Descriptor memory;
  int rank = 0;
  int size = 1;

  bool is_taken(int other_rank) const;
};

// A file of zeros, which vanishes with its last descriptor.
Descriptor create_memory(int64_t bytes);

// A new descriptor of `memory`, with the lock of `rank`.
Descriptor reserve_seat(const Descriptor& memory, int rank);

}  // namespace shoal::comm
