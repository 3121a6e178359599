#pragma once

#include "shoal/training/optim/optimizer.h"

namespace shoal::optim {

// Updates a whole tensor that no engine shards, in place and in fp32. The rule is any but Muon's, and `state`
// has its contiguous fp32 tensors. The gradient stays as it is.
void update_alone(const Optimizer& optimizer, const Rule& rule, const at::Tensor& weight,
                  const at::Tensor& gradient, const std::vector<at::Tensor>& state);

}  // namespace shoal::optim
