#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

// std::atomic::wait has no time limit and does not work between processes. It also yields before it sleeps,
// and on a core that another program wants, a yield costs a whole time slice.
namespace shoal {

// May return early, so the caller checks the word again.
inline void futex_wait(std::atomic<uint32_t>& word, uint32_t value, std::chrono::nanoseconds longest) {
  const timespec limit{.tv_sec = longest.count() / std::nano::den,
                       .tv_nsec = longest.count() % std::nano::den};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit, nullptr, 0);
}

inline void futex_wake(std::atomic<uint32_t>& word) {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Tells the CPU that this thread is spinning.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace shoal
