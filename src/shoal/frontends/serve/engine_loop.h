#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <vector>

#include "shoal/frontends/serve/job.h"
#include "shoal/frontends/serve/metrics.h"
#include "shoal/inference/engine.h"

namespace shoal::serve {

// The engine's thread: it takes jobs from the others, runs passes, and hands each token to its job.
class EngineLoop {
 public:
  // At most `capacity` sequences are queued, running or not.
  EngineLoop(inference::Engine& engine, Metrics& metrics, int64_t capacity)
      : engine_(engine), metrics_(metrics), capacity_(capacity) {}

  // For any thread. A sequence that can never be served is an InputError.
  void check(const ParsedRequest& parsed) const;

  // For any thread. A 429 unless the queue can take that many more.
  std::optional<ApiError> queue_full_error(int64_t sequences) const;

  // For any thread. The job is accepted, or else its client is told why not.
  void submit(std::shared_ptr<Job> job);
  int64_t queued() const { return queued_; }

  // Runs one pass, or waits a moment for work. Throws if the engine or a rank has failed.
  void step();

  // Ends every job with this error, later ones too.
  void fail_all(const ApiError& error);

 private:
  struct Sequence {
    std::shared_ptr<Job> job;
    int64_t index;  // In its job.
    std::optional<Clock::time_point> last_token;
  };

  std::vector<std::shared_ptr<Job>> take_arrivals();
  void start(const std::shared_ptr<Job>& job);
  void deliver(const inference::Event& event, Clock::time_point now);
  void limit_kept_logprobs();
  void fail(Job& job, const ApiError& error);
  void cancel_if(Metrics::FinishReason reason, const std::function<bool(const Job&)>& is_over);
  void retire(inference::RequestId id, Metrics::FinishReason reason);

  inference::Engine& engine_;
  Metrics& metrics_;
  const int64_t capacity_;
  std::atomic<int64_t> queued_ = 0;

  std::mutex mutex_;  // Of the next three.
  std::condition_variable has_arrivals_;
  std::vector<std::shared_ptr<Job>> arrivals_;
  std::optional<ApiError> failure_;

  std::map<inference::RequestId, Sequence> sequences_;
};

}  // namespace shoal::serve
