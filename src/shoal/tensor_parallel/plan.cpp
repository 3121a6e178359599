#include "shoal/tensor_parallel/plan.h"

#include "shoal/base/error.h"

namespace shoal::tensor_parallel {

Plan::Plan(std::span<const layout::TensorSpec>, const Request& request) : ranks_(request.ranks) {
  require(ranks_ == 1, "tensor parallelism is not available");
}

layout::TensorSpec Plan::apply(layout::TensorSpec whole, int) const { return whole; }

std::string Plan::describe() const { return source_; }

}  // namespace shoal::tensor_parallel
