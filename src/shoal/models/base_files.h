#pragma once

#include <optional>
#include <string>

#include "shoal/io/hub/weights.h"
#include "shoal/nn/model_config.h"

// Handles the ways in which a base model's weight files can differ from what its config.json suggests.
namespace shoal::models {

// Empty if the model starts from random weights.
std::optional<hub::WeightFiles> open_base(const fs::path& folder, bool random_weights);

// Returns a parameter's name in the files. A model that was saved without its head, as GPT-2 and OPT were,
// lacks the first component of every name.
std::string stored_name(const hub::WeightFiles& files, const std::string& name);

// Whether it is one of the constants that older versions of transformers saved among the weights.
bool is_buffer(const std::string& name);

// Reads config.json, and corrects it for how the files store the experts and whether the head is really tied.
nn::ModelConfig read_base_config(const fs::path& folder, const std::optional<hub::WeightFiles>& files);

}  // namespace shoal::models
