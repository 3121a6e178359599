#include "shoal/io/data/chat.h"

#include "shoal/core/strings.h"
#include "shoal/frontends/serve/openai.h"
#include "shoal/io/data/fields.h"
#include "shoal/io/text/chat/message_parser.h"

namespace shoal::serve {
namespace {

using data::find_field;
using text::MessageParser;

// Forcing a call or a schema needs constrained decoding, which the engine lacks.
Json read_tools(const Body& body) {
  const Json* choice = body.find("tool_choice");
  if (choice != nullptr && *choice != "auto" && *choice != "none") {
    body.refuse("tool_choice", R"(forcing a call is not supported; use "auto" or "none")");
  }
  const Json* tools = body.find("tools");
  if (tools == nullptr) return nullptr;
  if (!tools->is_array()) body.refuse("tools", "it must be a list");
  if (tools->empty() || (choice != nullptr && *choice == "none")) return nullptr;
  for (const Json& tool : *tools) {
    const Json* function = find_field(tool, "function");
    if (function == nullptr || find_field(*function, "name") == nullptr) {
      body.refuse("tools", R"(each needs a "function" with a "name"; other kinds are not supported)");
    }
    if (function->value("strict", Json()) == true) {
      body.refuse("tools", R"("strict" schemas are not supported; leave that out)");
    }
  }
  return *tools;
}

// Not every model's files list the token with which it waits for results, and it would then make them up.
void stop_after_calls(const text::ToolCallFormat& format, const Body& body, const ServedModel& model,
                      inference::GenerationOptions& options) {
  const std::optional<int32_t> stop = model.encoder.tokenizer().find(format.stop);
  if (!stop || *stop >= model.engine.model.vocabulary_size || body.flag("ignore_eos")) return;
  if (!options.eos_token_id) options.eos_token_id = own_end_tokens(model);
  options.eos_token_id->push_back(*stop);
}

// The arguments are parsed before the template sees them, so the body's limits must apply to them too.
void check_arguments(const Json& call) {
  require(call.is_object() || data::is_blank(call), "a tool call must be an object, not ", excerpt(call));
  const Json* function = find_field(call, "function");
  const Json* arguments = find_field(function != nullptr ? *function : call, "arguments");
  if (arguments != nullptr && arguments->is_string()) {
    require_within(kBodyLimits, arguments->get_ref<const std::string&>(), "a call's \"arguments\"");
  }
}

// data::Chat accepts tool calls in more forms than the protocol does, so each form is checked here.
void check_calls(const Json& message) {
  for (const Json& call : message.value("tool_calls", Json())) check_arguments(call);
  if (const Json* call = find_field(message, "function_call")) check_arguments(*call);
  for (const Json& part : message.value("content", Json())) {
    require(!part.is_object() || part.value("type", Json()) != "tool_call",
            R"(a tool call belongs in "tool_calls", not in "content")");
  }
}

Json read_messages(const Body& body) {
  Json messages = body.get("messages");
  if (!messages.is_array() || messages.empty()) body.refuse("messages", "it must list at least one message");
  for (size_t index = 0; index < messages.size(); ++index) {
    Json& message = messages[index];
    const Json role = message.is_object() ? message.value("role", Json()) : Json();
    if (role == "developer") {
      message["role"] = "system";  // Few templates know the newer name.
    } else if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
      throw ApiError(
          400, concat("message ", index + 1, " needs a \"role\": system, developer, user, assistant or tool"),
          "messages");
    }
    message.erase("from");  // data::Chat would take this key for ShareGPT's format.
    if (find_field(message, "content") == nullptr && message.value("tool_calls", Json()).empty()) {
      message["content"] = "";
    }
    check_calls(message);
  }
  return messages;
}

// As in vLLM, the template gets reasoning_effort, and also enable_thinking, which most templates use instead.
// DeepSeek's call that switch `thinking`.
Json read_template_variables(const Body& body) {
  constexpr std::array<std::string_view, 7> kEfforts = {"none", "minimal", "low", "medium",
                                                        "high", "xhigh",   "max"};
  const Json* given = body.find("chat_template_kwargs");
  if (given != nullptr && !given->is_object()) body.refuse("chat_template_kwargs", "it must be an object");
  Json variables = given != nullptr ? *given : Json::object();
  if (const Json* effort = body.find("reasoning_effort"); effort != nullptr && *effort != "") {
    if (!effort->is_string() || std::ranges::count(kEfforts, effort->get<std::string>()) == 0) {
      body.refuse("reasoning_effort", concat("it must be one of ", join(kEfforts)));
    }
    variables["reasoning_effort"] = *effort;
    const Json thinks =
        variables.value("enable_thinking", variables.value("thinking", Json(*effort != "none")));
    for (const char* name : {"enable_thinking", "thinking"}) variables.emplace(name, Json(thinks));
  }
  return variables;
}

text::Conversation read_conversation(const Body& body, const Json& tools) {
  const Json row = {{"tools", tools},
                    {"chat_template_kwargs", read_template_variables(body)},
                    {"messages", read_messages(body)}};
  data::Chat chat(row, /*part_separator=*/"\n");
  chat.add_messages(row, "messages", /*train=*/false);
  text::Conversation conversation = chat.conversation();
  conversation.time = std::time(nullptr);
  conversation.describes_tools = true;
  return conversation;
}

class ChatFormat final : public OpenAiFormat {
 public:
  ChatFormat(const Body& body, const ServedModel& model, const MessageParser& parser, int64_t samples,
             std::string prompt)
      : OpenAiFormat({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, body, model),
        has_logprobs_(body.flag("logprobs")),
        allows_several_calls_(body.flag("parallel_tool_calls", true)),
        shows_reasoning_(body.flag("include_reasoning", true)),
        taken_ids_(std::move(prompt)),
        choices_(samples, {parser}) {}

  Json chunk(int64_t sequence, const inference::Output& output) override {
    count_output();
    Choice& choice = choices_[sequence];
    const std::vector<bool> hidden = skips_special_tokens() ? output.special : std::vector<bool>();
    using enum MessageParser::Ending;
    const auto ending = !output.finish ? NotYet : output.is_end_token ? Stop : Cut;
    Json delta = delta_of(choice, choice.parser.push(output.text, ending, hidden));
    if (delta.empty() && !output.finish && !has_logprobs_) return nullptr;
    Json finish;
    if (output.finish) {
      finish = output.finish == inference::Finish::Stop && choice.calls > 0 ? "tool_calls"
                                                                            : name_of(*output.finish);
    }
    return {{"index", sequence},
            {"delta", std::move(delta)},
            {"finish_reason", finish},
            {"logprobs", has_logprobs_ ? logprobs_of(output) : Json()}};
  }

  Json response(Json answers) const override {
    for (Json& answer : answers) {
      Json message = std::move(answer["delta"]);
      answer.erase("delta");
      if (message.contains("tool_calls")) {
        for (Json& call : message["tool_calls"]) call.erase("index");
        if (message["content"] == "") message["content"] = nullptr;
      }
      answer["message"] = std::move(message);
    }
    return OpenAiFormat::response(std::move(answers));
  }

 private:
  struct Choice {
    MessageParser parser;
    bool has_begun = false;
    int64_t calls = 0;
  };

  // Mistral's models write their own ids. One that is new is kept, so that the next prompt repeats the reply.
  std::string id_of(const text::ToolCall& call) {
    if (call.id.size() != text::kShortIdSize || taken_ids_.find(call.id) != std::string::npos) {
      return new_id("call_");
    }
    taken_ids_ += call.id;
    return call.id;
  }

  Json delta_of(Choice& choice, const text::MessageParts& parts) {
    Json delta = Json::object();
    if (!std::exchange(choice.has_begun, true)) delta = {{"role", "assistant"}, {"content", ""}};
    if (!parts.content.empty()) delta["content"] = parts.content;
    if (shows_reasoning_ && !parts.reasoning.empty()) {
      // Clients read one name or the other.
      for (const char* name : {"reasoning", "reasoning_content"}) delta[name] = parts.reasoning;
    }
    for (const text::ToolCall& call : parts.calls) {
      if (choice.calls > 0 && !allows_several_calls_) break;
      delta["tool_calls"].push_back({{"index", choice.calls++},
                                     {"id", id_of(call)},
                                     {"type", "function"},
                                     {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
    }
    return delta;
  }

  Json entry_of(int32_t token, float logprob) const {
    const std::string bytes = model().engine.tokenizer->bytes_of(token);
    return {{"token", token_text(model(), token)},
            {"logprob", finite_logprob(logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  Json logprobs_of(const inference::Output& output) const {
    Json entry = entry_of(output.token, output.score.logprob);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const auto& [token, logprob] : output.score.likeliest) top.push_back(entry_of(token, logprob));
    return {{"content", Json::array({std::move(entry)})}, {"refusal", nullptr}};
  }

  bool has_logprobs_;
  bool allows_several_calls_;
  bool shows_reasoning_;
  std::string taken_ids_;  // A text in which every id of the conversation occurs.
  std::vector<Choice> choices_;
};

}  // namespace

ParsedRequest read_chat(const Body& body, const ServedModel& model) {
  inference::Request request = read_openai_request(body, model);
  inference::GenerationOptions& options = request.options;
  if (body.flag("echo")) body.refuse("echo", "only /v1/completions supports that");
  options.top_logprobs = body.integer("top_logprobs", 0, inference::kMostTopLogprobs);
  if (options.top_logprobs > 0 && !body.flag("logprobs")) {
    body.refuse("top_logprobs", "\"logprobs\" is not true");
  }
  const std::optional<int64_t> asked = read_max_tokens(body, 1);
  const int64_t samples = read_sample_count(body, model, 1);

  const text::Conversation conversation = read_conversation(body, read_tools(body));
  const text::Conventions& conventions = model.encoder.chat_template().conventions(conversation);
  const bool has_tools = !conversation.tools.is_null();
  if (has_tools) {
    if (conventions.calls == nullptr) {
      throw ApiError(
          400,
          "tools are not supported for this model, whose chat template writes calls in no form that "
          "Shoal reads; docs/serving.md lists them",
          "tools");
    }
    if (!conventions.calls->stop.empty()) stop_after_calls(*conventions.calls, body, model, options);
  }
  request.prompt = model.encoder.encode_prompt(conversation, body.flag("add_special_tokens"));
  options.max_new_tokens = resolve_max_new_tokens(model, std::ssize(request.prompt), asked, std::nullopt);

  std::string prompt = model.encoder.tokenizer().decode(request.prompt);
  const MessageParser parser(prompt, *conventions.reply, has_tools ? conventions.calls : nullptr,
                             conversation.tools);
  auto format =
      std::make_unique<ChatFormat>(body, model, parser, samples, has_tools ? std::move(prompt) : "");
  format->count_prompt(std::ssize(request.prompt));
  ParsedRequest parsed{.streams = body.flag("stream"), .format = std::move(format)};
  parsed.add_samples(std::move(request), samples);
  return parsed;
}

}  // namespace shoal::serve
