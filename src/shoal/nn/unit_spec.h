#pragma once

#include <string>
#include <vector>

#include "shoal/backend/ops/parameter.h"

namespace shoal::nn {

// Parameters that are gathered together, such as those of one transformer block.
struct UnitSpec {
  std::string name;
  std::vector<ops::Parameter*> parameters;
};

}  // namespace shoal::nn
