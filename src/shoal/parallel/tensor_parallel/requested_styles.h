#pragma once

#include <span>
#include <string>
#include <vector>

#include "shoal/parallel/tensor_parallel/layers.h"
#include "shoal/parallel/tensor_parallel/plan.h"

namespace shoal::tensor_parallel {

// The style that the rules ask for each layer, before the Plan checks it against the layer's region.
struct RequestedStyles {
  std::vector<layout::Style> styles;
  std::string source;
};

// Takes the rules from the first source that exists: the ds_config, transformers' plan, or the layers' kinds.
// Warns about a rule that matches nothing or cannot be followed.
RequestedStyles requested_styles(std::span<const Layer> layers, const PlanOptions& request);

}  // namespace shoal::tensor_parallel
