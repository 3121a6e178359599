#pragma once

#include <array>
#include <string>

#include "shoal/io/hub/weights.h"
#include "shoal/nn/model_config.h"

namespace shoal::models {

// The prefix of a multimodal model's decoder in transformers' memory.
inline constexpr const char* kWrappedRoot = "model.language_model.";

// Its prefix before transformers 4.52, which later releases still write.
inline constexpr const char* kOlderRoot = "language_model.model.";

// The prefixes that stand for each other.
inline constexpr std::array kRoots = {kWrappedRoot, kOlderRoot, "model."};

// The prefixes under which one set of files keeps the decoder and its head. They vary with the class and the
// release of transformers that saved the model.
struct Spelling {
  // Finds them in the files. Without files, they are the family's usual ones.
  static Spelling in(const hub::WeightFiles* files, const nn::ModelConfig& config);

  // Translates the name of a parameter of a model that has these `names`.
  std::string of(const std::string& parameter, const nn::Names& names) const;

  // Whether a stored tensor that no parameter reads belongs in saved models all the same.
  bool is_copied(const std::string& stored, const nn::ModelConfig& config) const;

  std::string root;
  std::string head = nn::kHeadModule;
};

}  // namespace shoal::models
