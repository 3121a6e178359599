#pragma once

#include <string_view>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/core/layout/tensor_spec.h"

namespace shoal::zero {

// The gradients of the elements that several tensor-parallel ranks hold. Backward leaves each holder a part
// of the sum.
class DuplicatedGradients {
 public:
  // Every rank of the group adds the same parameters in the same order. `gradient` has the spec's shape.
  void add(const layout::TensorSpec& spec, const at::Tensor& gradient);

  // Completes them, with one all-reduce.
  void sum(comm::Communicator& group, std::string_view what) const;

 private:
  struct Held {
    at::Tensor gradient;
    int64_t offset;  // In the all-reduce, to which a rank gives zeros for what it does not hold.
  };

  std::vector<Held> held_;
  int64_t elements_ = 0;
};

}  // namespace shoal::zero
