#pragma once

#include <optional>

#include "shoal/frontends/serve/chat_reply.h"
#include "shoal/frontends/serve/protocols.h"

// Turns a conversation into a request to the engine, for every route that takes one.
namespace shoal::serve {

// What a route calls the parts of a ChatInput, for its errors.
struct ChatFields {
  const char* messages = "messages";
  const char* response_format = "response_format";
  const char* reasoning_effort = "reasoning_effort";
};

// Each part is as the client of /v1/chat/completions would send it, or null. None has been checked.
struct ChatInput {
  Json messages, tools, tool_choice, response_format, reasoning_effort;
  std::optional<int64_t> max_tokens;
  ChatFields fields;
};

struct PreparedChat {
  inference::Request request;
  Constraint constraint;  // For ParsedRequest::constraint.
  ChatReply reply;        // Each sample needs its own copy.
};

// The body gives the rest: what read_openai_request() reads, "parallel_tool_calls", "chat_template_kwargs",
// "add_special_tokens", "skip_special_tokens" and vLLM's fields for structured output.
PreparedChat prepare_chat(ChatInput input, const Body& body, const ServedModel& model);

}  // namespace shoal::serve
