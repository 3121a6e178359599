#include "shoal/frontends/serve/chat_request.h"
#include "shoal/frontends/serve/openai.h"
#include "shoal/frontends/serve/responses_api/input.h"
#include "shoal/frontends/serve/responses_api/output.h"

namespace shoal::serve {
namespace responses_api {
namespace {

// A stream repeats all of them in four events at its end, which must fit in its unread bytes.
constexpr int64_t kMaxStreamedLogprobs = 1 << 16;

// The members of a response that never change. Most repeat the request's settings.
Json describe_request(const Body& body, const ServedModel& model,
                      const inference::GenerationOptions& options) {
  static const Json defaults = Json::parse(R"({
    "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
    "reasoning": {"effort": null, "summary": null}, "text": {"format": {"type": "text"}},
    "tool_choice": "auto", "tools": [], "top_logprobs": 0})");
  if (const Json* metadata = body.find("metadata"); metadata != nullptr && !metadata->is_object()) {
    body.refuse("metadata", "it must be an object");
  }
  const inference::GenerationOptions& own = model.engine.defaults;
  Json response = {{"id", new_id("resp_")},
                   {"object", "response"},
                   {"created_at", std::time(nullptr)},
                   {"model", model.name},
                   {"temperature", options.temperature.value_or(own.temperature.value_or(1))},
                   {"top_p", options.top_p.value_or(own.top_p.value_or(1))},
                   {"background", false},
                   {"previous_response_id", nullptr},
                   {"store", false},
                   {"truncation", "disabled"}};
  for (const auto& [name, fallback] : defaults.items()) {
    const Json* given = body.find(name.c_str());
    response[name] = given != nullptr ? *given : fallback;
  }
  return response;
}

// The tokens that have added nothing to the output yet, because their text may be part of a marker.
class HeldTokens {
 public:
  // `logprob` is null unless the client has asked for it.
  void add(std::string_view bytes, Json logprob) {
    bytes_ += bytes;
    tokens_.push_back({bytes_.size(), std::move(logprob)});
  }

  // Returns their log-probabilities. With a `text`, it leaves out the tokens before that, such as "</think>".
  Json take_logprobs(std::string_view text) {
    const size_t start = text.empty() ? std::string::npos : bytes_.rfind(text);
    Json logprobs = Json::array();
    for (Token& token : tokens_) {
      if (!token.logprob.is_null() && (start == std::string::npos || token.end > start)) {
        logprobs.push_back(std::move(token.logprob));
      }
    }
    drop();
    return logprobs;
  }

  // Returns how many there were.
  int64_t drop() {
    bytes_.clear();
    return std::ssize(std::exchange(tokens_, {}));
  }

 private:
  struct Token {
    size_t end;  // In `bytes_`.
    Json logprob;
  };

  std::string bytes_;
  std::vector<Token> tokens_;
};

class ResponseFormat final : public Format {
 public:
  ResponseFormat(const Body& body, const ServedModel& model, const PreparedChat& chat)
      : description_(describe_request(body, model, chat.request.options)),
        model_(model),
        reply_(chat.reply),
        items_(body.flag("stream")),
        has_logprobs_(chat.request.options.top_logprobs.has_value()),
        input_tokens_(std::ssize(chat.request.prompt)) {}

  Events first_events() override {
    announce("response.created", response("in_progress"));
    announce("response.in_progress", response("in_progress"));
    return items_.take_events();
  }

  Events add(int64_t /*sequence*/, const inference::Output& output, bool streams) override {
    cached_tokens_ += output.cached_tokens;
    ++output_tokens_;
    if (has_logprobs_) {
      kept_logprobs_ += 1 + std::ssize(output.score.likeliest);
      if (const int64_t most = streams ? kMaxStreamedLogprobs : kMaxLogprobs; kept_logprobs_ > most) {
        throw ApiError(400,
                       concat("the reply would list more than ", most, " log-probabilities; ask for fewer"));
      }
      held_.add(model_.engine.tokenizer->bytes_of(output.token), chat_logprob(model_, output));
    } else {
      held_.add("", nullptr);
    }
    add_delta(reply_.push(output));
    if (output.finish) finish(*output.finish);
    return items_.take_events();
  }

  Json take_whole_reply() override {
    Json whole = take_final_response(is_cut_ ? "incomplete" : "completed");
    if (is_cut_) {
      whole["incomplete_details"] = {{"reason", "max_output_tokens"}};
    } else {
      whole["completed_at"] = std::time(nullptr);
    }
    return whole;
  }

  Events last_events() override {
    announce(is_cut_ ? "response.incomplete" : "response.completed", take_whole_reply());
    return items_.take_events();
  }

