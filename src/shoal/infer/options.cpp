#include "shoal/infer/options.h"

#include <limits>

#include "shoal/base/log.h"
#include "shoal/model/fields.h"
#include "shoal/text/tokenizer/unicode.h"

namespace shoal::infer {
namespace {

// Calls visit(name, that member of each of `options`) for every option.
template <typename Visit, typename... Options>
void for_each_option(const Visit& visit, Options&... options) {
  visit("do_sample", options.do_sample...);
  visit("temperature", options.temperature...);
  visit("top_k", options.top_k...);
  visit("top_p", options.top_p...);
  visit("min_p", options.min_p...);
  visit("repetition_penalty", options.repetition_penalty...);
  visit("seed", options.seed...);
  visit("min_new_tokens", options.min_new_tokens...);
  visit("max_new_tokens", options.max_new_tokens...);
  visit("min_length", options.min_length...);
  visit("max_length", options.max_length...);
  visit("eos_token_id", options.eos_token_id...);
  visit("ignore_eos", options.ignore_eos...);
  visit("stop_strings", options.stop_strings...);
  visit("frequency_penalty", options.frequency_penalty...);
  visit("presence_penalty", options.presence_penalty...);
  visit("logit_bias", options.logit_bias...);
  visit("top_logprobs", options.top_logprobs...);
  visit("prompt_logprobs", options.prompt_logprobs...);
}

// What else changes transformers' output, each with the value at which it does nothing.
constexpr const char* kLackingSettings = R"({
  "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "dola_layers": null, "guidance_scale": 1,
  "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": null, "encoder_repetition_penalty": 1,
  "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": null,
  "bad_words_ids": [], "force_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [],
  "sequence_bias": [], "forced_bos_token_id": null, "forced_eos_token_id": null, "watermarking_config": null,
  "token_healing": false, "max_time": null})";

}  // namespace

GenerationOptions overlay(GenerationOptions preferred, const GenerationOptions& fallback) {
  // A length given either way replaces the fallback's, whichever way that was given.
  GenerationOptions rest = fallback;
  if (preferred.min_length) rest.min_new_tokens.reset();
  if (preferred.max_length) rest.max_new_tokens.reset();
  const auto fill = [](const char*, auto& value, const auto& other) {
    if (!value) value = other;
  };
  for_each_option(fill, preferred, rest);
  return preferred;
}

void check_options(const GenerationOptions& options, const std::function<std::string(std::string)>& name_of) {
  const auto within = [&](const char* name, const auto& value, double least, double most) {
    if (value && !(*value >= least && *value <= most)) {
      reject(name_of(name), " is ", *value, ", but it must be from ", least, " to ",
             static_cast<int64_t>(most));
    }
  };
  constexpr double kMost = std::numeric_limits<int32_t>::max();
  within("temperature", options.temperature, 0, 1000);
  within("top_k", options.top_k, -1, kMost);
  within("top_p", options.top_p, 0, 1);
  within("min_p", options.min_p, 0, 1);
  within("repetition_penalty", options.repetition_penalty, 0.001, 1000);
  within("min_new_tokens", options.min_new_tokens, 0, kMost);
  within("max_new_tokens", options.max_new_tokens, 1, kMost);
  within("min_length", options.min_length, 0, kMost);
  within("max_length", options.max_length, 1, kMost);
  within("frequency_penalty", options.frequency_penalty, -2, 2);
  within("presence_penalty", options.presence_penalty, -2, 2);
  within("top_logprobs", options.top_logprobs, 0, kMostTopLogprobs);
  for (const auto& [token, bias] : options.logit_bias.value_or(std::map<std::string, double>())) {
    within("logit_bias", std::optional(bias), -100, 100);
  }
  for (const std::string& stop : options.stop_strings.value_or(std::vector<std::string>())) {
    require(!stop.empty() && text::find_invalid_utf8(stop) == std::string::npos, name_of("stop_strings"),
            " has a string that is empty or not UTF-8; remove it");
  }
}

bool is_option(std::string_view key) {
  bool found = false;
  for_each_option([&](const char* name) { found |= key == name; });
  return found;
}

GenerationOptions read_options(const Json& object, const std::string& source) {
  Json listed = object;
  for (const char* key : {"eos_token_id", "stop_strings"}) {
    if (object.contains(key) && !object[key].is_null() && !object[key].is_array()) {
      listed[key] = Json::array({object[key]});
    }
  }
  const model::Fields fields(std::move(listed), source);
  GenerationOptions options;
  const auto read = [&]<typename Value>(const char* name, std::optional<Value>& value) {
    value = fields.find<Value>(name);
  };
  for_each_option(read, options);
  check_options(options, [&](const std::string& name) { return concat(source, ": \"", name, "\""); });
  return options;
}

GenerationOptions read_model_defaults(const fs::path& folder) {
  fs::path path = folder / "generation_config.json";
  if (!fs::exists(path)) path = folder / "config.json";
  const model::Fields file(path);
  const Json lacking = Json::parse(kLackingSettings);
  for (const auto& setting : lacking.items()) {
    if (file.has(setting.key()) && file.json()[setting.key()] != setting.value()) {
      log_warning(path, " sets \"", setting.key(),
                  "\", which Shoal lacks, so the output may differ from transformers'");
    }
  }
  return read_options(file.json(), file.source());
}

}  // namespace shoal::infer
