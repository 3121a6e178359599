#pragma once

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// Gelu is the exact form, with the error function.
enum class Activation { Silu, Gelu, GeluTanh, Relu, Sigmoid };

void activate(Activation activation, int64_t count, Array x, Array out);

}  // namespace shoal::kernels
