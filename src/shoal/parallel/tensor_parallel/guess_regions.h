#pragma once

#include <span>

#include "shoal/core/layout/tensor_spec.h"
#include "shoal/parallel/tensor_parallel/region.h"

namespace shoal::tensor_parallel {

// Finds the regions of a model that cannot describe itself, such as a torch.nn.Module, from the customary
// names of its layers. A module's matrices form a block only if their shapes fit together.
std::vector<Region> guess_regions(std::span<const layout::TensorSpec> tensors, const Geometry& geometry);

}  // namespace shoal::tensor_parallel
