#pragma once

#include "shoal/training/optim/optimizer.h"

namespace shoal::optim {

// Updates an unsharded tensor in place, computing in fp32, for optimizers such as FusedAdam that a script
// uses without an engine. Muon is not supported. `state` has contiguous fp32 tensors, and the gradient is not
// changed.
void update_alone(const Optimizer& optimizer, const Rule& rule, const at::Tensor& weight,
                  const at::Tensor& gradient, const std::vector<at::Tensor>& state);

}  // namespace shoal::optim
