#pragma once

#include <memory>
#include <optional>

#include "shoal/backend/ops/parameter.h"

// Finds the model that manages a tensor.
namespace shoal::interop {

class WrappedModel;

struct Location {
  std::shared_ptr<WrappedModel> model;
  size_t index;
};

// A model's tensors can be found until it is unregistered or destroyed.
void register_model(const std::shared_ptr<WrappedModel>& model);
void unregister_model(const std::shared_ptr<WrappedModel>& model);

std::optional<Location> place_of(const at::Tensor& tensor);

// For operations that add their gradients straight into the sink. Null if no model manages the tensor.
std::shared_ptr<ops::Parameter> parameter_of(const at::Tensor& tensor);

}  // namespace shoal::interop
