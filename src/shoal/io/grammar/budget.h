#pragma once

#include <cstdint>
#include <exception>
#include <functional>

// A short grammar can take any amount of time and memory to compile or to match, and a thread cannot be
// killed. So the work counts its steps, and unwinds when it has taken too many. Steps do not depend on the
// machine or its load, so a grammar is always accepted or always refused.
namespace shoal::grammar {

struct OverBudget : std::exception {};

// Limits this thread's steps while it lives. `poll`, which outlives it, is called now and then.
class Budget {
 public:
  explicit Budget(int64_t steps, const std::function<void()>* poll = nullptr);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // Throws OverBudget if the innermost budget has run out.
  static void spend(int64_t steps = 1) {
    if ((until_check -= steps) < 0) check();
  }

 private:
  static void check();

  static inline thread_local int64_t until_check = 0;
  int64_t steps_;
  const std::function<void()>* poll_;
  Budget* outer_;
};

}  // namespace shoal::grammar
