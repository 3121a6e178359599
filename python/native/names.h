#pragma once

#include "native/module.h"
#include "shoal/core/layout/tensor_spec.h"
#include "shoal/io/config/settings.h"

// Reads what Python passes by name.
namespace shoal::python {

layout::Role role_named(const std::string& name);

// A torch optimizer's parameter group. Its keys are PyTorch's or, for what that lacks, DeepSpeed's, and those
// that it leaves out keep their defaults. `rule` is named as in a config.
config::OptimizerSettings read_group(const std::string& rule, const py::dict& group);

}  // namespace shoal::python
