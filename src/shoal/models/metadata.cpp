#include "shoal/models/metadata.h"

#include <map>

#include "shoal/core/strings.h"
#include "shoal/io/hub/resolve.h"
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
  if (file.has("quantization_config")) {
    const Json method = file.get<Json>("quantization_config");
    const bool is_named = method.is_object() && method.value("quant_method", Json()).is_string();
    reject(file.source(), " has a \"quantization_config\", and weights quantized",
           is_named ? " with " + method.at("quant_method").dump() : "",
           " cannot be read; name the original model, to which generating can apply --quantize int8 or int4");
  }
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
    settings["tie_word_embeddings"] = model.tied;
  };
  update(config);
  Json& decoder = model.storage.is_wrapped ? config["text_config"] : config;
  update(decoder);
  decoder["vocab_size"] = model.vocabulary_size;
  write_file_atomically(folder / "config.json", config.dump(2) + "\n");
}

ModelMetadata::ModelMetadata(const ModelOptions& options)
    : folder(fetch_metadata(options.name)),
      config(read_model_config(folder)),
      tuning(Tuning(options).options) {
  if (!options.adapter) return;
  const nn::Names& names = config.names;
  std::vector<std::string> embeddings = {nn::module_of(names.embedding_weight()), nn::kHeadModule};
  if (config.learned_positions) embeddings.push_back(names.root + config.learned_positions->name);
  tuning.lora->saved->require_trainable(embeddings);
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
  return std::ranges::any_of(
      std::array<std::string, 2>{names.embedding_weight(), nn::kHeadName}, [&](const std::string& matrix) {
        const auto trains_it = [&](const std::string& selector) {
          return nn::enclosing_module(selector, matrix).has_value();
        };
        return lora.saved->targets(nn::module_of(matrix), /*is_embedding_or_head=*/true) ||
               std::ranges::any_of(lora.modules_to_save, trains_it);
      });
}

nn::ModelConfig fitted_to_adapter(nn::ModelConfig config, const nn::TuningOptions& tuning) {
  if (unties(tuning, config.names)) config.tied = false;
  for (const std::string& matrix : {std::string(nn::kHeadName), config.names.embedding_weight()}) {
    const auto found = tuning.replaced.find(matrix);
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
