#pragma once

#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// out = SiLU(gate) * up.
void swiglu(int64_t count, Array gate, Array up, Array out);

void swiglu_backward(int64_t count, Array gate, Array up, Array out_gradient, Array gate_gradient,
                     Array up_gradient);

}  // namespace shoal::kernels
