#pragma once

#include <functional>
#include <memory>

#include "shoal/backend/comm/communicator.h"
#include "shoal/backend/comm/timeouts.h"
#include "shoal/core/module.h"
#include "shoal/core/rank_environment.h"

namespace shoal::comm {

// A GPU vendor's collectives, such as NCCL. Its groups take only tensors on `device`, and queue their work on
// the current stream, except that barrier, await and split block. They need not detect mismatched calls, and
// may sum in any order that is the same on all ranks. Calls on different groups must be made in the same
// order on all ranks, or the devices may deadlock. Destroying the last group waits for the other ranks.
class DeviceBackend {
 public:
  // Connects all ranks through the CPU transport, so that they can agree on a port. That is needed on one
  // host, and on several if MASTER_ADDR and MASTER_PORT are not set.
  using JoinOnHosts = std::function<std::shared_ptr<Communicator>()>;

  virtual ~DeviceBackend() = default;
  virtual std::string name() const = 0;
  virtual std::shared_ptr<Communicator> join(const RankInfo& rank, at::Device device,
                                             const Timeouts& timeouts,
                                             const JoinOnHosts& join_on_hosts) const = 0;
};

// Returns the backend that a vendor's module exports, or null if it has no collectives of its own.
inline const DeviceBackend* backend_of(const Module& vendor) {
  auto* const entry = vendor.find<const DeviceBackend*()>("shoal_device_backend");
  return entry == nullptr ? nullptr : entry();
}

}  // namespace shoal::comm
