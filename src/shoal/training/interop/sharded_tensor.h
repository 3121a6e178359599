#pragma once

#include <memory>

#include "shoal/backend/comm/communicator.h"
#include "shoal/training/zero/freeable_tensor.h"

namespace shoal::interop {

// A tensor that is sharded before it has an engine. It keeps its shape, but its bytes are released, and each
// rank has a slice. The methods are collective.
class ShardedTensor {
 public:
  // Takes rank 0's values as `type`, and points `tensor` at this object's memory on this rank's device.
  ShardedTensor(const at::Tensor& tensor, at::ScalarType type, bool slice_on_host, const std::string& what,
                std::shared_ptr<comm::Communicator> world);

  // The values, in a new tensor.
  at::Tensor read() const;

  // Takes this rank's slice of the values. Not collective.
  void write(const at::Tensor& values);

  // Whether the tensor still points at this object's memory. Not collective.
  bool holds(const at::Tensor& tensor) const;

  // unshard() gathers the values in place, so all views see them. reshard() keeps rank 0's edits.
  void unshard();
  void reshard();

 private:
  at::Tensor shaped(const at::Tensor& flat) const;
  at::Tensor own_slice(const at::Tensor& flat) const;

  std::string what_;
  std::shared_ptr<comm::Communicator> world_;
  std::vector<int64_t> shape_;
  at::Tensor slice_;
  zero::FreeableTensor whole_;
};

}  // namespace shoal::interop
