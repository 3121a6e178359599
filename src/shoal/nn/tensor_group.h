#pragma once

#include <memory>
#include <string>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/layout/split.h"

namespace shoal::nn {

// The ranks that share one model's layers, and the steps by which their parts become whole values.
//
// A value that all of them hold has its gradient in parts: the ranks' gradients sum to the true one. A sum in
// forward is then a sum in backward, and nothing else needs a collective, whichever layers are cut. The price
// is that the gradients of a parameter's copies must be summed, which ZeRO does.
class TensorGroup {
 public:
  explicit TensorGroup(std::shared_ptr<comm::Communicator> ranks) : ranks_(std::move(ranks)) {}

  comm::Communicator& ranks() const { return *ranks_; }

  // The sum of every rank's `part`, which nothing else may be using.
  at::Tensor sum(const at::Tensor& part, const std::string& what) const;

  // [tokens, extent], from each rank's columns.
  at::Tensor gather(const at::Tensor& columns, const layout::Split& split, const std::string& what) const;

 private:
  std::shared_ptr<comm::Communicator> ranks_;
};

}  // namespace shoal::nn
