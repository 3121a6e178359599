#pragma once

#include <functional>
#include <memory>

#include "shoal/backend/comm/communicator.h"
#include "shoal/backend/comm/timeouts.h"
#include "shoal/core/module.h"
#include "shoal/core/rank_environment.h"

namespace shoal::comm {

// The group and its subgroups take only tensors on `device`. They queue their work on the current stream, but
// barrier, await and split block. They need not notice calls that do not match, and their sums may go in any
// order that is the same for all ranks. Calls on different groups must come in one order on all ranks, or the
// devices may wait for each other. Dropping the last group waits for the other ranks to drop theirs.
class DeviceBackend {
 public:
  // Connects all ranks as for a job on CPUs. It is how they agree on a port: on one host always, and on
  // several if MASTER_ADDR and MASTER_PORT are not set.
  using JoinOnHosts = std::function<std::shared_ptr<Communicator>()>;

  virtual ~DeviceBackend() = default;
  virtual std::string name() const = 0;
  virtual std::shared_ptr<Communicator> join(const RankInfo& rank, at::Device device,
                                             const Timeouts& timeouts,
                                             const JoinOnHosts& join_on_hosts) const = 0;
};

// A vendor's module exports `DeviceBackend* shoal_device_backend()` if it has collectives of its own. Else
// null.
inline const DeviceBackend* backend_of(const Module& vendor) {
  auto* const entry = vendor.find<const DeviceBackend*()>("shoal_device_backend");
  return entry == nullptr ? nullptr : entry();
}

}  // namespace shoal::comm
