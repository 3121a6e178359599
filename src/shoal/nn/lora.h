#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/nn/fields.h"
#include "shoal/nn/names.h"

// The settings of a LoRA adapter, and PEFT's adapter_config.json that holds them.
namespace shoal::nn {

// Interprets a saved adapter's adapter_config.json for each module, following PEFT's rules.
class PeftConfig {
 public:
  // Refuses variants of LoRA that Shoal cannot compute, naming the key.
  explicit PeftConfig(Fields file);

  const Fields& file() const { return file_; }

  // "all-linear" excludes embeddings and the output head.
  bool targets(const std::string& module, bool is_embedding_or_head) const;

  // From "rank_pattern" and "alpha_pattern", if one names the module.
  std::optional<int64_t> rank_of(const std::string& module) const;
  std::optional<double> alpha_of(const std::string& module) const;

  bool uses_dora() const { return file_.get("use_dora", false); }
  bool keeps_tie() const { return file_.get("ensure_weight_tying", false); }
  bool has_lora_bias() const { return file_.get("lora_bias", false); }

  // The token ids whose rows the adapter replaces in this embedding or head.
  std::vector<int64_t> trainable_tokens(const std::string& module, bool is_input_embedding) const;

  // Refuses the variants that can be generated from and exported, but not trained further. `embeddings` names
  // the modules of the embeddings and the head, on which LoRA is one such variant.
  void require_trainable(const std::vector<std::string>& embeddings) const;

 private:
  using Matcher = std::function<bool(const std::string& module)>;

  Matcher regex_matcher(const std::string& key, const std::string& expression) const;
  Matcher selection(const std::string& key) const;
  Matcher layer_selection() const;

  Fields file_;
  Matcher targeted_, excluded_, in_layers_;
  std::vector<std::pair<Matcher, int64_t>> ranks_;
  std::vector<std::pair<Matcher, double>> alphas_;
};

// The settings of a LoRA adapter. As in PEFT, a module is named in full or by the last parts of its name.
struct Lora {
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rank_stabilized = false;
  std::vector<std::string> targets;          // If empty, every linear layer of the decoder layers.
  std::vector<std::string> modules_to_save;  // Trained in full, and saved with the adapter.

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

// If `selector`, an entry of `modules_to_save`, matches a module that contains the parameter, returns the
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