  // OpenAI's client raises an exception only for an event with an "error" member, though its type for this
  // event has the details at the top level. Other clients wait for "response.failed".
  Events error_events(const ApiError& error) override {
    const char* own_fault = error.status() == 429 ? "rate_limit_exceeded" : "invalid_prompt";
    const Json summary = {{"code", error.status() >= 500 ? "server_error" : own_fault},
                          {"message", error.what()}};
    Json event = error.json();
    event.update(summary);
    event["param"] = Json(event["error"]["param"]);
    items_.announce("error", std::move(event));
    Json failed = take_final_response("failed");
    failed["error"] = summary;
    announce("response.failed", std::move(failed));
    return items_.take_events();
  }

  int64_t kept_logprobs() const override { return kept_logprobs_; }

 private:
  void add_delta(const ChatDelta& delta) {
    // One token may end a call and begin other text, and the call's item must end first.
    std::span<const CallDelta> calls = delta.calls;
    if (!calls.empty() && calls.front().id.empty()) {
      add_call(calls.front());
      calls = calls.subspan(1);
    }
    if (!delta.reasoning.empty()) items_.add_reasoning(delta.reasoning);
    if (!delta.content.empty()) {
      items_.add_text(delta.content, held_.take_logprobs(items_.is_in_text() ? "" : delta.content));
    }
    if (!delta.reasoning.empty()) reasoning_tokens_ += held_.drop();
    for (const CallDelta& call : calls) add_call(call);
    if (!delta.calls.empty()) held_.drop();
  }

  void add_call(const CallDelta& call) {
    if (!call.id.empty()) items_.begin_call(call.id, call.name);
    if (!call.arguments.empty()) items_.add_arguments(call.arguments);
    if (call.is_complete) items_.close(/*is_whole=*/true);
  }

  void finish(inference::Finish reason) {
    is_cut_ = reason == inference::Finish::Length;
    if (!is_cut_ && !items_.has_answer()) items_.add_text("", Json::array());  // Clients expect a message.
    items_.close(/*is_whole=*/!is_cut_ && !items_.is_in_call());
  }

  Json response(const char* status) const {
    Json response = description_;
    response["status"] = status;
    response["output"] = Json::array();
    for (const char* name : {"completed_at", "error", "incomplete_details", "usage"})
      response[name] = nullptr;
    return response;
  }

  Json take_final_response(const char* status) {
    Json last = response(status);
    last["output"] = items_.take_items();
    last["usage"] = {{"input_tokens", input_tokens_},
                     {"input_tokens_details", {{"cached_tokens", cached_tokens_}, {"cache_write_tokens", 0}}},
                     {"output_tokens", output_tokens_},
                     {"output_tokens_details", {{"reasoning_tokens", reasoning_tokens_}}},
                     {"total_tokens", input_tokens_ + output_tokens_}};
    return last;
  }

  void announce(const char* type, Json response) {
    items_.announce(type, {{"response", std::move(response)}});
  }

  Json description_;
  const ServedModel& model_;
  ChatReply reply_;
  OutputItems items_;
  HeldTokens held_;
  bool has_logprobs_;
  bool is_cut_ = false;
  int64_t kept_logprobs_ = 0;
  int64_t input_tokens_;
  int64_t cached_tokens_ = 0;
  int64_t output_tokens_ = 0;
  int64_t reasoning_tokens_ = 0;
};

PreparedChat prepare(const Body& body, const ServedModel& model) {
  refuse_foreign_fields(body);
  const int64_t alternatives = body.integer("top_logprobs", 0, inference::kMostTopLogprobs).value_or(0);
  const bool has_logprobs = wants_logprobs(body) || alternatives > 0;
  PreparedChat chat = prepare_chat({.messages = read_input(body),
                                    .tools = read_tools(body),
                                    .tool_choice = read_tool_choice(body),
                                    .response_format = read_response_format(body),
                                    .reasoning_effort = read_reasoning_effort(body),
                                    .max_tokens = body.integer("max_output_tokens", 1, INT32_MAX),
                                    .fields = {"input", "text.format", "reasoning.effort"}},
                                   body, model);
  if (has_logprobs) chat.request.options.top_logprobs = alternatives;
  return chat;
}

}  // namespace
}  // namespace responses_api

ParsedRequest read_response(const Body& body, const ServedModel& model) {
  PreparedChat chat = responses_api::prepare(body, model);
  ParsedRequest parsed{.streams = body.flag("stream"),
                       .format = std::make_unique<responses_api::ResponseFormat>(body, model, chat)};
  parsed.constraint = std::move(chat.constraint);
  parsed.add_samples(std::move(chat.request), 1);
  return parsed;
}

}  // namespace shoal::serve
