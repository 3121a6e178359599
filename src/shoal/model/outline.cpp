#include "shoal/model/outline.h"

#include "shoal/hub/resolve.h"

namespace shoal::model {

Outline::Outline(const ModelOptions& options)
    : folder(fetch_metadata(options.name)),
      config(read_model_config(folder)),
      tuning(settle_tuning(options)) {}

fs::path fetch_metadata(const std::string& name) {
  fs::path folder = hub::resolve_model(name, hub::Needs::Metadata);
  require(!is_adapter(folder) || fs::exists(folder / "config.json"), name,
          " is a LoRA adapter; give its base model as --model and the adapter as --adapter");
  check_supported(folder);
  return folder;
}

Tuning settle_tuning(const ModelOptions& options) {
  Tuning tuning = options.tuning;
  if (options.adapter) tuning.lora = read_adapter_config(*options.adapter).lora;
  return tuning;
}

tensor_parallel::Plan plan_split(const ModelConfig& config, int ranks, const config::PartitionRules& rules,
                                 bool quiet) {
  if (ranks == 1) return {};
  const tensor_parallel::Request request{
      ranks,
      rules,
      config.model_type,
      config.json,
      {config.query_heads, config.key_heads, config.head_size, config.structure.interleaved_qkv},
      quiet};
  return {Decoder(config, {}).parameters().specs(), request};
}

}  // namespace shoal::model
