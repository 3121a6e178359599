#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/nn/fields.h"
#include "shoal/nn/names.h"

// The settings of a LoRA adapter, and PEFT's adapter_config.json that holds them.
namespace shoal::nn {

inline constexpr const char* kAllLinear = "all-linear";
inline constexpr const char* kTrainableTokens = "trainable_token_indices";

// Interprets an adapter_config.json for each module, following PEFT's rules.
class PeftConfig {
 public:
  // Refuses variants of LoRA that Shoal cannot compute, naming the key.
  explicit PeftConfig(Fields file);

  const Fields& file() const { return file_; }

  // `is_linear` says whether "all-linear" covers the module, as it does not embeddings and the output head.
  bool targets(const std::string& module, bool is_linear) const;

  // From "rank_pattern" and "alpha_pattern", if one names the module.
  std::optional<int64_t> rank_of(const std::string& module) const;
  std::optional<double> alpha_of(const std::string& module) const;

  bool keeps_tie() const { return file_.get("ensure_weight_tying", false); }
  bool has_lora_bias() const { return file_.get("lora_bias", false); }
  bool starts_gaussian() const { return file_.get<Json>("init_lora_weights", true) == "gaussian"; }

  // Whether the base model's bias of a module is trained.
  bool trains_bias(bool module_is_adapted) const;

  // The token ids whose rows the adapter replaces in this embedding or head.
  std::vector<int64_t> trainable_tokens(const std::string& module, bool is_input_embedding) const;
  std::vector<std::string> token_tables() const;  // The names of those, if the file gives any.

  // Refuses the variants that can be generated from and exported, but not trained.
  void check_training() const;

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
  bool uses_dora = false;
  std::vector<std::string> targets;            // If empty, every linear layer of the decoder layers.
  std::vector<std::string> target_parameters;  // Such as a router's weight or a stack of experts.
  std::vector<std::string> modules_to_save;    // Trained in full, and saved with the adapter.

  // Set if the settings come from a file, which has more of them, and more ways to select modules.
  std::shared_ptr<const PeftConfig> config;

  double scale() const { return scale_for(alpha, rank); }

  // The values for one target. One that fuses several modules has that many times the usual rank and alpha.
  int64_t rank_of(const std::string& target, int64_t fused = 1) const;
  double alpha_of(const std::string& target, int64_t fused) const;
  double scale_of(const std::string& target, int64_t fused) const {
    return scale_for(alpha_of(target, fused), rank_of(target, fused));
  }

 private:
  double scale_for(double own_alpha, int64_t own_rank) const;
};

// Whether a selector such as "q_proj" is the module's name or its last parts.
bool names_module(const std::string& selector, const std::string& module);

// If `selector`, an entry of `modules_to_save`, matches a module that contains the parameter, returns the
// selector extended to a complete name. Older PEFT releases match any suffix, so "norm" can give
// "input_layernorm". Newer releases match only complete names.
std::optional<std::string> enclosing_module(const std::string& selector, const std::string& parameter);

// Returns whether `accepts` holds for any selector, and adds those for which it does to `used`.
bool select(const std::vector<std::string>& selectors, std::set<std::string>& used,
            const std::function<bool(const std::string&)>& accepts);

struct AdapterConfig {
  Lora lora;
  std::string base_model;         // A folder, or a hub name with any "@revision"; may be empty.
  Json changes = Json::object();  // Keys that are written in place of those that `lora` gives.
};

bool is_adapter(const fs::path& folder);

// Refuses variants of LoRA that Shoal cannot compute, naming the key.
AdapterConfig read_adapter_config(const fs::path& folder);
void write_adapter_config(const fs::path& folder, const AdapterConfig& config);

// A later PEFT release may have added a key that changes the result. The settings must come from a file.
void warn_of_unknown_keys(const Lora& lora);

// Reads the settings of a new adapter from a file like adapter_config.json, or from an adapter's folder.
Lora read_new_lora(const fs::path& path);

}  // namespace shoal::nn
