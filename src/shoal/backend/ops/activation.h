// Elementwise functions, all differentiable. On the CPU an element's result does not depend on its position
// in the tensor, which generation relies on to give the same reply in any batch.
#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/backend/kernels/common/activation.h"

namespace shoal::ops {

using kernels::Activation;

// x must be contiguous.
at::Tensor activate(const at::Tensor& x, Activation activation);

// activation(gate) * up, for two tensors of one shape. With SiLU this is SwiGLU, and with GELU it is GeGLU.
at::Tensor gated_activation(const at::Tensor& gate, const at::Tensor& up, Activation activation);

// cap * tanh(x / cap), or x itself if the cap is 0.
at::Tensor soft_cap(const at::Tensor& x, float cap);

}  // namespace shoal::ops
