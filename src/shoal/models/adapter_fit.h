#pragma once

#include <string>

#include "shoal/nn/model_config.h"

// What an adapter changes in the structure of its base model.
namespace shoal::models {

// Returns the name unchanged if it lacks PEFT's prefix.
std::string without_adapter_prefix(const std::string& stored);

// Whether the adapter changes one of a tied embedding and head without the other. They are then two tensors.
bool unties(const nn::TuningOptions& tuning, const nn::ModelConfig& config);

// Gives the parameters the prefix that the adapter uses, unties the model if the adapter does, and takes the
// vocabulary's size from the embedding or head that the adapter holds.
nn::ModelConfig fitted_to_adapter(nn::ModelConfig config, const nn::TuningOptions& tuning);

}  // namespace shoal::models
