#include "shoal/frontends/serve/job.h"

#include <algorithm>

namespace shoal::serve {

void ParsedRequest::add_samples(inference::Request request, int64_t count) {
  request.sample = std::ranges::count(sequences, request.prompt, &inference::Request::prompt);
  for (; count > 0; --count, ++request.sample) sequences.push_back(request);
}

Job::Job(ParsedRequest parsed, std::shared_ptr<ResponseWriter> client, Clock::time_point arrival)
    : parsed_(std::move(parsed)),
      client_(std::move(client)),
      arrival_(arrival),
      size_(std::ssize(parsed_.sequences)),
      unfinished_(size_) {}

void Job::accept() {
  if (!parsed_.streams) return;
  has_begun_events_ = true;
  client_->begin_events();
  send(parsed_.format->first_events());
}

void Job::add(int64_t sequence, const inference::Output& output) {
  send(parsed_.format->add(sequence, output, parsed_.streams));
  if (!output.finish || --unfinished_ > 0) return;
  if (!parsed_.streams) return client_->respond(json_response(parsed_.format->take_whole_reply()));
  send(parsed_.format->last_events());
  client_->end_events();
}

void Job::fail(const ApiError& error) {
  if (!has_begun_events_) return client_->respond(error_response(error));
  send(parsed_.format->error_events(error));
  client_->end_events();
}

void Job::send(const Format::Events& events) {
  for (const ServerEvent& event : events) client_->send_event(event);
}

}  // namespace shoal::serve
