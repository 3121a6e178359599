#pragma once

#include <memory>
#include <string>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/layout/split.h"

namespace shoal::nn {

// The tensor-parallel group, with the differentiable collectives that combine its ranks' results.
//
// The gradient of a replicated activation is kept partial, as with DTensor's Partial placement: the ranks'
// gradients sum to the true one. An all-reduce in forward is then an all-reduce in backward, and no other
// collective is needed, whichever layers are split. In return, the gradients of replicated parameters are
// partial too, and zero::DuplicatedGradients sums them.
class TensorGroup {
 public:
  explicit TensorGroup(std::shared_ptr<comm::Communicator> ranks) : ranks_(std::move(ranks)) {}

  comm::Communicator& ranks() const { return *ranks_; }

  // All-reduces `part`, possibly in place, so nothing else may be using it.
  at::Tensor sum(const at::Tensor& part, const std::string& what) const;

  // Concatenates the ranks' columns into a tensor of shape [tokens, split.extent].
  at::Tensor gather(const at::Tensor& columns, const layout::Split& split, const std::string& what) const;

 private:
  std::shared_ptr<comm::Communicator> ranks_;
};

}  // namespace shoal::nn
