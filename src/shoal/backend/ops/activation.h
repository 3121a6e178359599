// Elementwise functions, all differentiable. On the CPU an element's result does not depend on its position
// in the tensor, which generation relies on to give the same reply in any batch.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "shoal/backend/kernels/common/activation.h"

namespace shoal::ops {

using kernels::Activation;
using kernels::Glu;

// x must be contiguous.
at::Tensor activate(const at::Tensor& x, Activation activation);

// The gated linear unit of two tensors of one shape. With SiLU this is SwiGLU, and with GELU it is GeGLU.
at::Tensor gated_activation(const at::Tensor& gate, const at::Tensor& up, Glu glu);

// Views of the gate's and the up projection's columns in their fused product: its halves, or if `interleaved`
// its even and its odd columns.
std::vector<at::Tensor> split_gate_up(const at::Tensor& fused, bool interleaved);

// cap * tanh(x / cap), or x itself if the cap is 0.
at::Tensor soft_cap(const at::Tensor& x, float cap);

}  // namespace shoal::ops
