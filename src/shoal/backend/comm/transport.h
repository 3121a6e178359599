#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "shoal/backend/comm/call.h"
#include "shoal/backend/comm/communicator.h"

namespace shoal::comm {

// Communicator's collectives on raw host memory, with arguments that have been checked. The call gives the
// type and size. A pointer may be null where there are no elements.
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
  virtual void barrier(const Call& call) = 0;  // Or an await, as the call says.
  virtual std::unique_ptr<Transport> split(const Call& call, int color) = 0;
};

// Checks the tensors of each call and hands their memory to `transport`.
std::shared_ptr<Communicator> communicator_over(std::unique_ptr<Transport> transport);

// memcpy, for ranges that may also be empty or the same.
void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes);

}  // namespace shoal::comm
