#pragma once

#include <optional>
#include <string>

#include "shoal/io/hub/weights.h"
#include "shoal/nn/model_config.h"

// The ways in which a base model's weight files can differ from what its config.json suggests.
namespace shoal::models {

// Empty if the model starts from random weights.
std::optional<hub::WeightFiles> open_base(const fs::path& folder, bool random_weights);

// What the files call a parameter. One that was saved without the head lacks the first part of every name, as
// GPT-2's and OPT's do.
std::string stored_name(const hub::WeightFiles& files, const std::string& name);

// Whether it is one of the constants that older versions of transformers saved among the weights.
bool is_buffer(const std::string& name);

// config.json, corrected by how the files store the experts and whether their head is the embedding.
nn::ModelConfig read_base_config(const fs::path& folder, const std::optional<hub::WeightFiles>& files);

}  // namespace shoal::models
