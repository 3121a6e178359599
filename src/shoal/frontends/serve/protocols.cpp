#include "shoal/frontends/serve/protocols.h"

#include <algorithm>

#include "shoal/frontends/serve/api_error.h"

namespace shoal::serve {

int64_t resolve_max_new_tokens(const ServedModel& model, int64_t prompt_tokens, std::optional<int64_t> asked,
                               std::optional<int64_t> fallback) {
  const int64_t room = model.max_length - prompt_tokens;
  if (room < asked.value_or(1)) {
    throw ApiError(400,
                   concat("the maximum context length is ", model.max_length, " tokens, but the prompt has ",
                          prompt_tokens, " and the reply needs ", asked.value_or(1), "; shorten the prompt",
                          room > 0 ? " or ask for fewer tokens" : ""),
                   nullptr, "context_length_exceeded");
  }
  if (asked) return *asked;
  // As in vLLM, the model's max_length does not count: it is often transformers' old default of 20.
  return std::min({room, fallback.value_or(room), model.engine.defaults.max_new_tokens.value_or(room)});
}

void require_few_sequences(const ServedModel& model, int64_t count) {
  require(count <= model.max_sequences, "the request asks for ", count, " replies, but the queue holds ",
          model.max_sequences, "; split it");
}

// Stop strings are limited because the engine searches for each of them after every token.
void require_few_stops(const inference::GenerationOptions& options) {
  constexpr size_t kMaxStops = 16;
  constexpr size_t kMaxBytes = 256;
  if (!options.stop_strings) return;
  const auto is_short = [](const std::string& stop) { return stop.size() <= kMaxBytes; };
  if (options.stop_strings->size() > kMaxStops || !std::ranges::all_of(*options.stop_strings, is_short)) {
    throw ApiError(400, concat("\"stop\" takes at most ", kMaxStops, " strings of ", kMaxBytes, " bytes"),
                   "stop");
  }
}

}  // namespace shoal::serve
