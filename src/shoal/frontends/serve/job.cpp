#include "shoal/frontends/serve/job.h"

#include <algorithm>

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

void ParsedRequest::add_samples(inference::Request request, int64_t count) {
  request.sample = std::ranges::count(sequences, request.prompt, &inference::Request::prompt);
  for (; count > 0; --count, ++request.sample) sequences.push_back(request);
}

Job::Job(ParsedRequest parsed, std::shared_ptr<ResponseWriter> client, Clock::time_point arrival)
    : parsed_(std::move(parsed)),
      client_(std::move(client)),
      arrival_(arrival),
      answers_(parsed_.sequences.size(), nullptr),
      unfinished_(size()) {}

void Job::accept() {
  has_begun_events_ = parsed_.streams;
  if (has_begun_events_) client_->begin_events();
}

void Job::add(int64_t sequence, const inference::Output& output) {
  Json chunk = parsed_.format->chunk(sequence, output);
  if (!parsed_.streams) {
    if (data::find_field(chunk, "logprobs") != nullptr) {
      kept_logprobs_ += (1 + std::ssize(output.score.likeliest)) * (1 + std::ssize(output.prompt_scores));
    }
    if (kept_logprobs_ > kMaxLogprobs) {
      throw ApiError(400, concat("the reply would list more than ", kMaxLogprobs,
                                 " log-probabilities; ask for fewer, or stream it"));
    }
    merge_chunk(answers_[sequence], std::move(chunk));
  } else if (!chunk.is_null()) {
    client_->send_event(line_of(parsed_.format->event(std::move(chunk))));
  }
  if (output.finish && --unfinished_ == 0) finish();
}

void Job::finish() {
  if (!parsed_.streams) return client_->respond(json_response(parsed_.format->response(std::move(answers_))));
  if (const Json last = parsed_.format->last_event(); !last.is_null()) client_->send_event(line_of(last));
  client_->send_event("[DONE]");
  client_->end_events();
}

void Job::fail(const ApiError& error) {
  if (!has_begun_events_) return client_->respond(error_response(error));
  client_->send_event(line_of(error.json()));
  client_->end_events();
}

}  // namespace shoal::serve
