#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/io/config/settings.h"

namespace shoal::optim {

// Orthogonalizes an fp32 matrix with five of Muon's Newton-Schulz iterations, which bring its singular values
// near `scale`.
at::Tensor newton_schulz(const at::Tensor& matrix, config::NewtonSchulz method, float scale = 1);

}  // namespace shoal::optim
