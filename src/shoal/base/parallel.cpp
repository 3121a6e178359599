#include "shoal/base/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

// The GNU OpenMP runtime in the torch wheel, called directly: clang's -fopenmp would link a second runtime.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
int omp_get_max_threads();
int omp_in_parallel();
void omp_set_num_threads(int threads);
}

namespace shoal {
namespace {

struct Loop {
  const std::function<void(int64_t)>& task;
  int64_t count;
  std::atomic<int64_t> next = 0;
  std::mutex failure_mutex;
  int64_t failed_index = count;
  std::exception_ptr failure;
};

void claim_tasks(void* argument) {
  Loop& loop = *static_cast<Loop*>(argument);
  for (int64_t index = loop.next++; index < loop.count; index = loop.next++) {
    try {
      loop.task(index);
    } catch (...) {
      loop.next = loop.count;
      const std::scoped_lock lock(loop.failure_mutex);
      if (index < loop.failed_index) {
        loop.failed_index = index;
        loop.failure = std::current_exception();
      }
    }
  }
}

}  // namespace

int thread_count() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

void keep_loops_on_this_thread() { omp_set_num_threads(1); }

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  if (count <= 1 || thread_count() == 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  Loop loop{.task = task, .count = count};
  // Always the whole team: the runtime ends and restarts threads when the size changes.
  GOMP_parallel(claim_tasks, &loop, 0, 0);
  if (loop.failure) std::rethrow_exception(loop.failure);
}

void parallel_blocks(int64_t count, int64_t block, const std::function<void(int64_t, int64_t)>& task) {
  parallel_for(ceil_div(count, block),
               [&](int64_t index) { task(index * block, std::min(count, (index + 1) * block)); });
}

}  // namespace shoal
