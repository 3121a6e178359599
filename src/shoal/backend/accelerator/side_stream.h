#pragma once

#include <c10/core/Event.h>

#include <functional>
#include <future>
#include <optional>

#include "shoal/core/thread_pool.h"

namespace shoal::accelerator {

// Runs jobs in order, overlapped with the main computation. On the CPU it is a single background thread. On a
// GPU it is a stream, on which each job waits for the work that was queued before it was submitted.
// The destructor waits for the running job, and drops the rest.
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

  Event submit(std::function<void()> work);

 private:
  std::optional<c10::Stream> stream_;
  std::exception_ptr failure_;  // Only the background thread uses it.
  std::optional<ThreadPool> thread_;
};

}  // namespace shoal::accelerator
