#pragma once

#include <functional>

namespace shoal {

// Runs `body` on this thread while the pool's other threads stand by for its parallel loops. That suits many
// short loops: each starts sooner, and none waits for a thread that another program has pushed off its core.
// LibTorch's own loops are serial meanwhile.
void run_in_parallel_region(const std::function<void()>& body);

// Gives the calling thread's loops, LibTorch's too, a pool of their own. For a worker with cores to itself.
void set_thread_count(int threads);

// One round of a busy wait.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace shoal
