#include "shoal/io/grammar/budget.h"

#include <utility>

namespace shoal::grammar {
namespace {

constexpr int64_t kStepsBetweenChecks = 1 << 16;

thread_local Budget* innermost_budget = nullptr;

}  // namespace

Budget::Budget(int64_t steps, const std::function<void()>* poll)
    : steps_(steps), poll_(poll), outer_(std::exchange(innermost_budget, this)) {
  until_check = kStepsBetweenChecks;
}

Budget::~Budget() { innermost_budget = outer_; }

void Budget::check() {
  const int64_t spent = kStepsBetweenChecks - std::exchange(until_check, kStepsBetweenChecks);
  Budget* budget = innermost_budget;
  if (budget == nullptr) return;
  budget->steps_ -= spent;
  if (budget->steps_ < 0) throw OverBudget();
  if (budget->poll_ != nullptr && *budget->poll_) (*budget->poll_)();
}

}  // namespace shoal::grammar
