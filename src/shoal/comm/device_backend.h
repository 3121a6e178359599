#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "shoal/base/rank_environment.h"
#include "shoal/comm/communicator.h"

namespace shoal::comm {

// A vendor's module exports this if it has collectives of its own. The group and its subgroups take only
// tensors on `device`. They queue their work on the current stream, but barrier and await block. They need
// not notice calls that do not match, and their sums may go in any order that is the same for all ranks.
inline constexpr const char* kDeviceBackendSymbol = "shoal_device_backend";

class DeviceBackend {
 public:
  struct Timeouts {
    std::chrono::seconds join;
    std::optional<std::chrono::seconds> stall;
  };

  virtual ~DeviceBackend() = default;
  virtual std::string name() const = 0;
  virtual std::shared_ptr<Communicator> join(const RankInfo& rank, at::Device device,
                                             const Timeouts& timeouts) const = 0;
};

}  // namespace shoal::comm
