#pragma once

#include <cstdint>
#include <exception>
#include <functional>

// A short grammar can take any amount of time and memory to compile or to match, and a thread cannot be
// killed. So the work counts its steps, and unwinds when it has taken too many. Some steps hide a long loop,
// so steps that are unusually slow count by the thread's CPU time instead. Neither measure depends on the
// load.
namespace shoal::grammar {

struct OverBudget : std::exception {};

// Limits this thread's steps while it lives. `poll`, which outlives it, is called every few milliseconds.
class Budget {
 public:
  explicit Budget(int64_t steps, const std::function<void()>* poll = nullptr);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // Brings the count up to date, and returns the steps that are left. They may be negative.
  int64_t settle();

  // Throws OverBudget if the innermost budget has run out.
  static void spend(int64_t steps = 1) {
    until_check -= steps;
    if (until_check < 0) check();
  }

 private:
  static void check();

  static inline thread_local int64_t until_check = 0;
  int64_t steps_;
  int64_t settled_at_;     // In nanoseconds of the thread's CPU time.
  int64_t next_poll_ = 0;  // Likewise.
  const std::function<void()>* poll_;
  Budget* outer_;
};

}  // namespace shoal::grammar
