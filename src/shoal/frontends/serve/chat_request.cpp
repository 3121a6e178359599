#include "shoal/frontends/serve/chat_request.h"

#include "shoal/core/strings.h"
#include "shoal/frontends/serve/constraint.h"
#include "shoal/frontends/serve/openai.h"
#include "shoal/frontends/serve/tool_choice.h"
#include "shoal/io/data/chat.h"
#include "shoal/io/data/fields.h"
#include "shoal/io/grammar/calls.h"
#include "shoal/io/grammar/chat.h"
#include "shoal/io/text/chat/call_text.h"

namespace shoal::serve {
namespace {

using data::find_field;

// Not every model's files list the token with which it waits for results, and it would then make them up.
void stop_after_calls(const text::ToolCallFormat& format, const Body& body, const ServedModel& model,
                      inference::GenerationOptions& options) {
  const std::optional<int32_t> stop = model.encoder.tokenizer().find(format.stop);
  if (!stop || *stop >= model.engine.model.vocabulary_size || body.flag("ignore_eos")) return;
  if (!options.eos_token_id) options.eos_token_id = own_end_tokens(model);
  options.eos_token_id->push_back(*stop);
}

// The arguments are parsed before the template sees them, so the body's limits must apply to them too.
void read_arguments(Json& call) {
  require(call.is_object() || data::is_blank(call), "a tool call must be an object, not ", excerpt(call));
  Json& function = find_field(call, "function") != nullptr ? call["function"] : call;
  const Json* arguments = find_field(function, "arguments");
  if (arguments == nullptr || !arguments->is_string()) return;
  const std::string given = *arguments;
  require_within(kBodyLimits, given, "a call's \"arguments\"");
  // A client sends back a call that was cut off or malformed, so that the model can try again.
  if (given.starts_with('{') && !text::parse_bare_value(given))
    function["arguments"] = {{"invalid_json", given}};
}

// data::Chat accepts tool calls in more forms than the protocol does, so each form is checked here.
void read_calls(Json& message) {
  if (find_field(message, "tool_calls") != nullptr) {
    for (Json& call : message["tool_calls"]) read_arguments(call);
  }
  if (find_field(message, "function_call") != nullptr) read_arguments(message["function_call"]);
  for (const Json& part : message.value("content", Json())) {
    require(!part.is_object() || part.value("type", Json()) != "tool_call",
            R"(a tool call belongs in "tool_calls", not in "content")");
  }
}

Json read_messages(Json messages, const char* field) {
  if (messages.is_null()) refuse_absence(field);
  if (!messages.is_array() || messages.empty())
    refuse_value(field, messages, "it must list at least one message");
  for (size_t index = 0; index < messages.size(); ++index) {
    Json& message = messages[index];
    const Json role = message.is_object() ? message.value("role", Json()) : Json();
    if (role == "developer") {
      message["role"] = "system";  // Few templates know the newer name.
    } else if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
      throw ApiError(
          400, concat("message ", index + 1, " needs a \"role\": system, developer, user, assistant or tool"),
          field);
    }
    message.erase("from");  // data::Chat would take this key for ShareGPT's format.
    if (find_field(message, "content") == nullptr && message.value("tool_calls", Json()).empty()) {
      message["content"] = "";
    }
    read_calls(message);
  }
  return messages;
}

// As in vLLM, the template gets reasoning_effort, and also enable_thinking, which most templates use instead.
// DeepSeek's call that switch `thinking`.
Json read_template_variables(const ChatInput& input, const Body& body) {
  constexpr std::array<std::string_view, 7> kEfforts = {"none", "minimal", "low", "medium",
                                                        "high", "xhigh",   "max"};
  const Json* given = body.find("chat_template_kwargs");
  if (given != nullptr && !given->is_object()) body.refuse("chat_template_kwargs", "it must be an object");
  Json variables = given != nullptr ? *given : Json::object();
  if (const Json& effort = input.reasoning_effort; !effort.is_null() && effort != "") {
    if (!effort.is_string() || std::ranges::count(kEfforts, effort.get<std::string>()) == 0) {
      refuse_value(input.fields.reasoning_effort, effort, concat("it must be one of ", join(kEfforts)));
    }
    variables["reasoning_effort"] = effort;
    const Json thinks =
        variables.value("enable_thinking", variables.value("thinking", Json(effort != "none")));
    for (const char* name : {"enable_thinking", "thinking"}) variables.emplace(name, Json(thinks));
  }
  return variables;
}

text::Conversation read_conversation(ChatInput& input, const Body& body, const Json& tools) {
  const Json row = {{"tools", tools},
                    {"chat_template_kwargs", read_template_variables(input, body)},
                    {"messages", read_messages(std::move(input.messages), input.fields.messages)}};
  data::Chat chat(row, /*part_separator=*/"\n");
  chat.add_messages(row, "messages", /*train=*/false);
  text::Conversation conversation = chat.conversation();
  conversation.time = std::time(nullptr);
  conversation.describes_tools = true;
  return conversation;
}

const text::ToolCallFormat& call_format(const text::Conventions& conventions) {
  if (conventions.calls != nullptr) return *conventions.calls;
  if (conventions.reply->channels) {
    throw ApiError(400, "this model's chat template has channels, but writes no tool calls; give another",
                   "tools");
  }
  return text::kFallbackCalls;
}

// Compiles the grammar of a whole reply.
struct ChatConstraint {
  const ServedModel& model;
  const text::ReplyFormat& reply;
  const text::ToolCallFormat* calls;  // Null if there are no tools.
  ToolChoice choice;
  grammar::Format reasoning;
  std::optional<AnswerFormat> answer;

