#pragma once

#include <span>
#include <string>
#include <vector>

#include "shoal/parallel/tensor_parallel/layers.h"
#include "shoal/parallel/tensor_parallel/plan.h"

namespace shoal::tensor_parallel {

// The style that each layer is asked to have, before it is fitted to its neighbours.
struct RequestedStyles {
  std::vector<layout::Style> styles;
  std::string source;
};

// From the first source that the request has: the ds_config, transformers' plan, or the layers' names. Warns
// about a rule that matches nothing or cannot be followed.
RequestedStyles requested_styles(std::span<const Layer> layers, const PlanOptions& request);

}  // namespace shoal::tensor_parallel
