#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/backend/kernels/cpu/activation.h"

namespace shoal::ops {

using kernels::Activation;

// For a contiguous tensor. On the CPU, an element's result does not depend on its place in the tensor.
at::Tensor activate(const at::Tensor& x, Activation activation);

}  // namespace shoal::ops
