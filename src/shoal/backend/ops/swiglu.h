#pragma once

#include <ATen/core/Tensor.h>

namespace shoal::ops {

// SiLU(gate) * up, for two tensors of one shape.
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);

}  // namespace shoal::ops
