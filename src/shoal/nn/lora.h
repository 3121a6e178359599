#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/json.h"

namespace shoal::nn {

// PEFT's names.
inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr const char* kAdapterStem = "adapter_model";
inline constexpr const char* kAdapterPrefix = "base_model.model.";  // Before each tensor's name.

// The suffixes that PEFT appends to a module's name for the tensors that LoRA adds.
inline constexpr const char* kLoraDown = ".lora_A.weight";
inline constexpr const char* kLoraUp = ".lora_B.weight";
inline constexpr const char* kLoraBias = ".lora_B.bias";
inline constexpr const char* kEmbeddingDown = ".lora_embedding_A";
inline constexpr const char* kEmbeddingUp = ".lora_embedding_B";
inline constexpr const char* kDoraMagnitude = ".lora_magnitude_vector";
inline constexpr const char* kTokenRows = ".token_adapter.trainable_tokens_delta";

// PEFT inserts this before "weight" or "bias" when it saves the base tensors of a module that LoRA wraps.
inline constexpr const char* kBaseLayer = ".base_layer";

// The same for an embedding with trainable tokens.
inline constexpr const char* kTokenBaseLayer = ".token_adapter.base_layer";

// Whether the tensor is one that LoRA adds, as opposed to one of the base model's.
inline bool is_lora_tensor(std::string_view name) {
  return name.find(".lora_") != std::string_view::npos || name.ends_with(kTokenRows);
}

class PeftConfig;

// The settings of a LoRA adapter. As in PEFT, a module is named in full or by the last parts of its name.
struct Lora {
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rank_stabilized = false;
  std::vector<std::string> targets;        // If empty, every linear layer of the decoder layers.
  std::vector<std::string> trained_whole;  // PEFT's modules_to_save.

  // Set for a saved adapter. Its file has more ways to select modules, and to give each a rank and an alpha.
  std::shared_ptr<const PeftConfig> saved;

  double scale() const { return scale_of(alpha, rank); }
  int64_t rank_of(const std::string& module) const;
  double scale_of(const std::string& module) const;

 private:
  double scale_of(double module_alpha, int64_t module_rank) const;
};

// Whether a selector such as "q_proj" is the module's name or its last parts.
bool names_module(const std::string& selector, const std::string& module);

// If `selector`, an entry of `trained_whole`, matches a module that contains the parameter, returns the
// selector extended to a complete name. Older PEFT releases match any suffix, so "norm" can give
// "input_layernorm". Newer releases match only complete names.
std::optional<std::string> enclosing_module(const std::string& selector, const std::string& parameter);

struct AdapterConfig {
  Lora lora;
  std::string base_model;  // A folder, or a hub name with any "@revision"; may be empty.
  bool keeps_tie = false;  // Whether a tied embedding that the adapter changes stays the output head.
};

bool is_adapter(const fs::path& folder);

// Refuses variants of LoRA that Shoal cannot compute, naming the key.
AdapterConfig read_adapter_config(const fs::path& folder);
void write_adapter_config(const fs::path& folder, const AdapterConfig& config);

}  // namespace shoal::nn
