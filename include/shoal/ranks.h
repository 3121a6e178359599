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

// The processes that `shoal launch`, torchrun, mpirun or srun started together, or else this one alone. All
// of them make the calls that are marked collective, in the same order.
class Ranks {
 public:
  // Collective. Also gives LibTorch this rank's share of the cores, and an allocator that reuses its pages.
  Ranks();

  int rank() const;
  int size() const;

  // Where this rank computes. Its inputs belong there too.
  c10::Device device() const;

  // Collective. Replaces a contiguous tensor with its sum over the ranks.
  void sum(const at::Tensor& values) const;

 private:
  friend class Generator;
  friend class Trainer;

  std::shared_ptr<comm::Communicator> world_;
};

}  // namespace shoal
