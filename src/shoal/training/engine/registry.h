#pragma once

#include <memory>
#include <optional>

#include "shoal/backend/ops/parameter.h"

// Finds the engine that manages a tensor.
namespace shoal::engine {

class TrainEngine;

struct Place {
  std::shared_ptr<TrainEngine> engine;
  size_t index;
};

// Its tensors can be found for as long as it lives, or until it is dismissed.
void enrol(const std::shared_ptr<TrainEngine>& engine);
void dismiss(const std::shared_ptr<TrainEngine>& engine);

std::optional<Place> place_of(const at::Tensor& tensor);

// For operations that add their gradients straight into the sink. Null if no engine manages the tensor.
std::shared_ptr<ops::Parameter> parameter_of(const at::Tensor& tensor);

}  // namespace shoal::engine
