#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "shoal/backend/comm/call.h"
#include "shoal/backend/comm/communicator.h"

namespace shoal::comm {

// The collectives of Communicator on raw host memory, after their arguments have been checked. The Call gives
// the dtype and size. A pointer may be null if there are no elements.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual void all_reduce(const Call& call, std::byte* values) = 0;
  virtual void all_gather(const Call& call, std::byte* whole, const std::byte* part) = 0;
  virtual void reduce_scatter(const Call& call, std::byte* part, const std::byte* whole) = 0;
  virtual void all_to_all(const Call& call, std::byte* received, std::span<const int64_t> receive_counts,
                          const std::byte* sent, std::span<const int64_t> send_counts) = 0;
  virtual void broadcast(const Call& call, std::byte* values) = 0;
  virtual void barrier(const Call& call) = 0;  // Also serves await().
  virtual std::unique_ptr<Transport> split(const Call& call, int color) = 0;
};

// Returns a Communicator that checks each call's tensors and passes their memory to `transport`.
std::shared_ptr<Communicator> communicator_over(std::unique_ptr<Transport> transport);

// Calls memcpy, unless the ranges are empty or identical.
void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes);

// Reduces the sources, first to last, into `out`, which may be one of them. Each has `count` elements. With
// `prefetch_next`, the `count` elements after `out` are prefetched for the next round.
using Reducer = void (*)(std::byte* out, std::span<const std::byte* const> sources, int64_t count,
                         bool prefetch_next);

// Returns null for a type that cannot be reduced.
Reducer reducer_for(c10::ScalarType type, Reduction reduction);

}  // namespace shoal::comm
