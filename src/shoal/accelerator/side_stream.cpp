#include "shoal/accelerator/side_stream.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>

#include "shoal/base/parallel.h"

namespace shoal::accelerator {

SideStream::SideStream() : thread_([this] { run_jobs(); }) {}

SideStream::~SideStream() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

SideStream::Event SideStream::submit(std::function<void()> work) {
  std::unique_lock lock(mutex_);
  Event event = jobs_.emplace_back(Job{.work = std::move(work)}).done.get_future();
  lock.unlock();
  changed_.notify_one();
  return event;
}

void SideStream::run_jobs() {
  at::get_num_threads();  // ATen sets a thread's count at first use, which would undo the next line.
  keep_loops_on_this_thread();
  const at::NoGradGuard no_graph;
  std::exception_ptr failure;
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !jobs_.empty(); });
    if (closing_) return;
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    try {
      if (failure) std::rethrow_exception(failure);
      job.work();
      job.done.set_value();
    } catch (...) {
      failure = std::current_exception();
      job.done.set_exception(failure);
    }
  }
}

}  // namespace shoal::accelerator
