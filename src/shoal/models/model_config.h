#pragma once

#include "shoal/nn/model_config.h"

// Reads and writes a model's config.json.
namespace shoal::models {

// A family or feature that is not supported is an InputError that names the key.
nn::ModelConfig read_model_config(const fs::path& folder);

// Writes the original config.json, updated with `dtype` and with any changes to the tie and the vocabulary.
void write_model_config(const nn::ModelConfig& model, const fs::path& folder, DType dtype);

}  // namespace shoal::models
