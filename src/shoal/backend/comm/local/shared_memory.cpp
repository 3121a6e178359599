#include "shoal/backend/comm/local/shared_memory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "shoal/core/error.h"
#include "shoal/core/parallel.h"

namespace shoal::comm {
namespace {

struct flock lock_on(int64_t byte) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

// dup() would not do, because a duplicate shares its locks with the original.
Descriptor reopen(const Descriptor& memory) {
  return Descriptor(::open(concat("/proc/self/fd/", memory.get()).c_str(), O_RDWR | O_CLOEXEC));
}

}  // namespace

bool SharedMemoryHandle::is_alive(int other_rank) const {
  struct flock lock = lock_on(start + other_rank);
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

int64_t extend_memory(const Descriptor& memory, int64_t bytes) {
  // Other groups may be extending the file too. The lock is released when `own` is closed.
  const Descriptor own = reopen(memory);
  while (!own || ::flock(own.get(), LOCK_EX) != 0) {
    ensure(errno == EINTR, "cannot lock shared memory: ", errno_text());
  }
  const int64_t start = round_up(::lseek(own.get(), 0, SEEK_END), ::sysconf(_SC_PAGESIZE));
  if (::ftruncate(own.get(), start + bytes) != 0) fail("cannot extend shared memory: ", errno_text());
  return start;
}

Descriptor open_with_lock(const Descriptor& memory, int64_t byte) {
  Descriptor handle = reopen(memory);
  const struct flock lock = lock_on(byte);
  if (!handle || ::fcntl(handle.get(), F_OFD_SETLK, &lock) != 0) {
    fail("cannot share memory with another rank: ", errno_text());
  }
  return handle;
}

}  // namespace shoal::comm
