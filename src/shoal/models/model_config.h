#pragma once

#include "shoal/nn/model_config.h"

// Reads and writes a model's config.json.
namespace shoal::models {

// Both refuse, by name, a family or feature that the decoder lacks.
void check_supported(const fs::path& folder);
nn::ModelConfig read_model_config(const fs::path& folder);

// Writes config.json, which names `dtype`.
void write_model_config(const nn::ModelConfig& model, const fs::path& folder, DType dtype);

}  // namespace shoal::models
