#include "shoal/models/metadata.h"

#include <map>

#include "shoal/core/strings.h"
#include "shoal/io/hub/quantized/dequantize.h"
#include "shoal/io/hub/resolve.h"
#include "shoal/models/base_identity.h"
#include "shoal/models/family.h"

namespace shoal::models {
namespace {

using FamilyReader = nn::ModelConfig (*)(nn::Fields&);

FamilyReader find_family(const nn::Fields& file) {
#define SHOAL_FAMILY_ENTRY(model_type) {#model_type, families::model_type},
  const std::map<std::string, FamilyReader> readers = {SHOAL_FOR_EACH_FAMILY(SHOAL_FAMILY_ENTRY)};
#undef SHOAL_FAMILY_ENTRY
  const auto found = readers.find(file.get<std::string>("model_type"));
  if (found != readers.end()) return found->second;
  std::vector<std::string_view> known;
  known.reserve(readers.size());
  for (const auto& [model_type, reader] : readers) known.push_back(model_type);
  file.refuse("model_type", "the supported families are " + join(known));
}

void refuse_unsupported_features(const nn::Fields& file) {
  // transformers applies these keys in every family, so ignoring them would change the result.
  if (!file.get("is_causal", true)) file.refuse("is_causal", "only causal attention is supported");
  if (file.has("attention_chunk_size"))
    file.refuse("attention_chunk_size", "chunked attention is not supported");
  if (file.get<std::string>("model_type") != "gemma4_text" &&
      !file.get<Json>("per_layer_config", nullptr).empty()) {
    file.refuse("per_layer_config", "settings that differ by layer are not supported");
  }
}

}  // namespace

nn::ModelConfig read_model_config(const fs::path& folder) {
  require(fs::exists(folder / "config.json"), folder,
          " has no config.json; name a Hugging Face model folder");
  nn::Fields file(folder / "config.json");
  nn::ModelConfig model = read_family(file);
  hub::check_quantization(file.json(), file.source());
  for (const std::string& name : file.get<std::vector<std::string>>("architectures", {})) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("LMHeadModel") &&
        !(model.storage.is_wrapped && name.ends_with("ForConditionalGeneration"))) {
      file.refuse("architectures", "only causal language models are supported");
    }
  }
  return model;
}

nn::ModelConfig read_family(nn::Fields& config) {
  const FamilyReader read = find_family(config);
  refuse_unsupported_features(config);
  return read(config);
}

void write_model_config(const nn::ModelConfig& model, const fs::path& folder, DType dtype) {
  Json config = model.json;
  const char* name = dtype == DType::Fp32 ? "float32" : (dtype == DType::Fp16 ? "float16" : "bfloat16");
  const auto update = [&](Json& settings) {
    if (settings.contains("torch_dtype")) settings["torch_dtype"] = name;
    settings["dtype"] = name;
    settings.erase("quantization_config");  // Saved weights are never quantized.
    settings["tie_word_embeddings"] = model.tied;
  };
  update(config);
  Json& decoder = model.storage.is_wrapped ? config["text_config"] : config;
  update(decoder);
  decoder["vocab_size"] = model.vocabulary_size;
  write_file_atomically(folder / "config.json", config.dump(2) + "\n");
}

ModelMetadata::ModelMetadata(const ModelOptions& options, const QuantizationChoice& quantization, DType dtype)
    : folder(fetch_metadata(options.name)),
      config(read_model_config(folder)),
      tuning(Tuning(options).options) {
  config = fitted_to_adapter(config, tuning);
  const std::optional<Quantization> kind = quantization.value_or(tuning.saved_quantization);
  if (!kind) return;
  require(tuning.lora.has_value(),
          "--quantize holds a frozen base, which cannot be trained itself; add --lora-rank or --adapter, or "
          "drop --quantize");
  tuning.packed_base = {dtype, kind};
}

fs::path fetch_metadata(const std::string& name) {
  fs::path folder = hub::resolve_model(name, hub::RequiredFiles::Metadata);
  require(!nn::is_adapter(folder) || fs::exists(folder / "config.json"), name,
          " is a LoRA adapter; give its base model as --model and the adapter as --adapter");
  read_model_config(folder);
  return folder;
}

Tuning::Tuning(const ModelOptions& model) : options(model.tuning) {
  if (!model.adapter) return;
  options.lora = nn::read_adapter_config(*model.adapter).lora;
  const hub::WeightFiles& files = adapter_files.emplace(*model.adapter, nn::kAdapterStem);
  if (const auto base = BaseIdentity::recorded_in(files)) options.saved_quantization = base->quantization;
  for (const std::string& stored : files.names()) {
    options.saved_adapter[without_adapter_prefix(stored)] = files.find(stored)->shape;
  }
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
