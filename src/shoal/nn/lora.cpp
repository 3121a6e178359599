#include "shoal/nn/lora.h"

#include <cmath>

#include "shoal/io/hub/model_name.h"
#include "shoal/io/hub/weights.h"
#include "shoal/nn/peft_config.h"

namespace shoal::nn {
namespace {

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
                   .trained_whole = file.get<std::vector<std::string>>("modules_to_save", {}),
                   .saved = saved},
          .base_model = read_base_model(folder, file),
          .keeps_tie = saved->keeps_tie()};
}

void write_adapter_config(const fs::path& folder, const AdapterConfig& config) {
  Json json = config.lora.saved ? config.lora.saved->file().json() : describe_new_adapter(config.lora);
  json["modules_to_save"] = config.lora.trained_whole.empty() ? Json() : Json(config.lora.trained_whole);
  // A local base model is recorded by its absolute path, which never parses as a hub name.
  const std::optional<hub::ModelName> on_hub = hub::parse_model_name(config.base_model);
  json["base_model_name_or_path"] = on_hub ? on_hub->repository : config.base_model;
  json["revision"] = on_hub ? Json(on_hub->revision) : Json();
  if (config.keeps_tie) json["ensure_weight_tying"] = true;  // Older PEFT releases lack the key.
  write_file_atomically(folder / kAdapterConfig, json.dump(2) + "\n");
}

}  // namespace shoal::nn
