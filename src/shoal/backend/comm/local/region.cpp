#include "shoal/backend/comm/local/region.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <utility>

#include "shoal/core/error.h"
#include "shoal/core/futex.h"

namespace shoal::comm {
namespace {

// About the cost of sleeping and being woken. Longer would take the core from a thread that computes.
constexpr std::chrono::microseconds kSpinTime(20);

// A rank with a core of its own stays awake until here, offering the core to other threads. Once one rank
// sleeps it comes late to the next round, so that the other sleeps too, and so on.
constexpr std::chrono::microseconds kAwakeTime(200);

}  // namespace

// Valid as zeros. The first cache line holds all that a peer needs, unless there is an error to report.
struct Region::Slot {
  std::atomic<uint32_t> round;
  std::atomic<uint32_t> sleepers;
  std::atomic<int> core;  // Where its rank ran when it was last posted.
  Label label;
  alignas(128) std::atomic<uint32_t> finished_round;
  std::atomic<int> num_detached;  // Counted in the first slot only.
  alignas(128) std::array<std::byte, kBufferBytes> buffer;
};

int64_t Region::bytes_for(int ranks) { return 2 * ranks * static_cast<int64_t>(sizeof(Slot)); }

Region::Region(SharedMemoryHandle handle, bool has_own_core)
    : handle_(std::move(handle)), has_own_core_(has_own_core) {
  void* memory =
      ::mmap(nullptr, bytes_for(size()), PROT_READ | PROT_WRITE, MAP_SHARED, file().get(), handle_.start);
  if (memory == MAP_FAILED) fail("cannot map shared memory: ", errno_text());
  slots_ = static_cast<Slot*>(memory);
}

Region::~Region() {
  // Other groups may keep the file, so the last to leave gives the pages back.
  if (++slots_->num_detached == size()) ::madvise(slots_, bytes_for(size()), MADV_REMOVE);
  ::munmap(slots_, bytes_for(size()));
}

Region::Slot& Region::slot(int rank, uint32_t round) const { return slots_[2 * rank + round % 2]; }

// Two ranks swap one pair of buffers instead. Each then writes where it has just read, into cache lines that
// it already has, which halves the traffic between their cores.
std::byte* Region::buffer(int rank, uint32_t round) const {
  return (size() == 2 ? slot(0, round + rank) : slot(rank, round)).buffer.data();
}

std::byte* Region::outbox() const { return buffer(handle_.rank, round_ + 1); }

const Label& Region::label(int rank) const { return slot(rank, round_).label; }

const std::byte* Region::inbox(int rank) const { return buffer(rank, round_); }

void Region::post(const Label& label) {
  Slot& own = slot(handle_.rank, ++round_);
  own.label = label;
  own.core.store(::sched_getcpu(), std::memory_order_relaxed);
  // Sequentially consistent: either a peer sees the round before it sleeps, or this rank sees the sleeper.
  own.round = round_;
  if (own.sleepers > 0) futex_wake(own.round);
}

bool Region::has_posted(int rank) const { return slot(rank, round_).round == round_; }

bool Region::spin_for(int rank) const {
  if (has_posted(rank)) return true;
  // Spinning on the core that the peer needs only delays it.
  const bool may_spin = has_own_core_ && slot(rank, round_).core != ::sched_getcpu();
  const auto start = std::chrono::steady_clock::now();
  while (!has_posted(rank)) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited >= (may_spin ? kAwakeTime : kSpinTime)) return false;
    if (may_spin && waited < kSpinTime) {
      cpu_relax();
    } else {
      ::sched_yield();
    }
  }
  return true;
}

bool Region::sleep_for(int rank, std::chrono::milliseconds longest) const {
  Slot& awaited = slot(rank, round_);
  ++awaited.sleepers;
  if (const uint32_t seen = awaited.round; seen != round_) futex_wait(awaited.round, seen, longest);
  --awaited.sleepers;
  return has_posted(rank);
}

void Region::finish_round() {
  slot(handle_.rank, round_).finished_round.store(round_, std::memory_order_release);
}

bool Region::is_lost(int rank) const {
  return !handle_.is_alive(rank) && slot(rank, round_).finished_round != round_;
}

}  // namespace shoal::comm
