#pragma once

#include <cstdint>

#include "shoal/core/file.h"

namespace shoal::comm {

// One rank's hold on a group's memory: a descriptor of a nameless file, which carries a lock on the group's
// byte with the rank's number. The kernel drops the lock however the holder ends, so the others can tell that
// it has gone. The lock belongs to the descriptor and not to a process: it can be sent, and threads can be
// ranks.
struct SharedMemoryHandle {
  Descriptor memory;
  int rank = 0;
  int size = 1;
  int64_t start = 0;  // Of the group's part of the file. Groups that split from one another share a file.

  bool is_alive(int other_rank) const;
};

// A file of zeros, which vanishes with its last descriptor.
Descriptor create_memory(int64_t bytes);

// Adds zeros to the end of the file, and returns the page boundary at which they start.
int64_t extend_memory(const Descriptor& memory, int64_t bytes);

// A new descriptor of `memory`, with the lock on `byte`.
Descriptor open_with_lock(const Descriptor& memory, int64_t byte);

}  // namespace shoal::comm
