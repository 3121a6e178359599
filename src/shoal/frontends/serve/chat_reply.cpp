#include "shoal/frontends/serve/chat_reply.h"

#include "shoal/frontends/serve/openai.h"

namespace shoal::serve {
namespace {

Json logprob_entry(const ServedModel& model, int32_t token, float logprob) {
  const std::string bytes = model.engine.tokenizer->bytes_of(token);
  return {{"token", token_text(model, token)},
          {"logprob", finite_logprob(logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

}  // namespace

ChatReply::ChatReply(text::MessageParser parser, const Options& options, std::string prompt)
    : parser_(std::move(parser)),
      options_(options),
      taken_ids_(std::make_shared<std::string>(std::move(prompt))) {}

ChatDelta ChatReply::push(const inference::Output& output) {
  using enum text::Ending;
  const text::Ending ending = !output.finish ? NotYet : output.is_end_token ? Stop : Cut;
  text::MessageParts parts =
      parser_.push(output.text, ending, options_.skips_special_tokens ? output.special : std::vector<bool>());
  ChatDelta delta{.reasoning = std::move(parts.reasoning), .content = std::move(parts.content)};
  for (text::ToolCall& call : parts.calls) {
    const bool is_new = !call.name.empty();
    drops_calls_ |= is_new && calls_ > 0 && !options_.allows_several_calls;
    if (drops_calls_) break;
    if (is_new) ++calls_;
    is_call_complete_ = call.is_complete;
    delta.calls.push_back({.index = calls_ - 1,
                           .id = is_new ? id_of(call) : "",
                           .name = std::move(call.name),
                           .arguments = std::move(call.arguments),
                           .is_complete = call.is_complete});
  }
  return delta;
}

// Mistral's models write their own ids. One that is new is kept, so that the next prompt repeats the reply.
std::string ChatReply::id_of(const text::ToolCall& call) {
  if (call.id.size() != text::kShortIdSize || taken_ids_->find(call.id) != std::string::npos) {
    return new_id("call_");
  }
  *taken_ids_ += call.id;
  return call.id;
}

Json chat_logprob(const ServedModel& model, const inference::Output& output) {
  Json entry = logprob_entry(model, output.token, output.score.logprob);
  Json& top = entry["top_logprobs"] = Json::array();
  for (const auto& [token, logprob] : output.score.likeliest) {
    top.push_back(logprob_entry(model, token, logprob));
  }
  return entry;
}

}  // namespace shoal::serve
