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
  if (stream_ && jobs_are_async) return;
  thread_.emplace(1).post([] {
    at::get_num_threads();  // ATen sets a thread's count at first use, which would undo the next line.
    set_thread_count(1);
  });
}

SideStream::Event SideStream::submit(std::function<void()> work) {
  Event event;
  if (stream_) {
    event.finished_ = std::make_shared<c10::Event>(stream_->device_type());
    work = on_stream(*stream_, std::move(work), event.finished_);
  }
  const auto done = std::make_shared<std::promise<void>>();
  event.submitted_ = done->get_future();
  auto run = [done, work = std::move(work)] {
    const at::NoGradGuard no_graph;
    work();
    done->set_value();
  };
  if (!thread_) {
    run();
    return event;
  }
  thread_->post([this, done, run = std::move(run)] {
    try {
      if (failure_) std::rethrow_exception(failure_);
      run();
    } catch (...) {
      failure_ = std::current_exception();
      done->set_exception(failure_);
    }
  });
  return event;
}

}  // namespace shoal::accelerator
