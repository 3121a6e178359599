#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "shoal/frontends/serve/format.h"

namespace shoal::serve {

using Clock = std::chrono::steady_clock;

// Compiles the grammar of a request's replies, which may take seconds, or throws an ApiError. It calls `poll`
// often, which may throw to end the work.
using Constraint =
    std::function<grammar::GrammarPtr(const std::function<void()>& poll, std::string_view cache_salt)>;

// An HTTP request, turned into engine requests and the format of its reply.
struct ParsedRequest {
  std::vector<inference::Request> sequences;
  bool streams;
  std::unique_ptr<Format> format;
  Constraint constraint;  // Empty if the replies are free.

  // Adds `count` samples. A repeated prompt gets new samples under the same seed, as in `shoal generate`.
  void add_samples(inference::Request request, int64_t count);
};

// A request in progress, and the client that waits for it. One thread at a time uses it.
class Job {
 public:
  Job(ParsedRequest parsed, std::shared_ptr<ResponseWriter> client, Clock::time_point arrival);

  Clock::time_point arrival() const { return arrival_; }
  int64_t size() const { return size_; }
  int64_t kept_logprobs() const { return parsed_.format->kept_logprobs(); }
  bool is_abandoned() const { return client_->is_abandoned(); }

  // Sends the response's headers and first events if the client streams.
  void accept();
  std::vector<inference::Request> take_sequences() { return std::move(parsed_.sequences); }

  // Adds one token, and sends the reply after the last. Throws an ApiError if the reply grows too large.
  void add(int64_t sequence, const inference::Output& output);
  void fail(const ApiError& error);

 private:
  void send(const Format::Events& events);

  ParsedRequest parsed_;
  std::shared_ptr<ResponseWriter> client_;
  Clock::time_point arrival_;
  int64_t size_;
  int64_t unfinished_;
  bool has_begun_events_ = false;
};

}  // namespace shoal::serve
