#include "shoal/frontends/serve/chat_request.h"
#include "shoal/frontends/serve/openai.h"

namespace shoal::serve {
namespace {

// Only a call's first piece has its id and name.
Json piece_of(const CallDelta& call) {
  if (call.name.empty()) return {{"index", call.index}, {"function", {{"arguments", call.arguments}}}};
  return {{"index", call.index},
          {"id", call.id},
          {"type", "function"},
          {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
}

Json joined_calls(Json pieces) {
  Json calls = Json::array();
  for (Json& piece : pieces) {
    piece.erase("index");
    if (piece.contains("id")) {
      calls.push_back(std::move(piece));
    } else {
      calls.back()["function"]["arguments"].get_ref<std::string&>() +=
          piece["function"]["arguments"].get_ref<const std::string&>();
    }
  }
  return calls;
}

class ChatFormat final : public OpenAiFormat {
 public:
  ChatFormat(const Body& body, const ServedModel& model, const ChatReply& reply, int64_t samples)
      : OpenAiFormat({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, body, model),
        has_logprobs_(body.flag("logprobs")),
        shows_reasoning_(body.flag("include_reasoning", true)),
        choices_(samples, {reply}) {}

  Json chunk(int64_t sequence, const inference::Output& output) override {
    count_output();
    Choice& choice = choices_[sequence];
    Json delta = delta_of(choice, choice.reply.push(output));
    if (delta.empty() && !output.finish && !has_logprobs_) return nullptr;
    Json finish, logprobs;
    if (output.finish) {
      const bool has_called = output.finish == inference::Finish::Stop && choice.reply.has_whole_calls();
      finish = has_called ? "tool_calls" : name_of(*output.finish);
    }
    if (has_logprobs_)
      logprobs = {{"content", Json::array({chat_logprob(model(), output)})}, {"refusal", nullptr}};
    return {{"index", sequence},
            {"delta", std::move(delta)},
            {"finish_reason", finish},
            {"logprobs", std::move(logprobs)}};
  }

  Json response(Json answers) const override {
    for (Json& answer : answers) {
      Json message = std::move(answer["delta"]);
      answer.erase("delta");
      if (message.contains("tool_calls")) {
        message["tool_calls"] = joined_calls(std::move(message["tool_calls"]));
        if (message["content"] == "") message["content"] = nullptr;
      }
      answer["message"] = std::move(message);
    }
    return OpenAiFormat::response(std::move(answers));
  }

 private:
  struct Choice {
    ChatReply reply;
    bool has_begun = false;
  };

  Json delta_of(Choice& choice, const ChatDelta& parts) const {
    Json delta = Json::object();
    if (!std::exchange(choice.has_begun, true)) delta = {{"role", "assistant"}, {"content", ""}};
    if (!parts.content.empty()) delta["content"] = parts.content;
    if (shows_reasoning_ && !parts.reasoning.empty()) {
      // Clients read one name or the other.
      for (const char* name : {"reasoning", "reasoning_content"}) delta[name] = parts.reasoning;
    }
    for (const CallDelta& call : parts.calls) delta["tool_calls"].push_back(piece_of(call));
    return delta;
  }

  bool has_logprobs_;
  bool shows_reasoning_;
  std::vector<Choice> choices_;
};

}  // namespace

ParsedRequest read_chat(const Body& body, const ServedModel& model) {
  if (body.flag("echo")) body.refuse("echo", "only /v1/completions supports that");
  const std::optional<int64_t> top_logprobs = body.integer("top_logprobs", 0, inference::kMostTopLogprobs);
  if (top_logprobs > 0 && !body.flag("logprobs")) body.refuse("top_logprobs", "\"logprobs\" is not true");
  const int64_t samples = read_sample_count(body, model, 1);

  PreparedChat chat = prepare_chat({.messages = body.value("messages"),
                                    .tools = body.value("tools"),
                                    .tool_choice = body.value("tool_choice"),
                                    .response_format = body.value("response_format"),
                                    .reasoning_effort = body.value("reasoning_effort"),
                                    .max_tokens = read_max_tokens(body, 1)},
                                   body, model);
  chat.request.options.top_logprobs = top_logprobs;
  auto format = std::make_unique<ChatFormat>(body, model, chat.reply, samples);
  format->count_prompt(std::ssize(chat.request.prompt));
  ParsedRequest parsed{.streams = body.flag("stream"), .format = std::move(format)};
  parsed.constraint = std::move(chat.constraint);
  parsed.add_samples(std::move(chat.request), samples);
  return parsed;
}

}  // namespace shoal::serve
