#pragma once

#include <ctime>
#include <optional>
#include <string>

#include "shoal/frontends/serve/message_parser.h"
#include "shoal/inference/reply.h"
#include "shoal/io/data/encoder.h"

namespace shoal::serve {

// What the protocols know of the model. It never changes, so all threads read it.
struct ServedModel {
  std::string name;
  std::time_t created;
  const data::Encoder& encoder;
  const inference::ReplyContext& engine;
  std::optional<ToolCallFormat> tool_call_format;
  int64_t max_length;     // Of a prompt and its reply together.
  int64_t max_sequences;  // In the queue, and so also in one request.
};

// The longest reply to a prompt. What the client `asked` for must fit, whereas otherwise it is the least of
// the protocol's `fallback`, the model's max_new_tokens and the room that is left.
int64_t resolve_max_new_tokens(const ServedModel& model, int64_t prompt_tokens, std::optional<int64_t> asked,
                               std::optional<int64_t> fallback);

// Each refuses a request that would take an undue share of the server.
void require_few_sequences(const ServedModel& model, int64_t count);
void require_few_stops(const inference::GenerationOptions& options);

}  // namespace shoal::serve
