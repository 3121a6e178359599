#pragma once

#include <optional>
#include <vector>

#include "shoal/model/rope.h"

namespace shoal::model {

// What the decoder needs of config.json, with the family's differences settled.
struct ModelConfig {
  Json json;  // The file as it was read.
  std::string model_type;
  int64_t vocabulary_size;
  int64_t hidden_size;
  int64_t mlp_size;
  int64_t query_heads;
  int64_t key_heads;
  int64_t head_size;
  std::vector<std::optional<int64_t>> windows;  // One for each layer; empty where it sees the whole sequence.
  bool qkv_bias;
  bool output_bias;
  bool mlp_bias;
  bool head_norms;
  bool tied;  // The output head is the embedding.
  float norm_epsilon;
  std::optional<int64_t> padding_id;
  double initializer_range;
  Rope rope;
};

// Both refuse, by name, a family or feature that the decoder lacks.
void check_supported(const fs::path& folder);
ModelConfig read_model_config(const fs::path& folder);

}  // namespace shoal::model
