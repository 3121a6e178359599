#pragma once

#include <c10/core/Event.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <thread>

namespace shoal::accelerator {

// Runs jobs in order, overlapped with the main computation. On the CPU it is a single background thread. On a
// GPU it is a stream, on which each job waits for the work that was queued before it was submitted.
class SideStream {
 public:
  class Event {
   public:
    bool valid() const { return submitted_.valid(); }

    // Orders the caller's later work after the job, and rethrows the job's exception. On a GPU the host does
    // not wait for the device. Once a job fails, all later jobs fail with the same exception.
    void get();

   private:
    friend class SideStream;
    std::future<void> submitted_;
    std::shared_ptr<c10::Event> finished_;
  };

  // Async jobs, which only queue work on a GPU, run on the caller's thread. All ranks then queue their
  // collectives in the same order, without which the collectives of two groups can deadlock.
  explicit SideStream(bool jobs_are_async = false);
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  // Waits for the running job, and drops the rest.
  ~SideStream();

  Event submit(std::function<void()> work);

 private:
  struct Job {
    std::function<void()> work;
    std::promise<void> done;
  };

  void run_jobs();

  std::optional<c10::Stream> stream_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace shoal::accelerator
