#pragma once

#include <string>
#include <vector>

#include "shoal/frontends/serve/api_error.h"
#include "shoal/inference/reply.h"

namespace shoal::serve {

// This limits a reply that keeps its log-probabilities until its end, as each holds up to half a kilobyte.
inline constexpr int64_t kMaxLogprobs = 1 << 20;

// Writes the reply to one request in one protocol, as a stream of events or as a whole.
class Format {
 public:
  using Events = std::vector<ServerEvent>;

  virtual ~Format() = default;

  // Takes a sequence's next token. If the client `streams`, it returns the events to send now, and otherwise
  // it keeps what the whole reply needs. Throws an ApiError if the reply grows too large.
  virtual Events add(int64_t sequence, const inference::Output& output, bool streams) = 0;
  virtual Json take_whole_reply() = 0;

  // A stream begins with the first events, and ends with either the last events or those for an error.
  virtual Events first_events() = 0;
  virtual Events last_events() = 0;
  virtual Events error_events(const ApiError& error) = 0;

  virtual int64_t kept_logprobs() const = 0;
};

// A protocol in which each token gives a chunk. The whole reply is built by merging the chunks that would
// have been streamed, so the two cannot differ. Merging concatenates strings and lists, and replaces other
// values.
class ChunkFormat : public Format {
 public:
  Events add(int64_t sequence, const inference::Output& output, bool streams) final;
  Json take_whole_reply() final { return response(std::move(answers_)); }
  Events first_events() final { return {}; }
  Events last_events() final;
  Events error_events(const ApiError& error) final { return {{.data = line_of(error.json())}}; }
  int64_t kept_logprobs() const final { return kept_logprobs_; }

 protected:
  // Returns null if this output gives nothing to send.
  virtual Json chunk(int64_t sequence, const inference::Output& output) = 0;

  virtual Json event(Json chunk) const = 0;
  virtual Json last_event() const { return nullptr; }  // Null if there is none.
  virtual Json response(Json answers) const = 0;       // Takes each sequence's merged chunks.

 private:
  Json answers_ = Json::array();
  int64_t kept_logprobs_ = 0;
};

}  // namespace shoal::serve
