#include "shoal/frontends/serve/format.h"

#include "shoal/io/data/fields.h"

namespace shoal::serve {
namespace {

void merge_chunk(Json& sum, Json&& chunk) {
  if (sum.is_object() && chunk.is_object()) {
    for (auto& [key, value] : chunk.get_ref<Json::object_t&>()) merge_chunk(sum[key], std::move(value));
  } else if (sum.is_array() && chunk.is_array()) {
    for (Json& item : chunk) sum.push_back(std::move(item));
  } else if (sum.is_string() && chunk.is_string()) {
    sum.get_ref<std::string&>() += chunk.get_ref<const std::string&>();
  } else if (!chunk.is_null()) {
    sum = std::move(chunk);
  }
}

}  // namespace

Format::Events ChunkFormat::add(int64_t sequence, const inference::Output& output, bool streams) {
  Json next = chunk(sequence, output);
  if (streams) return next.is_null() ? Events() : Events{{.data = line_of(event(std::move(next)))}};
  if (data::find_field(next, "logprobs") != nullptr) {
    kept_logprobs_ += (1 + std::ssize(output.score.likeliest)) * (1 + std::ssize(output.prompt_scores));
  }
  if (kept_logprobs_ > kMaxLogprobs) {
    throw ApiError(400, concat("the reply would list more than ", kMaxLogprobs,
                               " log-probabilities; ask for fewer, or stream it"));
  }
  merge_chunk(answers_[sequence], std::move(next));
  return {};
}

Format::Events ChunkFormat::last_events() {
  Events events;
  if (const Json last = last_event(); !last.is_null()) events.push_back({.data = line_of(last)});
  events.push_back({.data = "[DONE]"});
  return events;
}

}  // namespace shoal::serve
