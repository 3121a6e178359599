#include "shoal/training/zero/worker.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>

#include <cmath>

#include "shoal/core/log.h"
#include "shoal/core/parallel.h"
#include "shoal/core/resources.h"

namespace shoal::zero {

CoreSplit::CoreSplit(const Policy& policy, double gpu_share)
    : rank_threads_(thread_count()), worker_threads_(policy.on_gpu ? rank_threads_ : 1) {
  const double share = policy.offload.worker_core_share.value_or(policy.on_gpu ? gpu_share : 0);
  const auto for_training = [&](int cores) {
    return static_cast<int>(std::ceil((1 - share) * cores - 1e-9));
  };
  const int training_threads = for_training(rank_threads_);
  divided_ = training_threads > 0 && training_threads < rank_threads_;
  if (!divided_) return;
  worker_threads_ = rank_threads_ - training_threads;
  at::set_num_threads(training_threads);

  // Ranks that are not bound share all cores, so binding here would crowd their workers onto the same few.
  const bool alone = rank_from_environment().value_or(RankInfo()).local_size == 1;
  const std::vector<int> cores = with_siblings_together(cores_of(0));
  const auto boundary = cores.begin() + std::ssize(cores) * training_threads / rank_threads_;
  if ((alone || allowed_cores() < cores_of_all_ranks()) && boundary != cores.begin()) {
    rank_cores_ = cores;
    worker_cores_.assign(boundary, cores.end());
    bind_all_threads(std::vector(cores.begin(), boundary));
  }
  log_info("Threads a rank: ", training_threads, " for training and ", worker_threads_,
           " for the optimizer's worker", rank_cores_.empty() ? "" : ", on separate cores");
}

CoreSplit::~CoreSplit() {
  if (divided_) at::set_num_threads(rank_threads_);
  if (!rank_cores_.empty()) bind_all_threads(rank_cores_);
}

void CoreSplit::bind_worker_thread() const {
  if (!worker_cores_.empty()) bind_this_thread(worker_cores_);
  at::get_num_threads();  // ATen sets a thread's count on first use, which would undo the next line.
  set_thread_count(worker_threads_);
}

Worker::Worker(const CoreSplit& cores)
    : thread_([this, &cores] {
        cores.bind_worker_thread();
        serve();
      }) {}

Worker::~Worker() {
  const std::scoped_lock lock(mutex_);
  closing_ = true;
  changed_.notify_one();
}

void Worker::start(ChunkedOp op) {
  Job job{.op = std::move(op)};
  const std::shared_future<void> done = job.done.get_future();
  job.buffers.reserve(job.op.accesses.size());
  for (Access& access : job.op.accesses)
    access.buffer = &job.buffers.emplace_back(access.buffer->share_with_worker(done));
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  changed_.notify_one();
}

void Worker::skip_waiting() {
  const std::scoped_lock lock(mutex_);
  for (Job& job : jobs_) job.wanted = false;
}

void Worker::serve() {
  const at::NoGradGuard no_graph;
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    try {
      // This also passes on the exception of an earlier job.
      for (OffloadBuffer& buffer : job.buffers) buffer.wait_for_worker();
      if (job.wanted) for_each_chunk(job.op);
      job.done.set_value();
    } catch (...) {
      job.done.set_exception(std::current_exception());
    }
  }
}

}  // namespace shoal::zero
