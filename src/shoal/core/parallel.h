#pragma once

#include <cstdint>
#include <functional>

namespace shoal {

inline constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// Returns how many threads a parallel loop started here would use, which is 1 inside another loop.
int thread_count();

// Sets how many threads the calling thread's loops use, LibTorch's included. A background thread passes 1, so
// that it does not start a second pool.
void set_thread_count(int threads);

// Runs `body` on this thread inside one OpenMP parallel region, whose other threads wait to help with its
// parallel_for calls. Many short loops then start sooner, and none waits for a thread that the system has
// descheduled. LibTorch's own loops run serially meanwhile.
void run_in_parallel_region(const std::function<void()>& body);

// Runs task(0) to task(count - 1) on LibTorch's thread pool, handing them out in order as threads come free.
// If tasks throw, the rest are dropped and the exception of the lowest index is rethrown.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

// Runs task(begin, end) over [0, count) in blocks of `block`. The boundaries do not depend on the thread
// count, so neither does a sum that is taken block by block.
void parallel_blocks(int64_t count, int64_t block, const std::function<void(int64_t, int64_t)>& task);

}  // namespace shoal
