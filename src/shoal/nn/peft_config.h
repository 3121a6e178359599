#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shoal/nn/fields.h"

namespace shoal::nn {

// Interprets a saved adapter's adapter_config.json for each module, following PEFT's rules.
class PeftConfig {
 public:
  // Refuses variants of LoRA that Shoal cannot compute, naming the key.
  explicit PeftConfig(Fields file);

  const Fields& file() const { return file_; }

  // `is_table` is true for embeddings and the output head, which "all-linear" excludes.
  bool targets(const std::string& module, bool is_table) const;

  // From "rank_pattern" and "alpha_pattern", if one names the module.
  std::optional<int64_t> rank_of(const std::string& module) const;
  std::optional<double> alpha_of(const std::string& module) const;

  bool uses_dora() const { return file_.get("use_dora", false); }
  bool keeps_tie() const { return file_.get("ensure_weight_tying", false); }
  bool has_lora_bias() const { return file_.get("lora_bias", false); }

  // The token ids whose rows the adapter replaces in this embedding or head.
  std::vector<int64_t> trainable_tokens(const std::string& module, bool is_input_embedding) const;

  // Refuses the variants that can be generated from and exported, but not trained further.
  void require_trainable(const std::vector<std::string>& tables) const;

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

}  // namespace shoal::nn
