#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "shoal/backend/comm/call.h"
#include "shoal/backend/comm/local/shared_memory.h"

namespace shoal::comm {

// The memory that a group's ranks on one host share, used in rounds. In each, a rank fills outbox(), posts,
// waits until all have posted, and then reads the inbox() of any rank. Ranks are numbered by their handles.
//
// Every rank has two buffers and uses them in turn, which makes one wait a round enough: by the time that it
// writes to a buffer again, all have posted the round in between, so all have finished reading.
class Region {
 public:
  static constexpr int64_t kBufferBytes = 512 << 10;

  static int64_t bytes_for(int ranks);

  // `has_own_core` is false where the host has more ranks than cores.
  Region(SharedMemoryHandle handle, bool has_own_core);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  int size() const { return handle_.size; }
  const Descriptor& file() const { return handle_.memory; }
  bool has_own_core() const { return has_own_core_; }

  std::byte* outbox() const;
  void post(const Label& label);

  // All three say whether the rank has posted this round: at once, after a moment, or after a sleep.
  bool has_posted(int rank) const;
  bool spin_for(int rank) const;
  bool sleep_for(int rank, std::chrono::milliseconds longest) const;

  // From here on, this rank may leave without failing the others' round.
  void finish_round();
  bool is_lost(int rank) const;

  // Valid until this rank fills its outbox or posts again.
  const Label& label(int rank) const;
  const std::byte* inbox(int rank) const;

 private:
  struct Slot;

  Slot& slot(int rank, uint32_t round) const;
  std::byte* buffer(int rank, uint32_t round) const;

  SharedMemoryHandle handle_;
  bool has_own_core_;
  Slot* slots_ = nullptr;  // [rank, 2]
  uint32_t round_ = 0;     // The last one posted. It may wrap.
};

}  // namespace shoal::comm
