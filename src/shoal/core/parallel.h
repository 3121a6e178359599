#pragma once

#include <cstdint>
#include <functional>

namespace shoal {

inline constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// The threads that a parallel loop started here would use: 1 inside another loop.
int thread_count();

// Makes the calling thread's loops serial, LibTorch's too, so that a background thread starts no second pool.
void keep_loops_on_this_thread();

// Runs task(0) to task(count - 1) on LibTorch's thread pool, handing them out in order as threads come free.
// If tasks throw, the rest are dropped and the exception of the lowest index is rethrown.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

// Runs task(begin, end) over [0, count) in blocks of `block`. The cuts do not depend on the thread count, so
// neither does a sum taken block by block.
void parallel_blocks(int64_t count, int64_t block, const std::function<void(int64_t, int64_t)>& task);

}  // namespace shoal
