#include "shoal/frontends/serve/engine_loop.h"

#include <set>

#include "shoal/core/log.h"

namespace shoal::serve {
namespace {

using FinishReason = Metrics::FinishReason;
using Latency = Metrics::Latency;

// An idle server notices a signal or a lost rank within this time.
constexpr std::chrono::milliseconds kIdlePoll(100);

double seconds_of(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace

void EngineLoop::check(const ParsedRequest& parsed) const {
  for (const inference::Request& sequence : parsed.sequences) engine_.check(sequence);
}

std::optional<ApiError> EngineLoop::queue_full_error(int64_t sequences) const {
  if (queued_ + sequences <= capacity_) return std::nullopt;
  return ApiError(429, concat("the queue of ", capacity_, " sequences is full; try again soon"));
}

void EngineLoop::submit(std::shared_ptr<Job> job) {
  const std::scoped_lock lock(mutex_);
  if (failure_) return job->fail(*failure_);
  if (const std::optional<ApiError> refusal = queue_full_error(job->size())) return job->fail(*refusal);
  queued_ += job->size();
  job->accept();
  arrivals_.push_back(std::move(job));
  has_arrivals_.notify_one();
}

std::vector<std::shared_ptr<Job>> EngineLoop::take_arrivals() {
  std::unique_lock lock(mutex_);
  if (engine_.is_idle()) has_arrivals_.wait_for(lock, kIdlePoll, [&] { return !arrivals_.empty(); });
  return std::exchange(arrivals_, {});
}

void EngineLoop::start(const std::shared_ptr<Job>& job) {
  int64_t index = 0;
  for (inference::Request& request : job->take_sequences()) {
    metrics_.record_prompt(std::ssize(request.prompt));
    sequences_[engine_.add(std::move(request))] = {job, index++};
  }
}

void EngineLoop::step() {
  for (const std::shared_ptr<Job>& job : take_arrivals()) start(job);
  cancel_if(FinishReason::Abandoned, &Job::is_abandoned);
  if (engine_.is_idle()) return engine_.check_ranks();
  const std::vector<inference::Event> events = engine_.step();
  // Metrics are updated first, so that a client that has its reply finds it counted.
  metrics_.record_engine(engine_.occupancy(), engine_.statistics());
  const Clock::time_point now = Clock::now();
  for (const inference::Event& event : events) deliver(event, now);
  limit_kept_logprobs();
}

// All unfinished replies together may hold twice kMaxLogprobs. Beyond that, the largest one fails.
void EngineLoop::limit_kept_logprobs() {
  while (true) {
    int64_t total = 0;
    std::shared_ptr<Job> largest;
    const Job* previous = nullptr;  // A job's sequences are adjacent.
    for (const auto& [id, sequence] : sequences_) {
      if (std::exchange(previous, sequence.job.get()) == sequence.job.get()) continue;
      total += sequence.job->kept_logprobs();
      if (!largest || sequence.job->kept_logprobs() > largest->kept_logprobs()) largest = sequence.job;
    }
    if (total <= 2 * kMaxLogprobs) return;
    fail(*largest,
         {429, "the unfinished replies list too many log-probabilities; stream it, or try again soon"});
  }
}

void EngineLoop::deliver(const inference::Event& event, Clock::time_point now) {
  const auto found = sequences_.find(event.request);
  if (found == sequences_.end()) return;  // Its job has just failed.
  const auto [job, index, last_token] = found->second;
  if (event.failure) {
    log_warning("a request failed: ", *event.failure);
    return fail(*job, {500, *event.failure});
  }
  found->second.last_token = now;
  metrics_.record_latency(last_token ? Latency::NextToken : Latency::FirstToken,
                          seconds_of(now - last_token.value_or(job->arrival())));
  if (const std::optional<inference::Finish> finish = event.output.finish) {
    metrics_.record_latency(Latency::WholeReply, seconds_of(now - job->arrival()));
    retire(event.request, finish == inference::Finish::Stop ? FinishReason::Stop : FinishReason::Length);
  }
  try {
    job->add(index, event.output);
  } catch (const ApiError& error) {
    fail(*job, error);
  }
}

void EngineLoop::fail(Job& job, const ApiError& error) {
  cancel_if(FinishReason::Error, [&](const Job& other) { return &other == &job; });
  job.fail(error);
}

void EngineLoop::cancel_if(FinishReason reason, const std::function<bool(const Job&)>& is_over) {
  std::vector<inference::RequestId> over;
  for (const auto& [id, sequence] : sequences_) {
    if (is_over(*sequence.job)) over.push_back(id);
  }
  for (const inference::RequestId id : over) engine_.cancel(id);
  metrics_.record_engine(engine_.occupancy(), engine_.statistics());
  for (const inference::RequestId id : over) retire(id, reason);
}

void EngineLoop::retire(inference::RequestId id, FinishReason reason) {
  metrics_.record_finish(reason);
  --queued_;
  sequences_.erase(id);
}

void EngineLoop::fail_all(const ApiError& error) {
  const std::scoped_lock lock(mutex_);
  failure_ = error;
  std::set<std::shared_ptr<Job>> jobs(arrivals_.begin(), arrivals_.end());
  for (const auto& [id, sequence] : sequences_) jobs.insert(sequence.job);
  for (const std::shared_ptr<Job>& job : jobs) job->fail(error);
}

}  // namespace shoal::serve
