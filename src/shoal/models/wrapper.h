#pragma once

#include <string>
#include <vector>

#include "shoal/nn/fields.h"
#include "shoal/nn/model_config.h"

namespace shoal::models::families {

// A multimodal model, whose config.json describes its language model under "text_config".
struct Wrapper {
  std::vector<std::string> text_types;  // The families that it can hold. The first is the default.
  bool tied_by_default = false;
};

// Reads the language model with its own family's function.
nn::ModelConfig read_wrapper(const nn::Fields& config, const Wrapper& wrapper);

}  // namespace shoal::models::families
