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

// This is about the cost of sleeping and being woken. Spinning for longer would delay threads that compute.
constexpr std::chrono::microseconds kSpinTime(20);

// A rank with its own core then yields until this time, before it sleeps. A sleeping rank arrives late at the
// next round, which makes its peer sleep too, and the delay perpetuates itself.
constexpr std::chrono::microseconds kAwakeTime(200);

}  // namespace

// All zeros is a valid state. Unless there is an error to report, peers read only the first cache line.
struct Region::Slot {
  std::atomic<uint32_t> round;
  std::atomic<uint32_t> sleepers;
  std::atomic<int> core;  // The CPU on which the rank posted.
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
  // Other groups may still use the file, so the last rank to detach frees this region's pages.
  if (++slots_->num_detached == size()) ::madvise(slots_, bytes_for(size()), MADV_REMOVE);
  ::munmap(slots_, bytes_for(size()));
}

Region::Slot& Region::slot(int rank, uint32_t round) const { return slots_[2 * rank + round % 2]; }

// A group of two swaps a single pair of buffers. Each rank then writes to the cache lines that it has just
// read, which halves the traffic between their cores.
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
  // The store is sequentially consistent, so a peer either sees it before sleeping or is seen as a sleeper.
  own.round = round_;
  if (own.sleepers > 0) futex_wake(own.round);
}

bool Region::has_posted(int rank) const { return slot(rank, round_).round == round_; }

bool Region::spin_for(int rank) const {
  if (has_posted(rank)) return true;
  // Spinning on the core that the peer last used would only delay the peer.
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
