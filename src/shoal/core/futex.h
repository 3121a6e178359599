#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

// Futexes are used instead of std::atomic::wait, which has no timeout and does not work between processes. It
// also yields before it sleeps, which costs a whole time slice when another program wants the core.
namespace shoal {

// Sleeps while `word` equals `value`. It may wake early, so the caller must check the word again.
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
