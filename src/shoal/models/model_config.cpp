#include "shoal/models/model_config.h"

#include <map>

#include "shoal/core/strings.h"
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

void refuse_unsupported_features(const nn::Fields& file, const fs::path& folder) {
  if (file.has("quantization_config")) {
    const Json method = file.get<Json>("quantization_config");
    const bool is_named = method.is_object() && method.value("quant_method", Json()).is_string();
    reject(folder / "config.json", " has a \"quantization_config\", and weights quantized",
           is_named ? " with " + method.at("quant_method").dump() : "",
           " cannot be read; name the original model, to which generating can apply --quantize int8 or int4");
  }
  for (const std::string& name : file.get<std::vector<std::string>>("architectures", {})) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("LMHeadModel")) {
      file.refuse("architectures", "only causal language models are supported");
    }
  }
  // transformers applies these keys in every family, so ignoring them would change the result.
  if (!file.get("is_causal", true)) file.refuse("is_causal", "only causal attention is supported");
  if (file.has("attention_chunk_size"))
    file.refuse("attention_chunk_size", "chunked attention is not supported");
  if (!file.get<Json>("per_layer_config", nullptr).empty()) {
    file.refuse("per_layer_config", "settings that differ by layer are not supported");
  }
}

}  // namespace

nn::ModelConfig read_model_config(const fs::path& folder) {
  require(fs::exists(folder / "config.json"), folder,
          " has no config.json; name a Hugging Face model folder");
  nn::Fields file(folder / "config.json");
  const FamilyReader read = find_family(file);
  refuse_unsupported_features(file, folder);
  return read(file);
}

void write_model_config(const nn::ModelConfig& model, const fs::path& folder, DType dtype) {
  Json config = model.json;
  const char* name = dtype == DType::Fp32 ? "float32" : (dtype == DType::Fp16 ? "float16" : "bfloat16");
  if (config.contains("torch_dtype")) config["torch_dtype"] = name;
  config["dtype"] = name;
  config["tie_word_embeddings"] = model.tied;
  config["vocab_size"] = model.vocabulary_size;
  write_file_atomically(folder / "config.json", config.dump(2) + "\n");
}

}  // namespace shoal::models
