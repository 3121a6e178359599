#pragma once

#include "native/module.h"
#include "shoal/config/settings.h"

// A torch optimizer's parameter groups. The keys are PyTorch's or, for what it lacks, DeepSpeed's.
namespace shoal::python {

// `rule` is named as in a config. Keys that the group lacks keep their defaults.
config::OptimizerSettings read_group(const std::string& rule, const py::dict& group);

}  // namespace shoal::python
