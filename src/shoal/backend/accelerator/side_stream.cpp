#include "shoal/backend/accelerator/side_stream.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/StreamGuard.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/parallel.h"

namespace shoal::accelerator {

namespace {

c10::impl::VirtualGuardImpl streams() { return c10::impl::VirtualGuardImpl(device().type()); }

std::function<void()> on_stream(c10::Stream stream, std::function<void()> work,
                                const std::shared_ptr<c10::Event>& finished) {
  const auto submitted = std::make_shared<c10::Event>(stream.device_type());
  submitted->record(streams().getStream(stream.device()));
  return [=, work = std::move(work)] {
    const c10::StreamGuard guard(stream);
    submitted->block(stream);
    work();
    finished->record(stream);
  };
}

}  // namespace

void SideStream::Event::get() {
  submitted_.get();
  if (finished_) finished_->block(streams().getStream(device()));
}

SideStream::SideStream(bool jobs_are_async) {
  if (!device().is_cpu()) stream_ = streams().getStreamFromGlobalPool(device(), /*isHighPriority=*/true);
  if (!stream_ || !jobs_are_async) thread_ = std::thread([this] { run_jobs(); });
}

SideStream::~SideStream() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

SideStream::Event SideStream::submit(std::function<void()> work) {
  Event event;
  if (stream_) {
    event.finished_ = std::make_shared<c10::Event>(stream_->device_type());
    work = on_stream(*stream_, std::move(work), event.finished_);
  }
  Job job{.work = std::move(work)};
  event.submitted_ = job.done.get_future();
  if (!thread_.joinable()) {
    const at::NoGradGuard no_graph;
    job.work();
    job.done.set_value();
    return event;
  }
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  lock.unlock();
  changed_.notify_one();
  return event;
}

void SideStream::run_jobs() {
  at::get_num_threads();  // ATen sets a thread's count at first use, which would undo the next line.
  set_thread_count(1);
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
