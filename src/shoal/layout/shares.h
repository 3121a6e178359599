#pragma once

#include <vector>

#include "shoal/layout/tensor_spec.h"

// Relates the flat elements of a rank's share to those of the whole tensor. Both come in the same order.
namespace shoal::layout {

// Where a flat range of the spec's own share lies in the flat whole tensor: ascending, and no two touching.
std::vector<Range> whole_runs(const TensorSpec& spec, Range part);

}  // namespace shoal::layout
