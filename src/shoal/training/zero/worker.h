#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "shoal/training/zero/offload_buffer.h"
#include "shoal/training/zero/policy.h"

namespace shoal::zero {

// Divides the rank's cores between training and a background worker, until it is destroyed. If either side
// would get none, both use them all.
class CoreSplit {
 public:
  // `gpu_share` is the worker's default fraction of the cores in GPU training. On a CPU the default is 0.
  CoreSplit(const Policy& policy, double gpu_share);
  CoreSplit(const CoreSplit&) = delete;
  CoreSplit& operator=(const CoreSplit&) = delete;
  ~CoreSplit();

  int worker_threads() const { return worker_threads_; }

  // Binds the calling thread, and the thread pool that its loops will start, to the worker's cores.
  void bind_worker_thread() const;

 private:
  int rank_threads_;
  int worker_threads_;
  bool divided_ = false;
  std::vector<int> rank_cores_, worker_cores_;  // Empty unless the rank has its cores to itself.
};

// A thread that runs operations on host buffers, in order. The next user of a buffer waits for just that
// operation and gets its exception, if any, so no result depends on timing.
class Worker {
 public:
  explicit Worker(const CoreSplit& cores);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Waits for all queued operations.
  ~Worker();

  void start(ChunkedOp op);

  // Cancels the operations that have not started.
  void skip_waiting();

 private:
  struct Job {
    ChunkedOp op;
    std::vector<OffloadBuffer> buffers;  // The aliases to which `op.accesses` point.
    std::promise<void> done;
    bool wanted = true;
  };

  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool closing_ = false;
  std::jthread thread_;
};

}  // namespace shoal::zero
