#pragma once

#include <string>
#include <string_view>

// The names that transformers and PEFT give to files and tensors in every family.
namespace shoal::nn {

inline constexpr const char* kHeadModule = "lm_head";
inline constexpr const char* kHeadName = "lm_head.weight";

inline std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

// PEFT's names.
inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr const char* kAdapterStem = "adapter_model";
inline constexpr const char* kAdapterPrefix = "base_model.model.";  // Before each tensor's name.

// The suffixes that PEFT appends to a module's name for the tensors that LoRA adds.
inline constexpr const char* kLoraDown = ".lora_A.weight";
inline constexpr const char* kLoraUp = ".lora_B.weight";
inline constexpr const char* kLoraBias = ".lora_B.bias";
inline constexpr const char* kEmbeddingA = ".lora_embedding_A";
inline constexpr const char* kEmbeddingB = ".lora_embedding_B";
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

}  // namespace shoal::nn
