#include "shoal/training/trainer/result_companions.h"

#include <algorithm>

#include "shoal/core/log.h"

namespace shoal::trainer {
namespace {

// A base model's settings know the token that ends a document, but not the one that ends a turn.
void stop_at(int32_t token, const models::Model& model, models::Companions& companions) {
  constexpr const char* kFile = "generation_config.json";
  Json settings = Json::object();
  if (companions.contains(kFile)) {
    settings = parse_json(companions[kFile], concat(model.folder() / kFile));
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
  companions[kFile] = settings.dump(2) + "\n";
  log_info("The rows end with token ", token, ", so it joins eos_token_id in the result's ", kFile);
}

}  // namespace

models::Companions result_companions(const models::Model& model, const RowOptions& rows,
                                     const data::Dataset& data) {
  models::Companions companions = model.companions();
  if (rows.chat_template) {
    // Loaders would prefer the model's other templates, for some requests or for all.
    std::erase_if(companions, [](const auto& file) { return models::is_chat_template(file.first); });
    companions[models::kChatTemplate] = read_text_file(*rows.chat_template);
  }
  for (const int32_t token : data.end_tokens()) stop_at(token, model, companions);
  return companions;
}

}  // namespace shoal::trainer
