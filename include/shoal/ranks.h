#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "shoal/error.h"

namespace at {
class Tensor;
}

namespace shoal {

namespace comm {
class Communicator;
}

// The group of processes that `shoal launch`, torchrun, mpirun or srun started, or else this process alone.
// All ranks must make the calls that are marked collective, in the same order.
class Ranks {
 public:
  // Collective. It also limits LibTorch to this rank's share of the cores, and installs a caching allocator.
  Ranks();

  int rank() const;
  int size() const;

  // Returns the device on which this rank computes, and on which its inputs must be.
  c10::Device device() const;

  // Collective. Replaces a contiguous tensor with its sum over the ranks.
  void sum(const at::Tensor& values) const;

 private:
  friend class Generator;
  friend class Trainer;

  std::shared_ptr<comm::Communicator> world_;
};

}  // namespace shoal
