#include "shoal/training/trainer/result_files.h"

#include <algorithm>

#include "shoal/core/log.h"

namespace shoal::trainer {
namespace {

// Adds the token to eos_token_id. A base model's settings have the token that ends a document, but not the
// one that ends a turn.
void stop_at(int32_t token, const models::Model& model, models::AuxiliaryFiles& auxiliary_files) {
  constexpr const char* kFile = "generation_config.json";
  Json settings = Json::object();
  if (auxiliary_files.contains(kFile)) {
    settings = parse_json(auxiliary_files[kFile], concat(model.folder() / kFile));
    require(settings.is_object(), model.folder() / kFile, " must hold a JSON object");
  } else {
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature",
                            "top_k", "top_p", "repetition_penalty", "min_length", "max_length"}) {
      if (model.config().json.contains(key)) settings[key] = model.config().json[key];
    }
  }
  Json& ends = settings["eos_token_id"];
  if (ends.is_primitive()) ends = ends.is_null() ? Json::array() : Json::array({ends});
  if (!ends.is_array() || std::find(ends.begin(), ends.end(), token) != ends.end()) return;
  ends.push_back(token);
  auxiliary_files[kFile] = settings.dump(2) + "\n";
  log_info("The rows end with token ", token, ", so it joins eos_token_id in the result's ", kFile);
}

}  // namespace

models::AuxiliaryFiles result_auxiliary_files(const models::Model& model, const RowOptions& rows,
                                              const data::Dataset& data) {
  models::AuxiliaryFiles auxiliary_files = model.auxiliary_files();
  if (rows.chat_template) {
    // Loaders would prefer the model's other templates, for some requests or for all.
    std::erase_if(auxiliary_files, [](const auto& file) { return models::is_chat_template(file.first); });
    auxiliary_files[models::kChatTemplate] = read_text_file(*rows.chat_template);
  }
  for (const int32_t token : data.end_tokens()) stop_at(token, model, auxiliary_files);
  return auxiliary_files;
}

}  // namespace shoal::trainer
