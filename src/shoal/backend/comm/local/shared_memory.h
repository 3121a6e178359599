#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "shoal/core/file.h"

namespace shoal::comm {

// One rank's descriptor of a memfd. It holds a lock on the byte at start + rank, which the kernel releases
// however the rank ends, so that the others can tell. The lock belongs to the descriptor and not to a
// process, so it can be sent over a socket, and ranks can be threads.
struct SharedMemoryHandle {
  Descriptor memory;
  int rank = 0;
  int size = 1;
  int64_t start = 0;  // The group's offset in the file, which its subgroups share.

  bool is_alive(int other_rank) const;
};

// Creates a zero-filled memfd, which disappears when its last descriptor is closed.
Descriptor create_memory(int64_t bytes);

// Adds zeros to the end of the file, and returns the page boundary at which they start.
int64_t extend_memory(const Descriptor& memory, int64_t bytes);

// Opens a new descriptor of `memory` that holds the lock on `byte`.
Descriptor open_with_lock(const Descriptor& memory, int64_t byte);

struct RendezvousOptions {
  std::string job;
  int rank = 0;
  int size = 1;
  std::chrono::seconds timeout;
};

// Waits for all local ranks of the job, and gives each a handle to the same `bytes` of zeroed shared memory.
SharedMemoryHandle rendezvous(const RendezvousOptions& options, int64_t bytes);

}  // namespace shoal::comm