  grammar::GrammarPtr operator()(const std::function<void()>& poll, std::string_view cache_salt) const {
    if (calls == nullptr) {
      return compile_format(model, {answer->field}, poll, cache_salt, [&] {
        return grammar::sequence({reasoning, grammar::answer(reply, answer->format)});
      });
    }
    // A schema that is not strict helps a small model, but must cost little and never fail the request.
    constexpr size_t kMostOptionalBytes = 32 << 10;
    if (!choice.are_all_strict() && choice.allowed.dump().size() <= kMostOptionalBytes) {
      try {
        return compile_calls(/*follows_all_schemas=*/true, poll, cache_salt);
      } catch (const ApiError&) {
        return compile_calls(/*follows_all_schemas=*/false, poll, cache_salt);
      }
    }
    return compile_calls(/*follows_all_schemas=*/false, poll, cache_salt);
  }

  grammar::GrammarPtr compile_calls(bool follows_all_schemas, const std::function<void()>& poll,
                                    std::string_view cache_salt) const {
    const grammar::CallRules rules{.tools = choice.allowed,
                                   .name = R"("tools")",
                                   .is_forced = choice.is_forced,
                                   .allows_several = choice.allows_several,
                                   .follows_all_schemas = follows_all_schemas,
                                   .poll = poll};
    return compile_format(model, {"tools", answer ? answer->field : "tools"}, poll, cache_salt, [&] {
      const auto content = answer ? std::optional(answer->format) : std::nullopt;
      return grammar::sequence({reasoning, grammar::calls_or_answer(reply, *calls, rules, content)});
    });
  }
};

}  // namespace

PreparedChat prepare_chat(ChatInput input, const Body& body, const ServedModel& model) {
  inference::Request request = read_openai_request(body, model);
  std::optional<AnswerFormat> answer =
      read_answer_format(input.response_format, input.fields.response_format, body);
  const bool allows_several_calls = body.flag("parallel_tool_calls", true);
  ToolChoice choice = read_tool_choice(std::move(input.tools), input.tool_choice, allows_several_calls);
  const text::Conversation conversation = read_conversation(input, body, choice.tools);
  const text::ChatTemplate& chat_template = model.encoder.chat_template();
  const text::Conventions& conventions = chat_template.conventions(conversation);
  const text::ToolCallFormat* calls = choice.tools.is_null() ? nullptr : &call_format(conventions);
  if (calls != nullptr && !calls->stop.empty()) stop_after_calls(*calls, body, model, request.options);
  request.prompt = model.encoder.encode_prompt(conversation, body.flag("add_special_tokens"));
  request.options.max_new_tokens =
      resolve_max_new_tokens(model, std::ssize(request.prompt), input.max_tokens, std::nullopt);

  std::string prompt = model.encoder.tokenizer().decode(request.prompt);
  grammar::Format reasoning = grammar::reasoning(chat_template, *conventions.reply, prompt);
  const bool is_constrained = answer || choice.needs_grammar();
  text::MessageParser parser(prompt, *conventions.reply, calls, choice.allowed,
                             {.has_exact_openers = is_constrained,
                              .has_exact_answer = answer.has_value(),
                              .has_no_reasoning = answer && reasoning.parts.empty()});
  const ChatReply::Options options{.skips_special_tokens = body.flag("skip_special_tokens", true),
                                   .allows_several_calls = allows_several_calls};
  Constraint constraint;
  if (is_constrained) {
    constraint = ChatConstraint{
        model, *conventions.reply, calls, std::move(choice), std::move(reasoning), std::move(answer)};
  }
  return {.request = std::move(request),
          .constraint = std::move(constraint),
          .reply = ChatReply(std::move(parser), options, calls != nullptr ? std::move(prompt) : "")};
}

}  // namespace shoal::serve
