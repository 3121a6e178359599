#include "shoal/frontends/serve/job.h"

#include <algorithm>

#include "shoal/io/data/fields.h"

namespace shoal::serve {
namespace {

void add_piece(Json& sum, Json&& piece) {
  if (sum.is_object() && piece.is_object()) {
    for (auto& [key, value] : piece.get_ref<Json::object_t&>()) add_piece(sum[key], std::move(value));
  } else if (sum.is_array() && piece.is_array()) {
    for (Json& item : piece) sum.push_back(std::move(item));
  } else if (sum.is_string() && piece.is_string()) {
    sum.get_ref<std::string&>() += piece.get_ref<const std::string&>();
  } else if (!piece.is_null()) {
    sum = std::move(piece);
  }
}

}  // namespace

void Order::add_samples(inference::Request request, int64_t count) {
  request.sample = std::ranges::count(sequences, request.prompt, &inference::Request::prompt);
  for (; count > 0; --count, ++request.sample) sequences.push_back(request);
}

Job::Job(Order order, std::shared_ptr<Exchange> client, Clock::time_point arrival)
    : order_(std::move(order)),
      client_(std::move(client)),
      arrival_(arrival),
      answers_(order_.sequences.size(), nullptr),
      unfinished_(size()) {}

void Job::accept() {
  has_begun_events_ = order_.streams;
  if (has_begun_events_) client_->begin_events();
}

void Job::add(int64_t sequence, const inference::Output& output) {
  Json piece = order_.format->piece(sequence, output);
  if (!order_.streams) {
    if (data::find_field(piece, "logprobs") != nullptr) {
      kept_logprobs_ += (1 + std::ssize(output.score.likeliest)) * (1 + std::ssize(output.prompt_scores));
    }
    if (kept_logprobs_ > kMostLogprobs) {
      throw ApiError(400, concat("the reply would list more than ", kMostLogprobs,
                                 " log-probabilities; ask for fewer, or stream it"));
    }
    add_piece(answers_[sequence], std::move(piece));
  } else if (!piece.is_null()) {
    client_->send_event(line_of(order_.format->event(std::move(piece))));
  }
  if (output.finish && --unfinished_ == 0) finish();
}

void Job::finish() {
  if (!order_.streams) return client_->respond(json_response(order_.format->whole(std::move(answers_))));
  if (const Json last = order_.format->last_event(); !last.is_null()) client_->send_event(line_of(last));
  client_->send_event("[DONE]");
  client_->end_events();
}

void Job::fail(const ApiError& error) {
  if (!has_begun_events_) return client_->respond(error_response(error));
  client_->send_event(line_of(error.json()));
  client_->end_events();
}

}  // namespace shoal::serve
