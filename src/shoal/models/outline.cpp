#include "shoal/models/outline.h"

#include "shoal/io/hub/resolve.h"
#include "shoal/nn/peft_config.h"

namespace shoal::models {

Outline::Outline(const ModelOptions& options)
    : folder(fetch_metadata(options.name)),
      config(read_model_config(folder)),
      tuning(Tuning(options).options) {
  if (!options.adapter) return;
  const nn::Names& names = config.names;
  std::vector<std::string> tables = {nn::module_of(names.embedding_weight()), nn::kHeadModule};
  if (config.learned_positions) tables.push_back(names.root + config.learned_positions->name);
  tuning.lora->saved->require_trainable(tables);
  config = fitted_to_adapter(config, tuning);
}

fs::path fetch_metadata(const std::string& name) {
  fs::path folder = hub::resolve_model(name, hub::RequiredFiles::Metadata);
  require(!nn::is_adapter(folder) || fs::exists(folder / "config.json"), name,
          " is a LoRA adapter; give its base model as --model and the adapter as --adapter");
  read_model_config(folder);
  return folder;
}

std::string replaced_name(std::string adapter_tensor) {
  if (!adapter_tensor.starts_with(nn::kAdapterPrefix) || nn::is_lora_tensor(adapter_tensor)) return "";
  // When PEFT saves the embedding layers, it saves all that its wrappers around them hold.
  for (const char* wrapper : {nn::kTokenBaseLayer, nn::kBaseLayer, ".modules_to_save", ".original_module"}) {
    const size_t found = adapter_tensor.find(wrapper);
    if (found != std::string::npos) adapter_tensor.erase(found, std::strlen(wrapper));
  }
  return adapter_tensor.substr(std::strlen(nn::kAdapterPrefix));
}

Tuning::Tuning(const ModelOptions& model) : options(model.tuning) {
  if (!model.adapter) return;
  options.lora = nn::read_adapter_config(*model.adapter).lora;
  const hub::WeightFiles& files = adapter_files.emplace(*model.adapter, nn::kAdapterStem);
  for (const std::string& stored : files.names()) {
    const std::string name = replaced_name(stored);
    if (!name.empty()) options.replaced[name] = files.find(stored)->shape;
  }
}

bool unties(const nn::TuningOptions& tuning, const nn::Names& names) {
  if (!tuning.lora || !tuning.lora->saved || tuning.lora->saved->keeps_tie()) return false;
  const nn::Lora& lora = *tuning.lora;
  return std::ranges::any_of(std::array<std::string, 2>{names.embedding_weight(), nn::kHeadName},
                             [&](const std::string& table) {
                               const auto trains_it = [&](const std::string& selector) {
                                 return nn::enclosing_module(selector, table).has_value();
                               };
                               return lora.saved->targets(nn::module_of(table), /*is_table=*/true) ||
                                      std::ranges::any_of(lora.trained_whole, trains_it);
                             });
}

nn::ModelConfig fitted_to_adapter(nn::ModelConfig config, const nn::TuningOptions& tuning) {
  if (unties(tuning, config.names)) config.tied = false;
  for (const std::string& table : {std::string(nn::kHeadName), config.names.embedding_weight()}) {
    const auto found = tuning.replaced.find(table);
    if (found == tuning.replaced.end()) continue;
    const std::vector<int64_t>& shape = found->second;
    if (shape.size() == 2 && shape[0] > 0 && shape[1] == config.embedding_size)
      config.vocabulary_size = shape[0];
  }
  return config;
}

tensor_parallel::Plan plan_split(const nn::ModelConfig& config, int ranks,
                                 const config::PartitionRules& rules, bool quiet) {
  if (ranks == 1) return {};
  const nn::Decoder unsplit(config, {});
  return {unsplit.parameters().specs(),
          unsplit.describe().regions,
          {ranks, rules, config.model_type, config.json, quiet}};
}

}  // namespace shoal::models
