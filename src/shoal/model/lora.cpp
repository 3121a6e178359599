#include "shoal/model/lora.h"

#include <cmath>

#include "shoal/model/fields.h"

namespace shoal::model {
namespace {

bool is_set(const Json& value) { return value.is_boolean() ? value.get<bool>() : !value.empty(); }

void refuse_variants(const Fields& config) {
  if (config.get<std::string>("peft_type") != "LORA") config.refuse("peft_type", "only LORA is supported");
  if (config.get<std::string>("bias", "none") != "none") config.refuse("bias", "only none is supported");
  for (const char* key : {"use_dora", "use_qalora", "use_bdlora", "lora_bias", "rank_pattern",
                          "alpha_pattern", "exclude_modules", "layers_to_transform", "layer_replication",
                          "target_parameters", "trainable_token_indices", "alora_invocation_tokens",
                          "arrow_config", "velora_config", "monteclora_config", "kasa_config"}) {
    if (is_set(config.get<Json>(key, nullptr))) {
      config.refuse(key, "only plain LoRA is supported; merge it with PEFT");
    }
  }
  // Some ways to start an adapter, such as PiSSA, also change the base weights each time it is loaded.
  const auto start = config.get<Json>("init_lora_weights", true);
  if (!start.is_boolean() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    config.refuse("init_lora_weights", "that changes the base weights; convert it to plain LoRA with PEFT");
  }
}

std::vector<std::string> read_targets(const Fields& config) {
  const auto targets = config.get<Json>("target_modules");
  if (targets == "all-linear") return {};
  if (!targets.is_array()) config.refuse("target_modules", "patterns are not supported; list the modules");
  return config.get<std::vector<std::string>>("target_modules");
}

}  // namespace

double Lora::scale() const { return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank)); }

bool is_adapter(const fs::path& folder) { return fs::exists(folder / kAdapterConfig); }

AdapterConfig read_adapter_config(const fs::path& folder) {
  require(is_adapter(folder), folder, " has no ", kAdapterConfig, "; name a PEFT adapter folder");
  const Fields config(folder / kAdapterConfig);
  refuse_variants(config);
  return {.lora = {.rank = config.size("r"),
                   .alpha = config.get<double>("lora_alpha"),
                   .dropout = config.get("lora_dropout", 0.0),
                   .rank_stabilized = config.get("use_rslora", false),
                   .targets = read_targets(config),
                   .trained_whole = config.get<std::vector<std::string>>("modules_to_save", {})},
          .base_model = config.get<std::string>("base_model_name_or_path", ""),
          .keeps_tie = config.get("ensure_weight_tying", false)};
}

void write_adapter_config(const fs::path& folder, const AdapterConfig& config) {
  const Lora& lora = config.lora;
  Json json = {{"peft_type", "LORA"},
               {"task_type", "CAUSAL_LM"},
               {"base_model_name_or_path", config.base_model},
               {"r", lora.rank},
               {"lora_alpha", lora.alpha},
               {"lora_dropout", lora.dropout},
               {"use_rslora", lora.rank_stabilized},
               {"bias", "none"},
               {"target_modules", lora.targets.empty() ? Json("all-linear") : Json(lora.targets)},
               {"modules_to_save", lora.trained_whole.empty() ? Json() : Json(lora.trained_whole)}};
  if (config.keeps_tie) json["ensure_weight_tying"] = true;  // Older PEFT releases lack the key.
  write_file_atomically(folder / kAdapterConfig, json.dump(2) + "\n");
}

}  // namespace shoal::model
