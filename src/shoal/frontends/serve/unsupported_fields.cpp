#include <algorithm>

#include "shoal/frontends/serve/openai.h"
#include "shoal/inference/options.h"

namespace shoal::serve {
namespace {

// These unsupported fields would change the reply. Each lists the values, besides null, that have no effect.
// Labels and hints, such as "user", "store" and "service_tier", are not listed, so they may have any value.
constexpr const char* kOpenAiFields = R"({
  "audio": [], "function_call": ["none", "auto"], "functions": [[]], "modalities": [["text"], []],
  "suffix": [""], "web_search_options": []})";

constexpr const char* kVllmFields = R"({
  "add_generation_prompt": [true], "allowed_token_ids": [[]], "bad_words": [[]], "chat_template": [""],
  "continue_final_message": [false], "documents": [[]], "guided_whitespace_pattern": [""],
  "include_stop_str_in_output": [false], "logits_processors": [[]],
  "logprob_token_ids": [[]], "prompt_embeds": [[]], "prompt_logprobs": [false], "return_token_ids": [false],
  "return_tokens_as_token_ids": [false], "structural_tag": [""], "thinking_token_budget": [-1],
  "truncate_prompt_tokens": [], "use_beam_search": [false]})";

// The names that settings have in transformers.
constexpr const char* kOtherFields = R"({
  "bad_words_ids": [[]], "begin_suppress_tokens": [[]], "eos_token_id": [], "forced_bos_token_id": [],
  "forced_eos_token_id": [], "max_length": [], "min_length": [0], "min_new_tokens": [0],
  "sequence_bias": [[]], "stop_strings": [[]], "suppress_tokens": [[]]})";

constexpr const char* kChatFields = R"({
  "reasoning_effort": ["none", ""], "tool_choice": ["none", "auto"], "tools": [[]]})";

// The table must have static lifetime, because an ApiError points to the field's name.
void refuse_listed(const Body& body, const Json& table, std::string_view why) {
  for (const auto& [name, no_op_values] : table.get_ref<const Json::object_t&>()) {
    const Json* value = body.find(name.c_str());
    if (value != nullptr &&
        std::find(no_op_values.begin(), no_op_values.end(), *value) == no_op_values.end()) {
      body.refuse(name.c_str(), why);
    }
  }
}

}  // namespace

void refuse_unsupported_fields(const Body& body) {
  constexpr std::string_view kWhy = "that is not supported; leave it out";
  static const Json tables[] = {Json::parse(kOpenAiFields), Json::parse(kVllmFields),
                                Json::parse(kOtherFields)};
  for (const Json& table : tables) refuse_listed(body, table, kWhy);
  if (const char* name = inference::find_lacking_setting(body.json())) body.refuse(name, kWhy);
}

void refuse_chat_fields(const Body& body) {
  static const Json table = Json::parse(kChatFields);
  refuse_listed(body, table, "only /v1/chat/completions supports that");
  if (const Json* count = body.find("top_logprobs"); count != nullptr && *count != 0) {
    body.refuse("top_logprobs", R"(here that number is "logprobs")");
  }
}

}  // namespace shoal::serve
