#include "shoal/comm/local/region.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <climits>
#include <functional>
#include <utility>
#include <vector>

#include "shoal/base/cores.h"
#include "shoal/base/error.h"
#include "shoal/base/strings.h"

namespace shoal::comm {
namespace {

// About the cost of sleeping and being woken. Longer would take the core from a thread that computes.
constexpr std::chrono::microseconds kSpinTime(20);

// How often a sleeping rank checks that the others are alive.
constexpr timespec kWatchInterval = {.tv_nsec = 50'000'000};

void pause_core() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// std::atomic::wait has no time limit and does not work between processes.
void sleep_while_equal(std::atomic<uint32_t>& word, uint32_t value) {
  ::syscall(SYS_futex, &word, FUTEX_WAIT, value, &kWatchInterval, nullptr, 0);
}

void wake_sleepers(std::atomic<uint32_t>& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

std::vector<int> lost_ranks(const Seat& seat) {
  std::vector<int> lost;
  for (int rank = 0; rank < seat.size; ++rank) {
    if (rank != seat.rank && !seat.is_taken(rank)) lost.push_back(rank);
  }
  return lost;
}

}  // namespace

// Valid as zeros. The first cache line holds all that a peer needs, unless there is an error to report.
struct Region::Slot {
  std::atomic<uint32_t> round;
  std::atomic<uint32_t> sleepers;
  std::atomic<int> core;  // Where its rank ran when it was last posted.
  Signature signature;
  size_t what_hash;
  alignas(128) std::array<char, 256> what;
  alignas(128) std::array<std::byte, kBufferBytes> buffer;

  Call call() const { return {signature, what.data()}; }
};

int64_t Region::bytes_for(int ranks) { return 2 * ranks * static_cast<int64_t>(sizeof(Slot)); }

Region::Region(Seat seat) : seat_(std::move(seat)), has_own_core_(seat_.size <= cores_of_all_ranks()) {
  void* memory =
      ::mmap(nullptr, bytes_for(size()), PROT_READ | PROT_WRITE, MAP_SHARED, seat_.memory.get(), seat_.start);
  if (memory == MAP_FAILED) fail("cannot map shared memory: ", errno_text());
  slots_ = static_cast<Slot*>(memory);
}

Region::~Region() { ::munmap(slots_, bytes_for(size())); }

Region::Slot& Region::slot(int rank, uint32_t round) const { return slots_[2 * rank + round % 2]; }

std::byte* Region::outbox() const { return slot(rank(), round_ + 1).buffer.data(); }

const std::byte* Region::inbox(int rank) const { return slot(rank, round_).buffer.data(); }

void Region::exchange(const Call& call) {
  post(call);
  for (int peer = 0; peer < size(); ++peer) wait_for(slot(peer, round_), call);
  check_agreement();
}

void Region::post(const Call& call) {
  Slot& own = slot(rank(), ++round_);
  own.what[call.what.copy(own.what.data(), own.what.size() - 1)] = '\0';
  own.what_hash = std::hash<std::string_view>()(call.what);
  own.signature = call.signature;
  own.core.store(::sched_getcpu(), std::memory_order_relaxed);
  // Sequentially consistent: either a peer sees the round before it sleeps, or this rank sees the sleeper.
  own.round = round_;
  if (own.sleepers > 0) wake_sleepers(own.round);
}

void Region::wait_for(Slot& awaited, const Call& call) const {
  const auto is_posted = [&] { return awaited.round == round_; };
  if (is_posted()) return;
  // Spinning on the core that the peer needs only delays it.
  const bool may_spin = has_own_core_ && awaited.core != ::sched_getcpu();
  const auto spin_end = std::chrono::steady_clock::now() + kSpinTime;
  while (!is_posted() && std::chrono::steady_clock::now() < spin_end) {
    if (may_spin) {
      pause_core();
    } else {
      ::sched_yield();
    }
  }
  while (!is_posted()) {
    ++awaited.sleepers;
    if (const uint32_t seen = awaited.round; seen != round_) sleep_while_equal(awaited.round, seen);
    --awaited.sleepers;
    if (is_posted()) return;
    // A rank may rightly leave once all have posted this round, so the post is looked for again afterwards.
    if (const std::vector<int> lost = lost_ranks(seat_); !lost.empty() && !is_posted()) {
      throw PeerLost(concat("rank ", join(lost, " and rank "), " ended or left while rank ", rank(),
                            " waited in the ", describe(call)));
    }
  }
}

// All compare with rank 0, so all give the same error.
void Region::check_agreement() const {
  const Slot& first = slot(0, round_);
  for (int peer = 1; peer < size(); ++peer) {
    const Slot& other = slot(peer, round_);
    if (other.signature != first.signature || other.what_hash != first.what_hash) {
      fail("the ranks disagree: rank 0 called the ", describe(first.call()), ", but rank ", peer,
           " called the ", describe(other.call()));
    }
  }
}

}  // namespace shoal::comm
