#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "shoal/training/zero/offload_buffer.h"
#include "shoal/training/zero/policy.h"

namespace shoal::zero {

// Divides the rank's cores between training and a background worker, for as long as it lives. If either side
// would get none, both use them all.
class CoreSplit {
 public:
  // `gpu_share` is the worker's unless the config gives one. On the CPU, training keeps every core by
  // default.
  CoreSplit(const Policy& policy, double gpu_share);
  CoreSplit(const CoreSplit&) = delete;
  CoreSplit& operator=(const CoreSplit&) = delete;
  ~CoreSplit();

  int worker_threads() const { return worker_threads_; }

  // Moves the calling thread, and the pool that its loops will start, to the worker's side.
  void bind_worker_thread() const;

 private:
  int rank_threads_;
  int worker_threads_;
  bool divided_ = false;
  std::vector<int> rank_cores_, worker_cores_;  // Empty unless the rank has its cores to itself.
};

// Does visits to host stores in the background, in order. Whoever needs one of their stores waits for just
// that visit, and gets its failure if it had one, so no result depends on timing.
class Worker {
 public:
  explicit Worker(const CoreSplit& cores);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Finishes what it was given.
  ~Worker();

  void start(ChunkedOp op);

  // The results of the visits not yet begun are no longer wanted.
  void skip_waiting();

 private:
  struct Job {
    ChunkedOp op;
    std::vector<OffloadBuffer> buffers;  // Those of the visit's accesses.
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
