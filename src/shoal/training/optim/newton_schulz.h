#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/io/config/settings.h"

namespace shoal::optim {

// Five rounds of Muon's polynomial, which bring the singular values of an fp32 matrix near `scale`.
at::Tensor newton_schulz(const at::Tensor& matrix, config::NewtonSchulz method, float scale = 1);

}  // namespace shoal::optim
