#include "shoal/frontends/serve/openai.h"

#include <algorithm>
#include <iomanip>
#include <random>

#include "shoal/io/data/fields.h"
#include "shoal/io/text/tokenizer/unicode.h"

namespace shoal::serve {
namespace {

constexpr int64_t kMaxTokens = INT32_MAX;

std::optional<std::vector<std::string>> read_stops(const Body& body) {
  if (body.find("stop") == nullptr) return std::nullopt;
  std::vector<std::string> stops = body.strings("stop");
  std::erase(stops, "");
  return stops.empty() ? std::nullopt : std::optional(std::move(stops));
}

std::map<std::string, double> read_biases(const Body& body) {
  const Json& biases = body.get("logit_bias");
  const auto is_bias = [](const Json& bias) {
    return bias.is_number() && std::abs(bias.get<double>()) <= 100;
  };
  if (!biases.is_object() || !std::all_of(biases.begin(), biases.end(), is_bias)) {
    body.refuse("logit_bias", "it must map token ids to numbers from -100 to 100");
  }
  // The keys' length is limited here, because every sequence gets a copy before the engine validates them.
  constexpr size_t kMaxDigits = 10;
  for (const auto& entry : biases.items()) {
    if (entry.key().size() > kMaxDigits) body.refuse("logit_bias", "its keys are token ids");
  }
  return biases;
}

// `stop_token_ids` add to the model's end tokens, and still apply under `ignore_eos`.
void read_end_tokens(const Body& body, const ServedModel& model, inference::GenerationOptions& options) {
  constexpr size_t kMaxIds = 1024;
  options.ignore_eos = body.flag("ignore_eos");
  if (body.find("stop_token_ids") == nullptr) return;
  const std::vector<int32_t> given = data::integers_field(body.json(), "stop_token_ids");
  if (given.size() > kMaxIds) body.refuse("stop_token_ids", concat("it takes at most ", kMaxIds, " ids"));
  std::vector<int64_t> ends;
  if (!*options.ignore_eos) ends = own_end_tokens(model);
  ends.insert(ends.end(), given.begin(), given.end());
  options.eos_token_id = std::move(ends);
  options.ignore_eos = false;
}

bool read_stream_option(const Body& body, const char* name) {
  const Json* options = body.find("stream_options");
  if (options == nullptr) return false;
  const Json* value = data::find_field(*options, name);
  if (!options->is_object() || (value != nullptr && !value->is_boolean())) {
    body.refuse("stream_options", R"(it must be an object, as in {"include_usage": true})");
  }
  return value != nullptr && value->get<bool>();
}

inference::GenerationOptions read_options(const Body& body, const ServedModel& model) {
  refuse_unsupported_fields(body);
  inference::GenerationOptions options{
      .do_sample = body.flag("do_sample", true),
      .temperature = body.number("temperature", 0, 2),
      .top_k = body.integer("top_k", -1, kMaxTokens).value_or(model.engine.defaults.top_k.value_or(0)),
      .top_p = body.number("top_p", 0, 1),
      .min_p = body.number("min_p", 0, 1),
      .typical_p = body.number("typical_p", 0, 1),
      .epsilon_cutoff = body.number("epsilon_cutoff", 0, 1),
      .eta_cutoff = body.number("eta_cutoff", 0, 1),
      .repetition_penalty = body.number("repetition_penalty", 0.001, 1000),
      .no_repeat_ngram_size = body.integer("no_repeat_ngram_size", 0, inference::kLongestNgram),
      .seed = body.integer("seed", INT64_MIN, INT64_MAX),
      .min_new_tokens = body.integer("min_tokens", 0, kMaxTokens),
      .stop_strings = read_stops(body),
      .frequency_penalty = body.number("frequency_penalty", -2, 2),
      .presence_penalty = body.number("presence_penalty", -2, 2)};
  // Some languages write an empty map as an empty list.
  if (const Json* biases = body.find("logit_bias"); biases != nullptr && !biases->empty()) {
    options.logit_bias = read_biases(body);
  }
  require_few_stops(options);
  read_end_tokens(body, model, options);
  return options;
}

}  // namespace

inference::Request read_openai_request(const Body& body, const ServedModel& model) {
  constexpr size_t kMaxSaltBytes = 1024;  // Every sequence of the request gets a copy.
  return {.options = read_options(body, model),
          .cache_salt = body.text("cache_salt", kMaxSaltBytes).value_or(""),
          .min_tokens_delay_stops = true};
}

std::vector<int64_t> own_end_tokens(const ServedModel& model) {
  std::vector<int64_t> ends = model.engine.defaults.eos_token_id.value_or(std::vector<int64_t>());
  std::erase_if(ends, [&](int64_t id) { return id < 0 || id >= model.engine.model.vocabulary_size; });
  return ends;
}

int64_t read_sample_count(const Body& body, const ServedModel& model, int64_t prompts) {
  constexpr int64_t kMaxSamples = 128;
  const int64_t count = body.integer("n", 1, kMaxSamples).value_or(1);
  if (const auto best_of = body.integer("best_of", 1, kMaxTokens); best_of > count) {
    body.refuse("best_of", "that is not supported; leave it out");
  }
  require_few_sequences(model, count * prompts);
  return count;
}

std::optional<int64_t> read_max_tokens(const Body& body, int64_t least) {
  // Clients that talk to several kinds of server send more than one of these.
  for (const char* name : {"max_completion_tokens", "max_tokens", "max_new_tokens"}) {
    if (body.find(name) != nullptr) return body.integer(name, least, kMaxTokens);
  }
  return std::nullopt;
}

std::string new_id(std::string_view prefix) {
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 | std::random_device()());
  return concat(prefix, std::hex, std::setfill('0'), std::setw(16), random());
}

std::string token_text(const ServedModel& model, int32_t token) {
  const std::optional<text::Tokenizer>& tokenizer = model.engine.tokenizer;
  if (!tokenizer || !tokenizer->has_token(token)) return concat("token_id:", token);
  std::string bytes = tokenizer->bytes_of(token);
  if (text::find_invalid_utf8(bytes) == std::string::npos) return bytes;
  std::string spelling = "bytes:";
  for (const uint8_t byte : bytes) spelling += concat("\\x", std::hex, byte / 16, byte % 16);
  return spelling;
}

OpenAiFormat::OpenAiFormat(const Names& names, const Body& body, const ServedModel& model)
    : names_(names),
      model_(model),
      id_(new_id(names.id_prefix)),
      streams_usage_(read_stream_option(body, "include_usage")),
      repeats_usage_(read_stream_option(body, "continuous_usage_stats") && streams_usage_),
      skips_special_tokens_(body.flag("skip_special_tokens", true)) {}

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

Json OpenAiFormat::event(Json chunk) const {
  Json next = envelope(names_.event, Json::array({std::move(chunk)}));
  if (repeats_usage_) next["usage"] = usage();
  return next;
}

Json OpenAiFormat::last_event() const {
  if (!streams_usage_) return nullptr;
  Json last = envelope(names_.event, Json::array());
  last["usage"] = usage();
  return last;
}

Json OpenAiFormat::response(Json answers) const {
  Json reply = envelope(names_.response, std::move(answers));
  reply["usage"] = usage();
  return reply;
}

}  // namespace shoal::serve
