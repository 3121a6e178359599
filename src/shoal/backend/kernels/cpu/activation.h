#pragma once

#include "shoal/backend/kernels/common/activation.h"
#include "shoal/backend/kernels/common/array.h"

namespace shoal::kernels {

// out = activation(x), computed by all threads.
void activate(Activation activation, int64_t count, Array x, Array out);

// The gated linear unit, computed on the calling thread, so that a product can apply it to its own tile.
void gate_block(Glu glu, int64_t count, Array gate, Array up, Array out);

}  // namespace shoal::kernels
