#include "shoal/comm/local/seat.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shoal/base/error.h"

namespace shoal::comm {
namespace {

struct flock lock_of(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

bool Seat::is_taken(int other_rank) const {
  struct flock lock = lock_of(other_rank);
  if (::fcntl(memory.get(), F_OFD_GETLK, &lock) != 0) {
    fail("cannot watch rank ", other_rank, ": ", errno_text());
  }
  return lock.l_type != F_UNLCK;
}

Descriptor create_memory(int64_t bytes) {
  Descriptor memory(::memfd_create("shoal-ranks", MFD_CLOEXEC));
  if (!memory || ::ftruncate(memory.get(), bytes) != 0) fail("cannot create shared memory: ", errno_text());
  return memory;
}

Descriptor reserve_seat(const Descriptor& memory, int rank) {
  // Opened anew, since a duplicate would share its locks with the original.
  Descriptor seat(::open(concat("/proc/self/fd/", memory.get()).c_str(), O_RDWR | O_CLOEXEC));
  const struct flock lock = lock_of(rank);
  if (!seat || ::fcntl(seat.get(), F_OFD_SETLK, &lock) != 0) {
    fail("cannot share memory with rank ", rank, ": ", errno_text());
  }
  return seat;
}

}  // namespace shoal::comm
