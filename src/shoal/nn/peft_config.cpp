#include "shoal/nn/peft_config.h"

#include "shoal/core/strings.h"
#include "shoal/io/text/tokenizer/pattern.h"
#include "shoal/nn/lora.h"

namespace shoal::nn {
namespace {

bool is_set(const Fields& file, const std::string& key) {
  const Json value = file.get<Json>(key, nullptr);
  return value.is_boolean() ? value.get<bool>() : !value.empty();
}

void refuse_variants(const Fields& file) {
  if (file.get<std::string>("peft_type") != "LORA") file.refuse("peft_type", "only LORA is supported");
  for (const char* key : {"use_qalora", "use_bdlora", "layer_replication", "alora_invocation_tokens",
                          "arrow_config", "velora_config", "monteclora_config", "kasa_config"}) {
    if (is_set(file, key)) file.refuse(key, "that variant of LoRA is not supported; merge it with PEFT");
  }
  // Some initializations, such as PiSSA, also change the base weights each time the adapter is loaded.
  const auto start = file.get<Json>("init_lora_weights", true);
  if (!start.is_boolean() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    file.refuse("init_lora_weights", "that changes the base weights; convert it to plain LoRA with PEFT");
  }
}

// PEFT accepts a single value wherever it accepts a list.
template <typename Item>
std::vector<Item> one_or_more(const Fields& file, const std::string& key) {
  if (!file.has(key) || file.json()[key].is_array()) return file.get<std::vector<Item>>(key, {});
  return {file.get<Item>(key)};
}

Fields object_at(const Fields& file, const std::string& key) {
  return {file.get<Json>(key, Json::object()), concat(file.source(), ": \"", key, "\"")};
}

template <typename Matcher, typename Value>
std::optional<Value> first_match(const std::vector<std::pair<Matcher, Value>>& patterns,
                                 const std::string& module) {
  for (const auto& [matches, value] : patterns) {
    if (matches(module)) return value;
  }
  return std::nullopt;
}

}  // namespace

PeftConfig::PeftConfig(Fields file) : file_(std::move(file)) {
  refuse_variants(file_);
  require(file_.has("target_modules") || file_.has("target_parameters"), file_.source(),
          " has no \"target_modules\"; add it");
  targeted_ = selection("target_modules");
  excluded_ = selection("exclude_modules");
  in_layers_ = layer_selection();
  const auto ending_in = [&](const std::string& key, const std::string& expression) {
    return regex_matcher(key, concat("(?:.*\\.)?(?:", expression, ")"));
  };
  const Fields ranks = object_at(file_, "rank_pattern");
  for (const auto& [pattern, rank] : ranks.json().items()) {
    ranks_.emplace_back(ending_in("rank_pattern", pattern), ranks.size(pattern));
  }
  const Fields alphas = object_at(file_, "alpha_pattern");
  for (const auto& [pattern, alpha] : alphas.json().items()) {
    alphas_.emplace_back(ending_in("alpha_pattern", pattern), alphas.get<double>(pattern));
  }
}

PeftConfig::Matcher PeftConfig::regex_matcher(const std::string& key, const std::string& expression) const {
  try {
    return [pattern = text::regex_pattern(concat("\\A(?:", expression, ")\\z"))](const std::string& module) {
      bool found = false;
      pattern(module, [&](text::Range /*match*/) { found = true; });
      return found;
    };
  } catch (const InputError& error) {
    file_.refuse(key, error.what());
  }
}

// A string is a regular expression for the whole name, and a list holds names or their last parts.
PeftConfig::Matcher PeftConfig::selection(const std::string& key) const {
  if (file_.get<Json>(key, nullptr).is_string()) return regex_matcher(key, file_.get<std::string>(key));
  return [selectors = file_.get<std::vector<std::string>>(key, {})](const std::string& module) {
    return std::ranges::any_of(selectors,
                               [&](const std::string& selector) { return names_module(selector, module); });
  };
}

PeftConfig::Matcher PeftConfig::layer_selection() const {
  const std::vector<int64_t> layers = one_or_more<int64_t>(file_, "layers_to_transform");
  if (layers.empty()) return nullptr;
  // The layer's index follows one of these names. If there are none, it is the first number in the name.
  const std::vector<std::string> lists = one_or_more<std::string>(file_, "layers_pattern");
  const std::string before = lists.empty() ? "\\D*" : concat("(?:.*\\.)?(?:", join(lists, "|"), ")");
  return regex_matcher("layers_pattern", concat(before, "\\.(?:", join(layers, "|"), ")\\..*"));
}

bool PeftConfig::targets(const std::string& module, bool is_table) const {
  if (excluded_(module)) return false;
  const Json selectors = file_.get<Json>("target_modules", nullptr);
  if (selectors == "all-linear") return !is_table;
  const bool is_named_in_full = std::find(selectors.begin(), selectors.end(), module) != selectors.end();
  return is_named_in_full || (targeted_(module) && (!in_layers_ || in_layers_(module)));
}

std::optional<int64_t> PeftConfig::rank_of(const std::string& module) const {
  return first_match(ranks_, module);
}

std::optional<double> PeftConfig::alpha_of(const std::string& module) const {
  return first_match(alphas_, module);
}

// A list applies to the input embedding. An object has a list for each embedding or head.
std::vector<int64_t> PeftConfig::trainable_tokens(const std::string& module, bool is_input_embedding) const {
  constexpr const char* kKey = "trainable_token_indices";
  if (!file_.get<Json>(kKey, nullptr).is_object()) {
    return is_input_embedding ? file_.get<std::vector<int64_t>>(kKey, {}) : std::vector<int64_t>();
  }
  const Fields tables = object_at(file_, kKey);
  for (const auto& [table, ids] : tables.json().items()) {
    if (module.ends_with(table)) return tables.get<std::vector<int64_t>>(table);
  }
  return {};
}

void PeftConfig::require_trainable(const std::vector<std::string>& tables) const {
  constexpr const char* kWhy =
      "such an adapter cannot be trained further; merge it with `shoal export`, and train the result";
  for (const char* key : {"use_dora", "lora_bias", "trainable_token_indices", "target_parameters"}) {
    if (is_set(file_, key)) file_.refuse(key, kWhy);
  }
  if (file_.get<std::string>("bias", "none") != "none") file_.refuse("bias", kWhy);
  for (const std::string& table : tables) {
    if (targets(table, /*is_table=*/true))
      file_.refuse("target_modules", concat("it adapts ", table, ", and ", kWhy));
  }
}

}  // namespace shoal::nn
