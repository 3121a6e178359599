#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace shoal::accelerator {

// Runs jobs in order, beside the main computation. On the CPU that is one thread, without a pool of its own.
class SideStream {
 public:
  // get() waits for the job and rethrows its failure. Once a job fails, the later ones fail the same way.
  using Event = std::future<void>;

  SideStream();
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  // Waits for the job under way, and drops the rest.
  ~SideStream();

  Event submit(std::function<void()> work);

 private:
  struct Job {
    std::function<void()> work;
    std::promise<void> done;
  };

  void run_jobs();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace shoal::accelerator
