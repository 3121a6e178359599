#pragma once

#include <ctime>
#include <optional>
#include <string>

#include "shoal/frontends/serve/body.h"
#include "shoal/frontends/serve/job.h"
#include "shoal/inference/reply.h"
#include "shoal/io/data/encoder.h"

namespace shoal::serve {

// What the protocols need to know about the model or adapter that a request names. It never changes, so any
// thread may read it.
struct ServedModel {
  std::string name;
  std::time_t created;
  const data::Encoder& encoder;
  const inference::ReplyContext& engine;
  int64_t max_length;     // The most tokens in a prompt and its reply together.
  int64_t max_sequences;  // The queue's capacity, which also limits one request.
  nn::AdapterId adapter = nn::kOwnAdapter;
};

// Returns what the client `asked` for, which must fit the context. If it did not ask, returns the least of
// the protocol's `fallback`, the model's max_new_tokens and the remaining context.
int64_t resolve_max_new_tokens(const ServedModel& model, int64_t prompt_tokens, std::optional<int64_t> asked,
                               std::optional<int64_t> fallback);

// Each refuses a request that would take an undue share of the server.
void require_few_sequences(const ServedModel& model, int64_t count);
void require_few_stops(const inference::GenerationOptions& options);

// Each function parses one route's body, which can be slow for a large one, or throws an InputError.
ParsedRequest read_completion(const Body& body, const ServedModel& model);
ParsedRequest read_chat(const Body& body, const ServedModel& model);
ParsedRequest read_response(const Body& body, const ServedModel& model);
ParsedRequest read_mii(const Body& body, const ServedModel& model);

}  // namespace shoal::serve
