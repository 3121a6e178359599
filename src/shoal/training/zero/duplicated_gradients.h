#pragma once

#include <string_view>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/layout/tensor_spec.h"

namespace shoal::zero {

// Sums the gradients of elements that several tensor-parallel ranks hold, such as a norm's weight or a
// duplicated KV head. Backward leaves only a partial gradient on each of them (see nn::TensorGroup).
class DuplicatedGradients {
 public:
  // Every rank of the group adds the same parameters in the same order. `gradient` has the spec's shape.
  void add(const layout::TensorSpec& spec, const at::Tensor& gradient);

  // Replaces each partial gradient with the sum, using one all-reduce.
  void sum(comm::Communicator& group, std::string_view what) const;

 private:
  struct Held {
    at::Tensor gradient;
    int64_t offset;  // In the all-reduced tensor. A rank contributes zeros for what it does not hold.
  };

  std::vector<Held> held_;
  int64_t elements_ = 0;
};

}  // namespace shoal::zero
