#include "shoal/serve/openai.h"

#include <algorithm>
#include <iomanip>
#include <random>

#include "shoal/data/fields.h"
#include "shoal/text/tokenizer/unicode.h"

namespace shoal::serve {
namespace {

constexpr int64_t kMostTokens = INT32_MAX;

// What else would change the reply, at OpenAI or in vLLM, each with the value at which it does nothing.
const Json& unsupported_fields() {
  static const Json fields = Json::parse(R"({
    "response_format": {"type": "text"}, "best_of": 1, "suffix": "", "functions": [], "function_call": "none",
    "modalities": ["text"], "audio": null, "web_search_options": null, "reasoning_effort": null,
    "chat_template": null, "add_generation_prompt": true, "continue_final_message": false, "documents": [],
    "guided_json": null, "guided_regex": null, "guided_choice": null, "guided_grammar": null, "grammar": null,
    "structured_outputs": null, "allowed_token_ids": null, "bad_words": [], "use_beam_search": false,
    "truncate_prompt_tokens": null, "prompt_logprobs": null, "skip_special_tokens": false,
    "include_stop_str_in_output": false})");
  return fields;
}

void refuse_unsupported(const Body& body) {
  for (const auto& [name, neutral] : unsupported_fields().get_ref<const Json::object_t&>()) {
    const Json* value = body.find(name.c_str());
    if (value != nullptr && *value != neutral) {
      body.refuse(name.c_str(), "that is not supported; leave it out");
    }
  }
}

std::vector<std::string> read_stops(const Body& body) {
  const Json& given = body.get("stop");
  const Json stops = given.is_array() ? given : Json::array({given});
  const auto is_text = [](const Json& stop) { return stop.is_string() && stop != ""; };
  if (!std::all_of(stops.begin(), stops.end(), is_text)) {
    body.refuse("stop", "it must be a string or a list of strings, and none may be empty");
  }
  return stops;
}

std::map<std::string, double> read_biases(const Body& body) {
  const Json& biases = body.get("logit_bias");
  const auto is_bias = [](const Json& bias) {
    return bias.is_number() && std::abs(bias.get<double>()) <= 100;
  };
  if (!biases.is_object() || !std::all_of(biases.begin(), biases.end(), is_bias)) {
    body.refuse("logit_bias", "it must map token ids to numbers from -100 to 100");
  }
  return biases;
}

// `stop_token_ids` are end tokens besides the model's, and `ignore_eos` spares them.
void read_end_tokens(const Body& body, const ServedModel& model, infer::GenerationOptions& options) {
  constexpr size_t kMostIds = 1024;
  options.ignore_eos = body.flag("ignore_eos");
  if (body.find("stop_token_ids") == nullptr) return;
  const std::vector<int32_t> given = data::integers_field(body.json(), "stop_token_ids");
  if (given.size() > kMostIds) body.refuse("stop_token_ids", concat("it takes at most ", kMostIds, " ids"));
  std::vector<int64_t> ends;
  if (!*options.ignore_eos) ends = model.engine.defaults.eos_token_id.value_or(ends);
  std::erase_if(ends, [&](int64_t id) { return id < 0 || id >= model.engine.model.vocabulary_size; });
  ends.insert(ends.end(), given.begin(), given.end());
  options.eos_token_id = std::move(ends);
  options.ignore_eos = false;
}

bool read_streams_usage(const Body& body) {
  const Json* options = body.find("stream_options");
  if (options == nullptr) return false;
  const Json* usage = data::find_field(*options, "include_usage");
  if (!options->is_object() || (usage != nullptr && !usage->is_boolean())) {
    body.refuse("stream_options", R"(it must be an object, as in {"include_usage": true})");
  }
  return usage != nullptr && usage->get<bool>();
}

void require_model(const ServedModel& model, const std::string& name) {
  if (name == model.name) return;
  throw ApiError(404, concat("this server has only the model \"", model.name, '"'), "model",
                 "model_not_found");
}

}  // namespace

infer::GenerationOptions read_openai_options(const Body& body, const ServedModel& model) {
  if (const Json* name = body.find("model")) {
    if (!name->is_string()) body.refuse("model", "it must be a string");
    require_model(model, *name);
  }
  refuse_unsupported(body);
  infer::GenerationOptions options{
      .do_sample = true,
      .temperature = body.number("temperature", 0, 2),
      .top_k = body.integer("top_k", -1, kMostTokens).value_or(model.engine.defaults.top_k.value_or(0)),
      .top_p = body.number("top_p", 0, 1),
      .min_p = body.number("min_p", 0, 1),
      .repetition_penalty = body.number("repetition_penalty", 0.001, 1000),
      .seed = body.integer("seed", INT64_MIN, INT64_MAX),
      .min_new_tokens = body.integer("min_tokens", 0, kMostTokens),
      .frequency_penalty = body.number("frequency_penalty", -2, 2),
      .presence_penalty = body.number("presence_penalty", -2, 2)};
  if (body.find("stop") != nullptr) options.stop_strings = read_stops(body);
  if (body.find("logit_bias") != nullptr) options.logit_bias = read_biases(body);
  require_few_stops(options);
  read_end_tokens(body, model, options);
  return options;
}

int64_t read_sample_count(const Body& body, const ServedModel& model, int64_t prompts) {
  constexpr int64_t kMostSamples = 128;
  const int64_t count = body.integer("n", 1, kMostSamples).value_or(1);
  require_few_sequences(model, count * prompts);
  return count;
}

std::optional<int64_t> read_max_tokens(const Body& body, int64_t least) {
  constexpr const char* kNewerName = "max_completion_tokens";
  return body.integer(body.find(kNewerName) != nullptr ? kNewerName : "max_tokens", least, kMostTokens);
}

std::string new_id(std::string_view prefix) {
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 | std::random_device()());
  return concat(prefix, std::hex, std::setfill('0'), std::setw(16), random());
}

std::string spell_token(const ServedModel& model, int32_t token) {
  const std::optional<text::Tokenizer>& tokenizer = model.engine.tokenizer;
  if (!tokenizer || !tokenizer->has_token(token)) return concat("token_id:", token);
  std::string bytes = tokenizer->bytes_of(token);
  if (text::find_invalid_utf8(bytes) == std::string::npos) return bytes;
  std::string spelling = "bytes:";
  for (const uint8_t byte : bytes) spelling += concat("\\x", std::hex, byte / 16, byte % 16);
  return spelling;
}

OpenAiFormat::OpenAiFormat(const Names& names, const Body& body, const ServedModel& model)
    : names_(names), model_(model), id_(new_id(names.id_prefix)), streams_usage_(read_streams_usage(body)) {}

Json OpenAiFormat::envelope(const char* object, Json choices) const {
  return {{"id", id_},           {"object", object},
          {"created", created_}, {"model", model_.name},
          {"usage", nullptr},    {"choices", std::move(choices)}};
}

Json OpenAiFormat::usage() const {
  return {{"prompt_tokens", prompt_tokens_},
          {"completion_tokens", completion_tokens_},
          {"total_tokens", prompt_tokens_ + completion_tokens_}};
}

Json OpenAiFormat::event(Json piece) const { return envelope(names_.event, Json::array({std::move(piece)})); }

Json OpenAiFormat::last_event() const {
  if (!streams_usage_) return nullptr;
  Json last = envelope(names_.event, Json::array());
  last["usage"] = usage();
  return last;
}

Json OpenAiFormat::whole(Json answers) const {
  Json reply = envelope(names_.whole, std::move(answers));
  reply["usage"] = usage();
  return reply;
}

}  // namespace shoal::serve
