#include "shoal/nn/lora.h"

#include <cmath>

#include "shoal/core/strings.h"
#include "shoal/io/hub/resolve.h"
#include "shoal/io/hub/weights.h"
#include "shoal/io/text/tokenizer/pattern.h"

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

std::string read_base_model(const fs::path& folder, const Fields& file) {
  // As in transformers, a model in the adapter's own folder takes precedence.
  const bool has_weights =
      fs::exists(folder / "model.safetensors") || fs::exists(folder / hub::weight_index_name());
  if (has_weights && fs::exists(folder / "config.json")) return folder;
  const auto name = file.get<std::string>("base_model_name_or_path", "");
  const bool is_pinned = file.has("revision") && hub::parse_model_name(name) && !fs::is_directory(name);
  return is_pinned ? concat(name, "@", file.get<std::string>("revision")) : name;
}

Json describe_new_adapter(const Lora& lora) {
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"r", lora.rank},
          {"lora_alpha", lora.alpha},
          {"lora_dropout", lora.dropout},
          {"use_rslora", lora.rank_stabilized},
          {"bias", "none"},
          {"target_modules", lora.targets.empty() ? Json("all-linear") : Json(lora.targets)}};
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

bool PeftConfig::targets(const std::string& module, bool is_embedding_or_head) const {
  if (excluded_(module)) return false;
  const Json selectors = file_.get<Json>("target_modules", nullptr);
  if (selectors == "all-linear") return !is_embedding_or_head;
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
  const Fields embeddings = object_at(file_, kKey);
  for (const auto& [embedding, ids] : embeddings.json().items()) {
    if (module.ends_with(embedding)) return embeddings.get<std::vector<int64_t>>(embedding);
  }
  return {};
}

void PeftConfig::require_trainable(const std::vector<std::string>& embeddings) const {
  constexpr const char* kWhy =
      "such an adapter cannot be trained further; merge it with `shoal export`, and train the result";
  for (const char* key : {"use_dora", "lora_bias", "trainable_token_indices", "target_parameters"}) {
    if (is_set(file_, key)) file_.refuse(key, kWhy);
  }
  if (file_.get<std::string>("bias", "none") != "none") file_.refuse("bias", kWhy);
  for (const std::string& embedding : embeddings) {
    if (targets(embedding, /*is_embedding_or_head=*/true))
      file_.refuse("target_modules", concat("it adapts ", embedding, ", and ", kWhy));
  }
}

int64_t Lora::rank_of(const std::string& module) const {
  return saved ? saved->rank_of(module).value_or(rank) : rank;
}

double Lora::scale_of(const std::string& module) const {
  return scale_of(saved ? saved->alpha_of(module).value_or(alpha) : alpha, rank_of(module));
}

double Lora::scale_of(double module_alpha, int64_t module_rank) const {
  return module_alpha / (rank_stabilized ? std::sqrt(module_rank) : static_cast<double>(module_rank));
}

bool names_module(const std::string& selector, const std::string& module) {
  return ("." + module).ends_with("." + selector);
}

std::optional<std::string> enclosing_module(const std::string& selector, const std::string& parameter) {
  const size_t found = parameter.find(selector + ".");
  if (found == std::string::npos) return std::nullopt;
  const size_t start = ("." + parameter).rfind('.', found);
  return parameter.substr(start, found + selector.size() - start);
}

bool is_adapter(const fs::path& folder) { return fs::exists(folder / kAdapterConfig); }

AdapterConfig read_adapter_config(const fs::path& folder) {
  require(is_adapter(folder), folder, " has no ", kAdapterConfig, "; name a PEFT adapter folder");
  const auto saved = std::make_shared<const PeftConfig>(Fields(folder / kAdapterConfig));
  const Fields& file = saved->file();
  const bool lists_targets = file.get<Json>("target_modules", nullptr).is_array();
  return {.lora = {.rank = file.size("r"),
                   .alpha = file.get<double>("lora_alpha"),
                   .dropout = file.probability("lora_dropout", 0),
                   .rank_stabilized = file.get("use_rslora", false),
                   .targets = lists_targets ? file.get<std::vector<std::string>>("target_modules")
                                            : std::vector<std::string>(),
                   .modules_to_save = file.get<std::vector<std::string>>("modules_to_save", {}),
                   .saved = saved},
          .base_model = read_base_model(folder, file),
          .keeps_tie = saved->keeps_tie()};
}

void write_adapter_config(const fs::path& folder, const AdapterConfig& config) {
  Json json = config.lora.saved ? config.lora.saved->file().json() : describe_new_adapter(config.lora);
  json["modules_to_save"] = config.lora.modules_to_save.empty() ? Json() : Json(config.lora.modules_to_save);
  // A local base model is recorded by its absolute path, which never parses as a hub name.
  const std::optional<hub::ModelName> on_hub = hub::parse_model_name(config.base_model);
  json["base_model_name_or_path"] = on_hub ? on_hub->repository : config.base_model;
  json["revision"] = on_hub ? Json(on_hub->revision) : Json();
  if (config.keeps_tie) json["ensure_weight_tying"] = true;  // Older PEFT releases lack the key.
  write_file_atomically(folder / kAdapterConfig, json.dump(2) + "\n");
}

}  // namespace shoal::nn
