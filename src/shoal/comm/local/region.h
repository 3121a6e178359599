#pragma once

#include <cstddef>
#include <cstdint>

#include "shoal/comm/call.h"
#include "shoal/comm/local/seat.h"

namespace shoal::comm {

// The memory that the ranks of one host share, used in rounds. In each, a rank fills outbox(), calls
// exchange(), and then reads the inbox() of any rank.
//
// Every rank has two buffers and uses them in turn, which makes one wait a round enough: by the time that it
// writes to a buffer again, all have posted the round in between, so all have finished reading.
class Region {
 public:
  static constexpr int64_t kBufferBytes = 512 << 10;

  static int64_t bytes_for(int ranks);

  explicit Region(Seat seat);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  const Seat& seat() const { return seat_; }
  int rank() const { return seat_.rank; }
  int size() const { return seat_.size; }

  std::byte* outbox() const;

  // Posts the outbox and waits for everyone else's. Throws if a rank is lost or is making another call.
  void exchange(const Call& call);

  // Valid until the next exchange.
  const std::byte* inbox(int rank) const;

 private:
  struct Slot;

  Slot& slot(int rank, uint32_t round) const;
  void post(const Call& call);
  void wait_for(Slot& awaited, const Call& call) const;
  void check_agreement() const;

  Seat seat_;
  bool has_own_core_;
  Slot* slots_ = nullptr;  // [rank, 2]
  uint32_t round_ = 0;     // The last one posted. It may wrap.
};

}  // namespace shoal::comm
