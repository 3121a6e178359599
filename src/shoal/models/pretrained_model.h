#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/models/model.h"

namespace shoal::models {

// Opens what a user names for generation or export: a model, a checkpoint, or an adapter with its base model.
// The folder of an unfinished run stands for its newest checkpoint.
struct PretrainedModel {
  struct Source {
    std::string name;
    std::optional<std::string> base;  // Overrides the base model that an adapter names.
    std::optional<DType> dtype;
    QuantizationChoice quantization;
    std::vector<std::string> adapters;  // More adapters over the same base; see Model::add_adapter.
  };

  // Collective. The ranks verify any checkpoint together, and split the model by tensor parallelism.
  PretrainedModel(const Source& source, const std::shared_ptr<comm::Communicator>& ranks);

  fs::path folder;
  std::optional<Json> checkpoint_state;
  Model model;
  // As requested, or else as in training, or else as in the files. Several adapters must agree on both.
  DType dtype;
  std::optional<Quantization> quantization;

 private:
  void add_adapters(const Source& source, comm::Communicator& ranks);
};

}  // namespace shoal::models
