#pragma once

#include <optional>
#include <string>

#include "shoal/models/model.h"

namespace shoal::models {

// What a user names to generate from or to export: a model, a checkpoint, or an adapter with its base model.
// The folder of an unfinished run stands for its newest checkpoint.
struct PretrainedModel {
  struct Source {
    std::string name;
    std::optional<std::string> base;  // For an adapter, instead of the model that it names.
    std::optional<DType> dtype;
  };

  // Collective: the ranks check any checkpoint together, and share the model's layers.
  PretrainedModel(const Source& source, const std::shared_ptr<comm::Communicator>& ranks);

  fs::path folder;
  std::optional<Json> checkpoint_state;
  Model model;
  DType dtype;  // As asked for, or else as trained, or else as stored.
};

}  // namespace shoal::models
