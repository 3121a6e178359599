#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "shoal/backend/comm/call.h"
#include "shoal/backend/comm/local/shared_memory.h"

namespace shoal::comm {

// The shared memory of a group's ranks on one host, numbered by local rank. In each round, a rank fills
// outbox(), calls post(), waits until all ranks have posted, and then reads any rank's inbox().
//
// Each rank alternates between two buffers, so one wait a round is enough. Before it reuses a buffer, all
// ranks have posted the round in between, which means that they have finished reading that buffer.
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

  // Each returns whether `rank` has posted this round: immediately, after spinning briefly, or after
  // sleeping.
  bool has_posted(int rank) const;
  bool spin_for(int rank) const;
  bool sleep_for(int rank, std::chrono::milliseconds longest) const;

  // After this call the rank may exit without being reported as lost in this round.
  void finish_round();
  bool is_lost(int rank) const;

  // The results are valid until this rank fills its outbox or posts again.
  const Label& label(int rank) const;
  const std::byte* inbox(int rank) const;

 private:
  struct Slot;

  Slot& slot(int rank, uint32_t round) const;
  std::byte* buffer(int rank, uint32_t round) const;

  SharedMemoryHandle handle_;
  bool has_own_core_;
  Slot* slots_ = nullptr;  // [rank, 2]
  uint32_t round_ = 0;     // The last round posted. It may wrap around.
};

}  // namespace shoal::comm
