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

// What follows a module's name in the tensors that LoRA adds to it.
inline constexpr const char* kLoraDown = ".lora_A.weight";
inline constexpr const char* kLoraUp = ".lora_B.weight";
inline constexpr const char* kLoraBias = ".lora_B.bias";
inline constexpr const char* kEmbeddingDown = ".lora_embedding_A";
inline constexpr const char* kEmbeddingUp = ".lora_embedding_B";
inline constexpr const char* kDoraMagnitude = ".lora_magnitude_vector";
inline constexpr const char* kTokenRows = ".token_adapter.trainable_tokens_delta";

// Stands between a module that LoRA wraps and "weight" or "bias", where an adapter holds those too.
inline constexpr const char* kBaseLayer = ".base_layer";

// The same for a table with trainable tokens.
inline constexpr const char* kTokenBaseLayer = ".token_adapter.base_layer";

// Whether LoRA added the tensor, which is then no part of the base model.
inline bool is_lora_tensor(std::string_view name) {
  return name.find(".lora_") != std::string_view::npos || name.ends_with(kTokenRows);
}

class PeftConfig;

// Modules are named as in PEFT: in full, or by their last parts.
struct Lora {
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rank_stabilized = false;
  std::vector<std::string> targets;        // Empty is every linear layer of the blocks.
  std::vector<std::string> trained_whole;  // PEFT's modules_to_save.

  // Of a saved adapter, whose file can select modules in more ways, and give each its own rank and alpha.
  std::shared_ptr<const PeftConfig> saved;

  double scale() const { return scale_of(alpha, rank); }
  int64_t rank_of(const std::string& module) const;
  double scale_of(const std::string& module) const;

 private:
  double scale_of(double module_alpha, int64_t module_rank) const;
};

// Whether a selector such as "q_proj" is the module's name or its last parts.
bool names_module(const std::string& selector, const std::string& module);

// If an entry of `trained_whole` selects the parameter, the entry completed to whole parts of the module's
// name. As in older PEFT releases, any enclosing module whose name ends that way counts, so "norm" can give
// "input_layernorm". Newer releases take only entries that are complete already.
std::optional<std::string> enclosing_module(const std::string& selector, const std::string& parameter);

struct AdapterConfig {
  Lora lora;
  std::string base_model;  // A folder, or a hub name with any "@revision"; may be empty.
  bool keeps_tie = false;  // Whether a tied embedding that the adapter changes stays the output head.
};

bool is_adapter(const fs::path& folder);

// Refuses, by name, a variant that would compute something else.
AdapterConfig read_adapter_config(const fs::path& folder);
void write_adapter_config(const fs::path& folder, const AdapterConfig& config);

}  // namespace shoal::nn
