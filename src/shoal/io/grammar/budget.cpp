#include "shoal/io/grammar/budget.h"

#include <algorithm>
#include <ctime>
#include <utility>

namespace shoal::grammar {
namespace {

constexpr int64_t kStepsBetweenChecks = 1 << 13;
constexpr int64_t kNanosecondsOfSlowStep = 25;  // About three times the usual.
constexpr int64_t kNanosecondsBetweenPolls = 5'000'000;

thread_local Budget* innermost_budget = nullptr;

int64_t thread_nanoseconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

Budget::Budget(int64_t steps, const std::function<void()>* poll)
    : steps_(steps),
      settled_at_(thread_nanoseconds()),
      poll_(poll),
      outer_(std::exchange(innermost_budget, this)) {
  until_check = kStepsBetweenChecks;
}

Budget::~Budget() { innermost_budget = outer_; }

int64_t Budget::settle() {
  const int64_t now = thread_nanoseconds();
  const int64_t counted = kStepsBetweenChecks - std::exchange(until_check, kStepsBetweenChecks);
  steps_ -= std::max(counted, (now - std::exchange(settled_at_, now)) / kNanosecondsOfSlowStep);
  return steps_;
}

void Budget::check() {
  Budget* budget = innermost_budget;
  if (budget == nullptr) {
    until_check = kStepsBetweenChecks;
    return;
  }
  if (budget->settle() < 0) throw OverBudget();
  if (budget->poll_ == nullptr || !*budget->poll_ || budget->settled_at_ < budget->next_poll_) return;
  budget->next_poll_ = budget->settled_at_ + kNanosecondsBetweenPolls;
  (*budget->poll_)();
}

}  // namespace shoal::grammar
