#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "shoal/frontends/serve/responses.h"
#include "shoal/inference/reply.h"

namespace shoal::serve {

using Clock = std::chrono::steady_clock;

// How one protocol writes a reply. A sequence's whole answer is the sum of its pieces: strings and lists are
// joined, and other values replaced. A streamed reply therefore cannot differ from one that is not.
class Format {
 public:
  virtual ~Format() = default;

  // Null if this output gives nothing to send.
  virtual Json chunk(int64_t sequence, const inference::Output& output) = 0;

  virtual Json event(Json chunk) const = 0;
  virtual Json last_event() const { return nullptr; }  // Null if there is none.
  virtual Json response(Json answers) const = 0;       // From a list, by sequence.
};

// What a request asks for.
struct ParsedRequest {
  std::vector<inference::Request> sequences;
  bool streams;
  std::unique_ptr<Format> format;

  // As in a file of prompts, one that is repeated gets new samples under the same seed.
  void add_samples(inference::Request request, int64_t count);
};

// Of one reply that is not streamed. Each takes up to half a kilobyte until the reply is complete.
inline constexpr int64_t kMaxLogprobs = 1 << 20;

// An parsed and the client that waits for it. One thread at a time uses it.
class Job {
 public:
  Job(ParsedRequest parsed, std::shared_ptr<ResponseWriter> client, Clock::time_point arrival);

  Clock::time_point arrival() const { return arrival_; }
  int64_t size() const { return std::ssize(answers_); }
  int64_t kept_logprobs() const { return kept_logprobs_; }
  bool is_abandoned() const { return client_->is_abandoned(); }

  // Tells a client that streams that it is in the queue.
  void accept();
  std::vector<inference::Request> take_sequences() { return std::move(parsed_.sequences); }

  // The reply ends with the last output of the last sequence. One that grows too large is an ApiError.
  void add(int64_t sequence, const inference::Output& output);
  void fail(const ApiError& error);

 private:
  void finish();

  ParsedRequest parsed_;
  std::shared_ptr<ResponseWriter> client_;
  Clock::time_point arrival_;
  Json answers_;
  int64_t unfinished_;
  int64_t kept_logprobs_ = 0;
  bool has_begun_events_ = false;
};

}  // namespace shoal::serve
