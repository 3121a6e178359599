#pragma once

#include <map>
#include <string>

#include "shoal/models/model.h"

namespace shoal::models {

// Merges an adapter's tensors for a multimodal model's other towers into the base's. Shoal has no model of
// those towers, so it goes by the tensors' names and shapes alone.
class TowerMerge {
 public:
  // A tensor that cannot be merged is an InputError that names the adapter's `folder`. The model must outlive
  // it.
  TowerMerge(const Model& model, const fs::path& folder);

  // These take the name of one of the model's copied_tensors.
  bool changes(const std::string& name) const { return changes_.contains(name); }
  at::Tensor merged(const std::string& name) const;  // Whole, and in fp32.

 private:
  // The names of the adapter's tensors for one of the base's. Any of them may be empty.
  struct Change {
    std::string replacement, down, up, magnitude, bias;
    double scale = 0;
  };

  bool fits(const Change& change, const hub::StoredTensor& tensor) const;

  const Model& model_;
  std::map<std::string, Change> changes_;
};

}  // namespace shoal::models
