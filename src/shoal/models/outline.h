#pragma once

#include "shoal/models/model.h"

// What is known of a model before any weight is downloaded.
namespace shoal::models {

struct Outline {
  explicit Outline(const ModelOptions& options);

  fs::path folder;
  nn::ModelConfig
      config;  // From config.json. The weight files may still untie the head or stack the experts.
  nn::TuningOptions tuning;
};

// Downloads the configs and the tokenizer, and returns their folder. An unsupported model is an InputError.
fs::path fetch_metadata(const std::string& name);

// The base model's name for an adapter's copy of one of its tensors. Empty for the adapter's other tensors.
std::string replaced_name(std::string adapter_tensor);

// Whether the adapter changes one of a tied embedding and head without the other. They are then two tensors.
bool unties(const nn::TuningOptions& tuning, const nn::Names& names);

// Unties the model if the adapter does, and takes the vocabulary's size from the tables that the adapter
// holds.
nn::ModelConfig fitted_to_adapter(nn::ModelConfig config, const nn::TuningOptions& tuning);

// Plans tensor parallelism from a walk over the unsplit model. `quiet` suppresses the warnings.
tensor_parallel::Plan plan_split(const nn::ModelConfig& config, int ranks,
                                 const config::PartitionRules& rules, bool quiet = false);

}  // namespace shoal::models
