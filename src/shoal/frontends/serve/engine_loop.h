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

// Drives the engine from one thread. It takes jobs from other threads, and passes each token to its job.
class EngineLoop {
 public:
  // At most `capacity` sequences are queued, running or not.
  EngineLoop(inference::Engine& engine, Metrics& metrics, int64_t capacity)
      : engine_(engine), metrics_(metrics), capacity_(capacity) {}

  // These four are thread-safe. This one throws an InputError for a sequence that can never be served.
  void check(const ParsedRequest& parsed) const;

  // Returns a 429 unless the queue can take that many more sequences.
  std::optional<ApiError> queue_full_error(int64_t sequences) const;

  // Queues the job, or else tells its client why it was refused.
  void submit(std::shared_ptr<Job> job);
  int64_t queued() const { return queued_; }

  // Runs one engine step, or waits briefly for work. Throws if the engine or a rank has failed.
  void step();

  // Fails every current and future job with this error.
  void fail_all(const ApiError& error);

 private:
  struct Sequence {
    std::shared_ptr<Job> job;
    int64_t index;  // Its index in the job.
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

  std::mutex mutex_;  // Guards the next three members.
  std::condition_variable has_arrivals_;
  std::vector<std::shared_ptr<Job>> arrivals_;
  std::optional<ApiError> failure_;

  std::map<inference::RequestId, Sequence> sequences_;
};

}  // namespace shoal::serve
