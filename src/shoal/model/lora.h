#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shoal/base/file.h"

namespace shoal::model {

// PEFT's names.
inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr const char* kAdapterStem = "adapter_model";
inline constexpr const char* kAdapterPrefix = "base_model.model.";  // Before each tensor's name.
inline constexpr const char* kLoraDown = ".lora_A.weight";
inline constexpr const char* kLoraUp = ".lora_B.weight";

inline bool is_lora_factor(std::string_view name) {
  return name.ends_with(kLoraDown) || name.ends_with(kLoraUp);
}

// Modules are named as in PEFT: in full, or by their last parts.
struct Lora {
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rank_stabilized = false;
  std::vector<std::string> targets;        // Empty is every linear layer of the blocks.
  std::vector<std::string> trained_whole;  // PEFT's modules_to_save.

  double scale() const;
  bool operator==(const Lora&) const = default;
};

struct AdapterConfig {
  Lora lora;
  std::string base_model;  // A folder or a hub name; may be empty.
  bool keeps_tie = false;  // Whether a tied embedding that is trained whole stays the output head.
};

bool is_adapter(const fs::path& folder);

// Refuses, by name, a variant that would compute something else.
AdapterConfig read_adapter_config(const fs::path& folder);
void write_adapter_config(const fs::path& folder, const AdapterConfig& config);

}  // namespace shoal::model
