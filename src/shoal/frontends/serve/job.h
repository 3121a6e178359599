#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "shoal/frontends/serve/responses.h"
#include "shoal/inference/reply.h"

namespace shoal::serve {

using Clock = std::chrono::steady_clock;

// Writes replies in one protocol. A non-streamed reply is built by merging the chunks that would have been
// streamed, so the two cannot differ. Merging concatenates strings and lists, and replaces other values.
class Format {
 public:
  virtual ~Format() = default;

  // Returns null if this output gives nothing to send.
  virtual Json chunk(int64_t sequence, const inference::Output& output) = 0;

  virtual Json event(Json chunk) const = 0;
  virtual Json last_event() const { return nullptr; }  // Null if there is none.
  virtual Json response(Json answers) const = 0;       // Takes each sequence's merged chunks.
};

// An HTTP request, turned into engine requests and the format of its reply.
struct ParsedRequest {
  std::vector<inference::Request> sequences;
  bool streams;
  std::unique_ptr<Format> format;

  // Adds `count` samples. A repeated prompt gets new samples under the same seed, as in `shoal generate`.
  void add_samples(inference::Request request, int64_t count);
};

// This limits a non-streamed reply, in which each log-probability holds up to half a kilobyte until the end.
inline constexpr int64_t kMaxLogprobs = 1 << 20;

// A request in progress, and the client that waits for it. One thread at a time uses it.
class Job {
 public:
  Job(ParsedRequest parsed, std::shared_ptr<ResponseWriter> client, Clock::time_point arrival);

  Clock::time_point arrival() const { return arrival_; }
  int64_t size() const { return std::ssize(answers_); }
  int64_t kept_logprobs() const { return kept_logprobs_; }
  bool is_abandoned() const { return client_->is_abandoned(); }

  // Sends the response's headers if the client streams.
  void accept();
  std::vector<inference::Request> take_sequences() { return std::move(parsed_.sequences); }

  // Adds one token, and sends the reply after the last. Throws an ApiError if the reply grows too large.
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
